"""The registers of a bank of meshes, each of R rows and C columns of PEs with L lanes.

All that is issued in one cycle (rows of activations, a switch, a transfer of weights) crosses the
mesh as one *wavefront*. At *stage* s, which is s cycles later, it is at the PEs with k + c = s, and
at stage R + C − 1 it has left. A wavefront keeps one *slot* of each ring all the way: a clock
moves the rings' head, not their data.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Words = NDArray[np.int32]
# Every operand is exact in bf16. Keeping only those bits halves what a clock reads of them.
Halves = NDArray[np.uint16]
Records = NDArray[Any]

# Up to this size, a column's sum of int8 products is at most 2²⁴, and so exact in float32.
MAX_SIZE = 1024

# What stays in a PE. The other one of weight and sum moves down a row each cycle.
HOLD_WEIGHTS, HOLD_SUMS, HOLD_INT32_SUMS = range(3)

# The planes of `Mesh.pes`: the sum that stays, the shadow register, and for each lane the one that
# moves. PE(k, c) is at [k + 1, c], and row 0 is the top edge. Where sums move, their rows are a
# ring that starts at the clock's `turn`, so that a sum passes down without being copied.
ACTIVE, SHADOW, MOVING = range(3)

# A wavefront's control word: the lanes with a row, whether it switches, and its transfer's PEs.
# A switch or a transfer is a *command*. Commands are chained, from the youngest at `command_stage`
# to the one `gap` stages ahead of it and so on, to save a search in every cycle.
_CONTROL = np.dtype(
    [(name, np.int32) for name in ("lanes", "switch", "row", "rows", "col", "cols", "gap")]
)
_CLOCK = np.dtype(
    [
        (name, np.int64)
        for name in ("mode", "head", "turn", "cycles_to_idle", "lanes", "command_stage")
    ]
)

_LINE_BYTES = 64  # of the host's cache


class Mesh(NamedTuple):
    clock: Records  # [unit]
    control: Records  # [unit, slot]
    pes: Floats  # [unit, plane, R + 1, C]
    weights: Halves  # [unit, R, C]: those that stay
    activations: Halves  # [unit, lane, R, slot]; the ring lies twice, so that no window wraps
    edge: Words  # [unit, lane, slot, C]: rows being de-skewed below, or skewed above
    transfers: Words  # [unit, slot, row, column]: on their way to or from the shadow registers


def make_mesh(
    count: int,
    rows: int,
    cols: int,
    lanes: int,
    transfer_shape: tuple[int, int],
    mode: int = HOLD_WEIGHTS,
) -> Mesh:
    """`count` empty meshes. One transfer reaches a block of PEs of at most `transfer_shape`."""
    slots = rows + cols
    clock = np.zeros(count, _CLOCK)
    clock["mode"], clock["command_stage"] = mode, slots
    # An odd number of cache lines, or the rings of all the rows fall in the same few cache sets.
    ring_halves = (-(-4 * slots // _LINE_BYTES) | 1) * _LINE_BYTES // 2
    return Mesh(
        clock=clock,
        control=np.zeros((count, slots), _CONTROL),
        pes=_aligned_zeros((count, MOVING + lanes, rows + 1, cols), np.float32),
        weights=_aligned_zeros((count, rows, cols), np.uint16),
        activations=np.zeros((count, lanes, rows, ring_halves), np.uint16),
        edge=np.zeros((count, lanes, slots, cols), np.int32),
        transfers=np.zeros((count, slots, *transfer_shape), np.int32),
    )


def _aligned_zeros(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    spare = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _LINE_BYTES, np.uint8)
    start = -spare.ctypes.data % _LINE_BYTES
    return spare[start : start - _LINE_BYTES].view(dtype).reshape(shape)
