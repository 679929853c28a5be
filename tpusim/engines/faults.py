"""Faults, as jitted code reports them. `tpusim.engines.diagnosis` puts them into words."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import jitable
from tpusim.memory.windows import ORIGIN_LENGTH, Origin
from tpusim.structs import Struct

MAX_CORES = 64  # that run one kernel, on all its chips

# A kernel's own mistakes. The comments say what `detail` holds.
OUT_OF_BOUNDS, MISALIGNED, TOO_MANY_PENDING, NOTHING_TO_AWAIT, DEADLOCK, NEVER_AWAITED = range(1, 7)
POISONED_OUTPUT = 7  # the poison's code. It is no mistake yet: the value pass notes it, and goes on
POISONED_CONTROL = 8  # the poison's code
NOT_ENTERED = 9
IN_FLIGHT, UNSURE, RACE = range(10, 13)  # the other access: its op times MAX_CORES, plus its core
BAD_SIGNAL, OVERLAPS_ITSELF = range(13, 15)
# The schedule's mistakes, which only the stepped engine can see.
NOT_READY, NO_SLOT, NOT_DRAINED, QUEUE_FULL = range(15, 19)
MXU_REFUSED = 19  # the refusal


class Fault(Struct):
    kind: int  # 0 if there is none
    core: int
    source: int  # the op
    remaining: int  # grid steps in the core's span
    window: int
    detail: int
    origin: Annotated[Origin, (ORIGIN_LENGTH,)]
    home: int  # the core whose memory the window is in
    waits: Annotated[NDArray[np.int64], (MAX_CORES,)]  # in a deadlock, 1 + each core's op, or 0


@jitable
def report(
    fault: Fault, kind: int, core: int, op: int, steps: int, window: int, detail: int, at: Origin
) -> None:
    """Keep the first fault. Jitted callers pass every number as an int64."""
    if not fault.kind:
        fault.kind, fault.core, fault.source, fault.remaining = kind, core, op, steps
        fault.window, fault.detail = window, detail
        for axis in range(ORIGIN_LENGTH):
            fault.origin[axis] = at[axis]
