"""Finds accesses that nothing orders. Real hardware would hide them, most of the time.

A DMA owns its source and target from its start until its wait, however soon it really finishes.
Between cores and chips, only a semaphore and the wait that takes from it order accesses, and vector
clocks track that. So what is found depends on the program, and not on the luck of its timing.

One mistake is only a warning, since kernels in use make it: the source of a local DMA is written
before the DMA's wait, but after a barrier by which the DMA had ended.
"""

from tpusim.engines import faults
from tpusim.engines.faults import MAX_CORES
from tpusim.engines.shared_state import ADDED, MAX_PENDING, TAKEN, Control, chip_of
from tpusim.jit import inlined, jitable
from tpusim.memory import windows as layout
from tpusim.memory.layout import CMEM, HBM
from tpusim.memory.overlap import overlap
from tpusim.memory.windows import FENCE, FENCED, LAST, MANUAL, WRITES, Origin, Window, cell_lanes

_CLOCK, _ACCESS = range(2)


@inlined
def is_shared(window: Window) -> bool:
    """Among the cores of a chip."""
    return window.space == HBM or window.space == CMEM


@inlined
def first_core(core: int, control: Control) -> int:
    """Of the same chip."""
    return chip_of(core, control) * control.chip_cores


@inlined
def shares_memory(window: Window, core: int, other: int, control: Control) -> bool:
    """Whether a window means the same memory to two cores."""
    if core == other:
        return True
    return is_shared(window) and first_core(core, control) == first_core(other, control)


@inlined
def may_not_have_entered(core: int, other: int, control: Control) -> bool:
    """Whether `core` has heard nothing, even at second hand, from the chip of `other`."""
    first, has_heard = first_core(other, control), False
    for each in range(first, first + control.chip_cores):
        has_heard |= control.clocks[core, each] > 0
    return not has_heard


@inlined
def find_hazard(
    window: Window, origin: Origin, core: int, home: int, control: Control
) -> tuple[int, int]:
    """The fault, or 0, for an access that is about to start, and the access that it clashes with.

    The access is `core`'s, and the memory is that of core `home`, or of its chip.
    """
    first = first_core(home, control) if is_shared(window) else home
    for owner in range(first, first + (control.chip_cores if is_shared(window) else 1)):
        for semaphore in range(control.ends.shape[1]):
            ends = control.ends[owner, semaphore]
            for place in range(ends[TAKEN], ends[ADDED]):
                dma = control.pending[owner, semaphore, place % MAX_PENDING]
                for side in range(2 if dma.window >= 0 else 0):
                    other = control.windows[dma.window + side]
                    either = window.flags | other.flags
                    # The pipeline's own DMAs on one core are ordered by their pipe.
                    unordered = owner != core or either & MANUAL != 0
                    conflicts = unordered and either & WRITES != 0 and not other.flags & FENCED
                    if not (conflicts and overlap(window, origin, other, dma.origins[side])):
                        continue
                    is_local_source = side == 0 and not other.flags & FENCE
                    if is_local_source and dma.done <= control.barriers[owner]:
                        control.reused[dma.source] = 1
                        continue
                    kind = faults.IN_FLIGHT if owner == core else faults.RACE
                    kind = faults.UNSURE if owner == core and not dma.amount else kind
                    return kind, dma.source * MAX_CORES + dma.sender
    if window.cells >= 0 and len(control.clocks) > 1:
        earlier = visit_history(window, origin, core, home, -1, control)
        if earlier >= 0:
            return faults.RACE, earlier
    return 0, 0


@jitable
def visit_history(
    window: Window, origin: Origin, core: int, home: int, access: int, control: Control
) -> int:
    """Record that an access has finished with a window of memory that several cores reach.

    With an `access` of -1, give instead one that this core cannot know is over. A copy from another
    chip is recorded by the core that waits for it, so a chip's history has its own cores alone.
    """
    first = first_core(home, control)
    history, known = control.history[chip_of(home, control)], control.clocks[core, first:]
    lanes, writes = cell_lanes(window.space), window.flags & WRITES
    across = (window.columns - 1) // lanes + 1
    first_cell, own = window.cells + (home - first) * window.core_cells, core - first
    for row in range(layout.row_count(window, origin)):
        start = layout.row_start(window, origin, row)
        element = start + max(origin[LAST], 0)
        end = start + origin[LAST] + layout.extent(window, origin, LAST) if start >= 0 else element
        while element < end:
            count = min(end - element, window.columns - element % window.columns)  # in one line
            for part in range(layout.part_count(window)):
                line, column = divmod(layout.stored_part(window, element, part)[0], window.columns)
                left = first_cell + line * across
                for cell in range(left + column // lanes, left + (column + count - 1) // lanes + 1):
                    if access >= 0:
                        history[cell, own, writes, _CLOCK] = known[own]
                        history[cell, own, writes, _ACCESS] = access
                        continue
                    for other in range(control.chip_cores):
                        for wrote in range(1 - writes, 2):
                            if history[cell, other, wrote, _CLOCK] > known[other]:
                                return int(history[cell, other, wrote, _ACCESS])
            element += count
    return -1
