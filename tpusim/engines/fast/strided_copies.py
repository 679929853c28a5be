"""Slices, broadcasts, transposes and concatenations of row-major blocks, as strided copies."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.structs import Struct

RANK = 12
SOURCE, TARGET = range(2)


class Strides(Struct):
    rank: int
    sizes: Annotated[NDArray[np.int64], (RANK,)]  # the last dimension first
    firsts: Annotated[NDArray[np.int64], (2,)]  # in the source and in the target
    steps: Annotated[NDArray[np.int64], (2, RANK)]


def strided_copies(
    op: ops.Broadcast | ops.Slice | ops.Transpose | ops.Concatenate,
) -> Iterator[tuple[object, ...]]:
    """A `Strides` row for each operand."""
    shape, placed = op.result.type.shape, 0
    for operand in op.operands:
        own = operand.type.shape
        sizes, first, steps, offset = shape, 0, _row_major(own), 0
        if isinstance(op, ops.Broadcast):
            steps = [step if size > 1 else 0 for step, size in zip(steps, own, strict=True)]
        elif isinstance(op, ops.Transpose):
            steps = [steps[axis] for axis in op.axes]
        elif isinstance(op, ops.Slice):
            first = int(np.dot(op.starts, steps))
            steps = np.multiply(op.steps, steps).tolist()
        else:
            axis = op.axis
            sizes, offset, placed = own, placed * _row_major(shape)[axis], placed + own[axis]
        axes = [axis for axis, size in enumerate(sizes) if size > 1][::-1] or [0]
        if len(axes) > RANK:
            raise Error(f"{op.source}: a block can have {RANK} dimensions above 1, not {len(axes)}")
        padded = [
            [values[axis] for axis in axes] + [0] * (RANK - len(axes))
            for values in (sizes, steps, _row_major(shape))
        ]
        yield len(axes), padded[0], (first, offset), padded[1:]


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
