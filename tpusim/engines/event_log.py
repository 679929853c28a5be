"""The event log's format: what each core did, and when. Every report is a view of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import jitable

# A PIECE runs from its first cycle to the end of its last; `what` is its number. If it ends in a
# wait that stalls, that STALL lies just before its last cycle. A DMA runs from its start until it
# is done. For both of those, `what` is the op.
BASIC_BLOCK, STALL, DMA = range(3)

EVENT = np.dtype(
    [(name, np.int64) for name in ("kind", "core", "start", "end", "what")]
    + [("remaining", np.int64)]  # the steps of the core's span that remain, this one included
    + [("pipe", np.int64), ("bytes", np.int64)]  # of a DMA
    + [("pipe_cycles", np.int64)]  # that it takes, summed over the channels
)

Events = NDArray[Any]
Sink = Callable[[Events], None]  # the array is reused, so a sink copies what it keeps


@jitable
def describe(
    event: Any, kind: int, core: int, start: int, end: int, what: int, remaining: int
) -> None:
    event.kind, event.core, event.start, event.end = kind, core, start, end
    event.what, event.remaining = what, remaining
    event.pipe = event.bytes = event.pipe_cycles = 0
