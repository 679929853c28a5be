"""A semaphore is a ring of the DMAs and signals that have added to it and are not yet taken."""

from tpusim.engines.faults import MAX_CORES
from tpusim.engines.hazards import visit_history
from tpusim.engines.shared_state import ADDED, MAX_PENDING, NEVER, TAKEN, Control, Pending
from tpusim.jit import inlined
from tpusim.memory.windows import FENCED


@inlined
def release(entry: Pending, core: int, control: Control) -> None:
    """Whoever takes the entry will know that all this core has done so far is over."""
    for other in range(len(control.clocks)):
        entry.clock[other] = control.clocks[core, other]
    control.clocks[core, core] += 1


@inlined
def held(core: int, semaphore: int, now: int, control: Control) -> int:
    """A core sees its own signals at once, since its instructions take effect in order."""
    ends, total = control.ends[core, semaphore], 0
    for place in range(ends[TAKEN], ends[ADDED]):
        entry = control.pending[core, semaphore, place % MAX_PENDING]
        is_own_signal = entry.window < 0 and entry.sender == core
        total += entry.amount if entry.done <= now or is_own_signal else 0
    return total


@inlined
def _has_several_senders(core: int, semaphore: int, control: Control) -> bool:
    """Of the DMAs that are pending on a semaphore."""
    ends, found = control.ends[core, semaphore], False
    first = control.pending[core, semaphore, ends[TAKEN] % MAX_PENDING]
    for place in range(ends[TAKEN], ends[ADDED] if first.window >= 0 else 0):
        found |= control.pending[core, semaphore, place % MAX_PENDING].sender != first.sender
    return found


@inlined
def take(core: int, semaphore: int, amount: int, now: int, control: Control) -> int:
    """Take `amount`, oldest first, if it has arrived. Gives when it has.

    A DMA keeps its source and its target until the last of its bytes is taken. If other senders'
    DMAs are pending too, the bytes may have been theirs, so it keeps them until those are taken.
    """
    ends, ring = control.ends[core, semaphore], control.pending[core, semaphore]
    ready, short, place = now, amount, ends[TAKEN]
    while short > 0 and place < ends[ADDED]:
        entry = ring[place % MAX_PENDING]
        ready, short, place = max(ready, entry.done), short - entry.amount, place + 1
    control.decoded[0].shortfall = max(short, 0)
    if short > 0 or ready > now:
        return NEVER if short > 0 else ready

    leaves_some, spans_chips = place < ends[ADDED] or short < 0, len(control.links_open) > 1
    if spans_chips and leaves_some and _has_several_senders(core, semaphore, control):
        for taken in range(ends[TAKEN], place):
            entry = control.pending[core, semaphore, taken % MAX_PENDING]
            entry.amount = -short if taken == place - 1 else 0
        return now
    while ends[TAKEN] < place:
        entry = ring[ends[TAKEN] % MAX_PENDING]
        for other in range(len(control.clocks) if entry.sender != core else 0):
            control.clocks[core, other] = max(control.clocks[core, other], entry.clock[other])
        if ends[TAKEN] == place - 1 and short < 0:
            entry.amount = -short
            return now
        for side in range(2 if entry.window >= 0 else 0):
            window = control.windows[entry.window + side]
            if window.cells >= 0 and not window.flags & FENCED:
                access = entry.source * MAX_CORES + entry.sender
                visit_history(window, entry.origins[side], core, core, access, control)
        ends[TAKEN] += 1
    if ends[TAKEN] == ends[ADDED]:  # starting the ring again keeps it in the cache
        ends[TAKEN] = ends[ADDED] = 0
    return now
