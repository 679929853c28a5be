"""Finds accesses that nothing orders. Real hardware would hide them, most of the time.

A DMA owns its source and target from its start until its wait, however soon it really finishes.
Between cores, only a signal and the wait that takes it order accesses, and vector clocks track
that. So what is found depends on the program, and not on the luck of its timing.
"""

from tpusim.engines import faults
from tpusim.engines.shared_state import ADDED, MAX_PENDING, TAKEN, Control
from tpusim.jit import inlined, jitable
from tpusim.memory.layout import CMEM, HBM, LANES
from tpusim.memory.windows import LAST, MANUAL, WRITES, Origin, Window, buffer_row, extent, overlap

_CLOCK, _OP = range(2)


@inlined
def find_hazard(window: Window, origin: Origin, core: int, control: Control) -> tuple[int, int]:
    """The fault, or 0, for an access that is about to start, and the op that it clashes with."""
    shared = window.space == HBM or window.space == CMEM
    for owner in range(0 if shared else core, len(control.ends) if shared else core + 1):
        for semaphore in range(control.ends.shape[1]):
            ends = control.ends[owner, semaphore]
            for place in range(ends[TAKEN], ends[ADDED]):
                dma = control.pending[owner, semaphore, place % MAX_PENDING]
                for side in range(2 if dma.window >= 0 else 0):
                    other = control.windows[dma.window + side]
                    either = window.flags | other.flags
                    # The pipeline's own DMAs on one core are ordered by their pipe.
                    unordered = owner != core or either & MANUAL != 0
                    conflicts = unordered and either & WRITES != 0
                    if conflicts and overlap(window, origin, other, dma.origins[side]):
                        return faults.IN_FLIGHT if owner == core else faults.RACE, dma.source
    if window.cells >= 0 and len(control.clocks) > 1:
        earlier = visit_history(window, origin, core, -1, control)
        if earlier >= 0:
            return faults.RACE, earlier
    return 0, 0


@jitable
def visit_history(window: Window, origin: Origin, core: int, op: int, control: Control) -> int:
    """Record that `op` has finished with a window of shared memory.

    With an `op` of -1, give instead an op of another core that this core cannot know is over.
    """
    history, clocks = control.history, control.clocks
    across, writes = (window.shape[LAST] - 1) // LANES + 1, window.flags & WRITES
    first = origin[LAST] // LANES
    end = (origin[LAST] + extent(window, origin, LAST) - 1) // LANES + 1
    for row in range(window.rows):
        found = buffer_row(window, origin, row)
        for strip in range(first, end if found >= 0 else first):
            cell = history[window.cells + found * across + strip]
            if op >= 0:
                cell[core, writes, _CLOCK], cell[core, writes, _OP] = clocks[core, core], op
                continue
            for other in range(len(clocks)):
                for wrote in range(1 - writes, 2):
                    if cell[other, wrote, _CLOCK] > clocks[core, other]:
                        return int(cell[other, wrote, _OP])
    return -1
