"""Finds accesses that nothing orders. Real hardware would hide them, most of the time.

A DMA owns its source and target from its start until its wait, however soon it really finishes.
Between cores, only a semaphore and the wait that takes from it order accesses, and vector clocks
track that. So what is found depends on the program, and not on the luck of its timing.
"""

from tpusim.engines import faults
from tpusim.engines.shared_state import ADDED, MAX_PENDING, TAKEN, Control
from tpusim.jit import inlined, jitable
from tpusim.memory import windows as layout
from tpusim.memory.layout import CMEM, HBM, LANES
from tpusim.memory.overlap import overlap
from tpusim.memory.windows import LAST, MANUAL, WRITES, Origin, Window

_CLOCK, _OP = range(2)


@inlined
def is_shared(window: Window) -> bool:
    return window.space == HBM or window.space == CMEM


@inlined
def find_hazard(
    window: Window, origin: Origin, core: int, home: int, control: Control
) -> tuple[int, int]:
    """The fault, or 0, for an access that is about to start, and the op that it clashes with.

    The access is `core`'s, and the memory is that of core `home`, unless it is shared.
    """
    shared = is_shared(window)
    for owner in range(0 if shared else home, len(control.ends) if shared else home + 1):
        for semaphore in range(control.ends.shape[1]):
            ends = control.ends[owner, semaphore]
            for place in range(ends[TAKEN], ends[ADDED]):
                dma = control.pending[owner, semaphore, place % MAX_PENDING]
                for side in range(not shared and dma.sender != home, 2 if dma.window >= 0 else 0):
                    other = control.windows[dma.window + side]
                    either = window.flags | other.flags
                    # The pipeline's own DMAs on one core are ordered by their pipe.
                    unordered = owner != core or either & MANUAL != 0
                    conflicts = unordered and either & WRITES != 0
                    if conflicts and overlap(window, origin, other, dma.origins[side]):
                        return faults.IN_FLIGHT if owner == core else faults.RACE, dma.source
    if window.cells >= 0 and len(control.clocks) > 1:
        earlier = visit_history(window, origin, core, home, -1, control)
        if earlier >= 0:
            return faults.RACE, earlier
    return 0, 0


@jitable
def visit_history(
    window: Window, origin: Origin, core: int, home: int, op: int, control: Control
) -> int:
    """Record that `op` has finished with a window of memory that several cores reach.

    With an `op` of -1, give instead an op of another core that this core cannot know is over.
    """
    history, clocks = control.history, control.clocks
    across, writes = (window.columns - 1) // LANES + 1, window.flags & WRITES
    first_cell = window.cells + home * window.core_cells
    for row in range(layout.row_count(window, origin)):
        start = layout.row_start(window, origin, row)
        element = start + max(origin[LAST], 0)
        end = start + origin[LAST] + layout.extent(window, origin, LAST) if start >= 0 else element
        while element < end:
            for part in range(layout.part_count(window)):
                line, column = divmod(layout.stored_part(window, element, part)[0], window.columns)
                cell = history[first_cell + line * across + column // LANES]
                if op >= 0:
                    cell[core, writes, _CLOCK], cell[core, writes, _OP] = clocks[core, core], op
                    continue
                for other in range(len(clocks)):
                    for wrote in range(1 - writes, 2):
                        if cell[other, wrote, _CLOCK] > clocks[core, other]:
                            return int(cell[other, wrote, _OP])
            element += layout.lanes_left(window, element)
    return -1
