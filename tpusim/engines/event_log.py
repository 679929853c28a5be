"""The event log's format: what each core did, and when. Every report is a view of it."""

from collections.abc import Callable

from tpusim.structs import Struct, StructArray

# A BASIC_BLOCK runs from its first cycle to the end of its last; `what` is its number. If it ends
# in a wait that stalls, that STALL lies just before its last cycle. A DMA runs from its start until
# it is done. One between chips is a DMA at each end, and a HOP while it has each link of its path.
# For all but a BASIC_BLOCK, `what` is the op.
BASIC_BLOCK, STALL, DMA, HOP = range(4)


class Event(Struct):
    kind: int
    core: int
    start: int
    end: int
    what: int
    remaining: int  # the steps of the core's span that remain, this one included
    pipe: int  # of a DMA or a HOP, as are the rest
    bytes: int
    pipe_cycles: int  # summed over the channels


Events = StructArray[Event]
Sink = Callable[[Events], None]  # the array is reused, so a sink copies what it keeps
