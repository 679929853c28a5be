"""The DMA engines. Each cycle every channel serves one DMA; a DMA's data lands when it is done."""

from tpusim.engines.control_instructions import newest
from tpusim.engines.dma_queues import reserve_pipes
from tpusim.engines.hbm import note_poison, read_hbm, write_hbm, write_time
from tpusim.engines.shared_state import POISON, WORD, Control, Pending, Scalars
from tpusim.engines.stepped.state import DmaEngines, Memories, Tiles
from tpusim.engines.stepped.tile_rows import read_row, rows_in_tile, write_row
from tpusim.jit import inlined, jit, jitable, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import CMEM, HBM, LANES, VMEM
from tpusim.memory.pipes import cycles_to_move, share_bytes
from tpusim.memory.poison import UNWRITTEN, past_the_edge
from tpusim.memory.windows import LAST, RELEASES, Window, extent, row_start
from tpusim.mxu.unit import Poison
from tpusim.numerics.words import Words


@inlined
def enqueue(control: Control, engines: DmaEngines) -> bool:
    """Queue the legs of what has just been issued. Gives whether there was room."""
    issued, decoded, room = newest(control), control.decoded[0], engines.legs.shape[1]
    reserve_pipes(engines.forecasts, issued, control)
    issued.legs_left, fits = decoded.leg_count, True
    for number in range(decoded.leg_count):
        leg = control.legs[number]
        queue = engines.queues[leg.pipe]
        engines.legs[leg.pipe, queue.started % room] = leg
        entry = engines.descriptors[leg.pipe, queue.started % room]
        entry.core, entry.semaphore, entry.place = decoded.owner, decoded.semaphore, decoded.place
        entry.channels_left = leg.channels
        queue.started += 1
        fits &= queue.started - queue.done <= room
    return fits


@inlined
def retire(
    number: int,
    control: Control,
    engines: DmaEngines,
    memories: Memories,
    now: int,
    words: Words,
    poison: Poison,
) -> None:
    """Take a pipe's finished legs off its queue. With its last leg, a DMA lands."""
    pipe, queue, ring = control.pipes[number], engines.queues[number], engines.descriptors
    while queue.done < queue.started:
        entry = ring[number, queue.done % ring.shape[1]]
        if entry.channels_left:
            break
        whole = control.pending[entry.core, entry.semaphore, entry.place]
        pipe.last_done, queue.done = max(pipe.last_done, now + 1), queue.done + 1
        whole.earliest, whole.legs_left = max(whole.earliest, pipe.last_done), whole.legs_left - 1
        if not whole.legs_left:
            whole.done = whole.earliest
            if whole.window >= 0:
                land(whole, wide(entry.core), control, memories, words, poison)


@inlined
def serve(number: int, control: Control, engines: DmaEngines, now: int) -> None:
    """One cycle of each of a pipe's channels."""
    pipe, queue, ring = control.pipes[number], engines.queues[number], engines.descriptors
    for channel in range(pipe.channels):
        queue.serving[channel] = max(queue.serving[channel], queue.done)
        while now >= pipe.free[channel] and queue.serving[channel] < queue.started:
            place = wide(queue.serving[channel] % ring.shape[1])
            entry, leg = ring[number, place], engines.legs[number, place]
            stripe = (channel - leg.first_channel) % pipe.channels
            if stripe >= leg.channels:
                queue.serving[channel] += 1
                continue
            if now >= leg.begins:
                if not queue.cycles_left[channel]:
                    size_bytes = share_bytes(pipe, leg, stripe)
                    queue.cycles_left[channel] = cycles_to_move(pipe, size_bytes)
                queue.cycles_left[channel] -= 1
                pipe.busy_cycles += 1
                if not queue.cycles_left[channel]:
                    queue.serving[channel] += 1
                    entry.channels_left -= 1
                    pipe.free[channel] = now + 1
            break


@jit
def land(
    dma: Pending, core: int, control: Control, memories: Memories, words: Words, poison: Poison
) -> None:
    """Move a DMA's data, at most a tile's row at a time. Its target is `core`'s."""
    source, target = control.windows[dma.window], control.windows[dma.window + 1]
    inside = min(extent(source, dma.origins[0], LAST), extent(target, dma.origins[1], LAST))
    width, worst, cores = layout.size(dma.origins[0], LAST), 0, control.chip_cores
    filler, padding = past_the_edge(source.flags & layout.MANUAL != 0)
    for row in range(
        0 if source.flags & layout.FENCE else layout.row_count(source, dma.origins[0])
    ):
        rows = row_start(source, dma.origins[0], row), row_start(target, dma.origins[1], row)
        left = 0
        while left < width:
            lanes = min(width - left, LANES)
            for side in range(2):
                window = control.windows[dma.window + side]
                if window.space == VMEM:
                    element = rows[side] + dma.origins[side, LAST] + left
                    lanes = min(lanes, layout.lanes_left(window, element))
            count = min(max(inside - left, 0), lanes) if min(rows[0], rows[1]) >= 0 else 0
            early = min(max(-dma.origins[0, LAST] - left, -dma.origins[1, LAST] - left, 0), count)
            # Read the source, write the target, and perhaps leave the source unwritten.
            for phase in range(3 if source.flags & RELEASES else 2):
                side, home = phase % 2, core if phase == 1 else dma.sender
                window, hbm = control.windows[dma.window + side], memories.addresses[home // cores]
                element = rows[side] + dma.origins[side, LAST] + left
                for i in range(lanes if phase != 1 else 0):
                    words[i] = filler
                    poison[i] = UNWRITTEN if phase else 0 if early <= i < count else padding
                if window.space != HBM:
                    in_cmem = window.space == CMEM
                    flat = memories.cmem[home // cores] if in_cmem else control.smem[home]
                    tiles = memories.tiles[home]
                    access_run(phase > 0, window, element, lanes, tiles, flat, words, poison)
                elif side == 0:
                    read_hbm(hbm, window, element + early, words, poison, early, count - early)
                else:
                    code = write_hbm(
                        hbm, window, element + early, words, poison, early, count - early
                    )
                    worst = max(worst, code)
            left += lanes
    if worst:
        time = write_time(core % cores, dma.remaining, dma.source)
        note_poison(memories.addresses[core // cores], target, worst, time)


@jitable
def access_run(
    writes: bool,
    window: Window,
    element: int,
    lanes: int,
    tiles: Tiles,
    flat: Scalars,
    words: Words,
    poison: Poison,
) -> None:
    """Read or write elements of one row of a tile, or of `flat`, which is SMEM or CMEM."""
    if window.space == VMEM:
        line, column = divmod(element, window.columns)
        (down, row), lane = divmod(line, rows_in_tile(window.format)), column % LANES
        tile = tiles[window.base + column // LANES * window.strip_tiles + down]
        if writes:
            for i in range(lanes - 1 if lane else -1, -1, -1):
                words[lane + i], poison[lane + i] = words[i], poison[i]
            write_row(window.format, tile, row, words, poison, lane, lanes)
        else:
            read_row(window.format, tile, row, words, poison)
            for i in range(lanes if lane else 0):
                words[i], poison[i] = words[lane + i], poison[lane + i]
        return
    first = window.base + element
    for i in range(lanes):
        if writes:
            flat[first + i, WORD], flat[first + i, POISON] = words[i], poison[i]
        else:
            words[i], poison[i] = flat[first + i, WORD], flat[first + i, POISON]
