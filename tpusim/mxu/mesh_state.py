"""The registers of a bank of meshes, each of R rows and C columns of PEs with L lanes.

All that is issued in one cycle (rows of activations, a switch, a transfer of weights) crosses the
mesh as one *wavefront*. At *stage* s, which is s cycles later, it is at the PEs with k + c = s, and
at stage R + C − 1 it has left. A wavefront keeps one *slot* of each ring all the way: a clock
moves the rings' head, not their data.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tpusim.numerics.microkernel import LINE_BYTES
from tpusim.numerics.words import Words
from tpusim.structs import Int32, Struct, StructArray

Floats = NDArray[np.float32]
# Every operand is exact in bf16. Keeping only those bits halves what a clock reads of them.
Bf16Bits = NDArray[np.uint16]

# Up to this size, a column's sum of int8 products is at most 2²⁴, and so exact in float32.
MAX_SIZE = 1024

# What stays in a PE. The other one of weight and sum moves down a row each cycle.
HOLD_WEIGHTS, HOLD_SUMS, HOLD_INT32_SUMS = range(3)

# The planes of `Mesh.pes`: the sum that stays, the shadow register, and for each lane the one that
# moves. PE(k, c) is at [k + 1, c], and row 0 is the top edge. Where sums move, their rows are a
# ring that starts at the clock's `sums_head`, so that a sum passes down without being copied.
ACTIVE, SHADOW, MOVING = range(3)

_Scalar = TypeVar("_Scalar", bound=np.generic)


class Control(Struct):
    """A wavefront's control word. A switch or a transfer is a *command*.

    The wavefronts with commands form a linked list, which saves a search in every cycle.
    """

    lanes: Int32  # that carry a row
    switch: Int32
    row: Int32  # this and the next three are the block of PEs that its transfer reaches
    rows: Int32
    col: Int32
    cols: Int32
    gap: Int32  # in stages, to the next older wavefront with a command


class Clock(Struct):
    mode: int
    head: int  # the slot of the wavefront at stage 0
    sums_head: int
    cycles_to_idle: int
    lanes: int  # in use
    command_stage: int  # of the youngest wavefront with a command


class Mesh(NamedTuple):
    clock: StructArray[Clock]  # [unit]
    control: StructArray[Control]  # [unit, slot]
    pes: Floats  # [unit, plane, R + 1, C]
    weights: Bf16Bits  # [unit, R, C]: those that stay
    activations: Bf16Bits  # [unit, lane, R, slot]; stored twice over, so that no window wraps
    edge: Words  # [unit, lane, slot, C]: rows being de-skewed below, or skewed above
    transfers: Words  # [unit, slot, row, column]: on their way to or from the shadow registers


def make_mesh(
    count: int, rows: int, cols: int, lanes: int, transfer_shape: tuple[int, int], mode: int
) -> Mesh:
    """`count` empty meshes. One transfer reaches a block of PEs of at most `transfer_shape`."""
    slots = rows + cols
    clock = Clock.zeros(count)
    clock["mode"], clock["command_stage"] = mode, slots
    # An odd number of cache lines, or the rings of all the rows fall in the same few cache sets.
    ring_length = (-(-4 * slots // LINE_BYTES) | 1) * LINE_BYTES // 2
    return Mesh(
        clock=clock,
        control=Control.zeros((count, slots)),
        pes=_aligned_zeros((count, MOVING + lanes, rows + 1, cols), np.float32),
        weights=_aligned_zeros((count, rows, cols), np.uint16),
        activations=np.zeros((count, lanes, rows, ring_length), np.uint16),
        edge=np.zeros((count, lanes, slots, cols), np.int32),
        transfers=np.zeros((count, slots, *transfer_shape), np.int32),
    )


def _aligned_zeros(shape: tuple[int, ...], dtype: type[_Scalar]) -> NDArray[_Scalar]:
    spare = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    start = -spare.ctypes.data % LINE_BYTES
    return spare[start : start - LINE_BYTES].view(dtype).reshape(shape)
