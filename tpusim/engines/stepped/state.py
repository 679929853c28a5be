"""The registers and memories of the stepped machine.

A *tile* is a vreg or its worth of VMEM, as [plane, sublane, lane]. One plane holds the bits. The
other holds each element's poison code, in the low byte of the same field.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.memory.pipes import MOST_CHANNELS

BITS, CODES = range(2)

CORE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *(
                "basic_block",
                "pc",
                "tick",
                "following",
            ),  # `tick` counts the basic block's cycles, less stalls
            *("landed", "vector_landed", "mxu_landed"),  # when all that is in flight has landed
            "began",  # the cycle in which the basic block began
            "resumes",  # the cycle in which it takes over from the fast engine
            "cause",  # of its last cycle
            "prints",  # 1 + the op that it printed with in its last cycle, or 0
        )
    ]
)

# A pipe's DMAs, from the oldest that is not done, and how far each channel has come through them.
QUEUE = np.dtype(
    [("done", np.int64), ("started", np.int64)]
    + [(name, np.int64, (MOST_CHANNELS,)) for name in ("serving", "cycles_left")]
)
TICKET = np.dtype([(name, np.int32) for name in ("core", "semaphore", "place", "channels_left")])


class Memories(NamedTuple):
    """A `ready` array holds the cycle in which each value lands."""

    sregs_ready: NDArray[np.int64]  # [core, register]
    tiles: NDArray[np.int32]  # [core, tile]: VMEM, and after it the vregs
    rows_ready: NDArray[np.int64]  # [core, tile, row]; a vreg uses its first row for all of it
    first_vreg: int
    cmem: NDArray[np.int32]  # [address, word or poison]
    addresses: NDArray[np.int64]  # of the arrays in HBM
