"""Divides a DMA or a signal into legs, one for each pipe that it loads.

Within a chip a DMA has one leg, and a signal none. Between chips a DMA has one in the sender's
memory, one on each link of its path and one in the receiver's memory. Data cuts through, so the
legs wait for their own pipes alone, and the DMA is done when all are and its hops have had their
time. A signal takes one cycle of each link's lane for signals.
"""

from tpusim.engines.hazards import is_shared
from tpusim.engines.shared_state import NEVER, Control, Pending, chip_of
from tpusim.jit import inlined, jitable, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import HBM, MAX_RANK
from tpusim.memory.pipes import (
    DMA_LANE,
    HBM_ROUTE,
    LOCAL_ROUTE,
    MAX_PREFETCHED_ARRAYS,
    SIGNAL_LANE,
    Leg,
    write_latency,
)

_SIGNAL_BYTES = 1


@inlined
def start_signal(signal: Pending, control: Control) -> None:
    decoded = control.decoded[0]
    if _crosses(signal, control):
        signal.earliest += _add_hops(
            signal, signal.started, wide(_SIGNAL_BYTES), wide(SIGNAL_LANE), control
        )
    signal.due = signal.earliest
    signal.done = NEVER if decoded.leg_count else signal.due


@inlined
def start_dma(dma: Pending, first_window: int, control: Control) -> None:
    """Describe a DMA, count its traffic, and mark the block of an output that it writes."""
    decoded, target = control.decoded[0], control.windows[first_window + 1]
    dma.window, dma.done = first_window, NEVER
    for side in range(2):
        for axis in range(control.windows[first_window + side].first_axis, MAX_RANK):
            dma.origins[side, axis] = decoded.origins[side, axis]
            dma.origins[side, MAX_RANK + axis] = layout.size(decoded.origins[side], axis)

    if _crosses(dma, control):
        _start_crossing(dma, control)
    else:
        decoded.leg_count = 1
        _load_memory(control.legs[0], dma, dma.sender, wide(0), wide(1), control)

    if target.visits >= 0:
        mark = target.visits + layout.block_number(target, decoded.origins[1])
        control.visits[dma.sender, mark] = dma.remaining + 1


@jitable
def _start_crossing(dma: Pending, control: Control) -> None:
    control.decoded[0].leg_count = 2
    for side in range(2):
        core = dma.receiver if side else dma.sender
        _load_memory(control.legs[side], dma, core, side, side, control)
    begins = max(dma.started, control.links_open[chip_of(dma.sender, control)])
    hops_cycles = _add_hops(dma, begins, control.legs[0].bytes, wide(DMA_LANE), control)
    dma.earliest = begins + (0 if control.windows[dma.window].flags & layout.FENCE else hops_cycles)


@inlined
def _crosses(entry: Pending, control: Control) -> bool:
    return chip_of(entry.sender, control) != chip_of(entry.receiver, control)


@jitable
def _add_hops(entry: Pending, begins: int, size_bytes: int, lane: int, control: Control) -> int:
    """Add a leg for each link of the path. Gives the time that its hops take."""
    decoded, cycles = control.decoded[0], 0
    for pipe in control.paths[chip_of(entry.sender, control), chip_of(entry.receiver, control)]:
        if pipe >= 0:
            leg = control.legs[decoded.leg_count]
            leg.pipe, leg.begins, leg.bytes = pipe + lane, begins, size_bytes
            leg.channels, leg.tiles_each, leg.tile_cost_bytes = min(size_bytes, 1), 1, size_bytes
            leg.first_channel = leg.tiles_over = leg.runs_each = leg.runs_over = 0
            control.pipes[leg.pipe].moved_bytes += size_bytes
            decoded.leg_count, cycles = decoded.leg_count + 1, cycles + control.hop_cycles
    return cycles


@inlined
def _load_memory(
    leg: Leg, dma: Pending, core: int, first_side: int, last_side: int, control: Control
) -> None:
    """The leg on a core's own pipe, for the source, the target or both."""
    first = control.windows[dma.window + first_side]
    route = first.route if first_side < last_side else first.end_route
    traffic = control.traffic[chip_of(core, control)]
    leg.pipe = control.routes[core, route]
    tiles = runs = written = leg.bytes = leg.first_channel = 0
    for side in range(first_side, last_side + 1):
        window = control.windows[dma.window + side]
        in_hbm, is_needed = window.space == HBM, side == last_side and not tiles
        if not window.flags & layout.FENCE and (is_shared(window) or is_needed):
            count, own_runs, channel, size_bytes = layout.hbm_traffic(window, dma.origins[side])
            # The route of an array that the memory plan keeps on the chip is not HBM's.
            if is_shared(window) and route != LOCAL_ROUTE:
                traffic[side + (0 if in_hbm and route == HBM_ROUTE else 2)] += size_bytes
            if in_hbm:  # a copy within HBM crosses the pipe twice
                written, tiles = side * count, count + (tiles if runs else 0)
                leg.bytes = size_bytes + (leg.bytes if runs else 0)
                runs, leg.first_channel = runs + own_runs, channel
            elif not tiles:
                tiles, leg.bytes = count, size_bytes
    if first_side == 0 and first.space == HBM:
        _take_prefetched(leg, first.base, core, control)
    pipe = control.pipes[leg.pipe]
    channels, tile_bytes = pipe.channels, leg.bytes // max(tiles, 1)
    leg.tile_cost_bytes = tile_bytes * (1 + (pipe.write_cost - 1) * written / max(tiles, 1))
    leg.channels, leg.first_channel = min(tiles, channels), leg.first_channel % channels
    leg.tiles_each, leg.tiles_over = divmod(tiles, channels)
    leg.runs_each, leg.runs_over = divmod(runs, channels)
    leg.begins = dma.started + (write_latency(pipe, leg) if written else pipe.latency_cycles)


@inlined
def _take_prefetched(leg: Leg, array: int, core: int, control: Control) -> None:
    """A block that has been fetched ahead comes from the chip."""
    pipe = control.pipes[leg.pipe]
    is_prefetched = pipe.prefetched_arrays >> min(array, MAX_PREFETCHED_ARRAYS) & 1
    if is_prefetched and leg.bytes <= pipe.prefetched_bytes:
        pipe.prefetched_bytes -= leg.bytes
        leg.pipe = control.routes[core, pipe.prefetched_route]
