"""The registers and memories of the stepped machine.

A *tile* is a vreg or its worth of VMEM, as [plane, sublane, lane]. One plane holds the bits. Two
more hold a poison code for every 4 of those bits: each of their bytes stands for the low half, or
for the high half, of the same byte of the bits. So a tile can be read in any format.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.shared_state import Scalars
from tpusim.memory.pipes import MAX_CHANNELS, Leg, Pipe
from tpusim.structs import Int32, Struct, StructArray

Tiles = NDArray[np.int32]  # one tile, or an array of them
BITS, LOW_CODES, HIGH_CODES = range(3)
PLANES = 3
MAX_TILE_ROWS = 64  # of a 4-bit format
Cycles = NDArray[np.int64]


class Core(Struct):
    basic_block: int
    pc: int
    tick: int  # the basic block's cycles so far, less stalls
    following: int  # the next basic block
    # When all results in flight will have landed, and those of the vector units and of the MXUs.
    landed: int
    vector_landed: int
    mxu_landed: int
    resumes: int  # the cycle in which it starts, or takes over from the fast engine
    prints: int  # 1 + the op that it printed with in its last cycle, or 0


class Queue(Struct):
    """How many legs a pipe has finished and been given, and each channel's progress in them."""

    done: int
    started: int
    serving: Annotated[Cycles, (MAX_CHANNELS,)]
    cycles_left: Annotated[Cycles, (MAX_CHANNELS,)]


class Descriptor(Struct):
    """The DMA or signal that a queued leg is part of, as its index in `Control.pending`."""

    core: Int32
    semaphore: Int32
    place: Int32
    channels_left: Int32


class DmaEngines(NamedTuple):
    queues: StructArray[Queue]  # [pipe]
    descriptors: StructArray[Descriptor]  # [pipe, place in its ring]
    legs: StructArray[Leg]  # likewise
    # The pipes as they will be once the queues drain. This tells the debugger when a DMA is due,
    # and has no effect on when it is done.
    forecasts: StructArray[Pipe]


class Memories(NamedTuple):
    """A `ready` array holds the cycle in which each value lands."""

    sregs_ready: Cycles  # [core, register]
    tiles: Tiles  # [core, tile]: VMEM, and after it the vregs
    rows_ready: Cycles  # [core, tile, row of 4 bits]; a vreg uses its first row for all of it
    first_vreg: int
    cmem: Scalars  # [chip, address]
    addresses: NDArray[np.int64]  # of the arrays in HBM, for each chip
