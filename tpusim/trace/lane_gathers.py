"""In a kernel, gathers and rolls that are known only at run time."""

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.numerics.formats import BOOL, INT32
from tpusim.trace.data_movement import transpose
from tpusim.trace.promotion import as_array, as_value
from tpusim.trace.tracer import Array, ArrayLike


def gather_along(x: Array, indices: ArrayLike, axis: int) -> Array:
    """`np.take_along_axis` of a block, on an axis from 0. An index wraps around that axis."""
    picks = as_array(indices)
    if picks.ndim != x.ndim or picks.type.format.is_float or picks.type.format is BOOL:
        raise Error(f"indices along an axis of {x.type} are integers of its rank, not {picks.type}")
    if axis < x.ndim - 2:  # it changes places with the sublanes
        order = list(range(x.ndim))
        order[axis], order[-2] = order[-2], order[axis]
        swapped = gather_along(transpose(x, order), transpose(picks, order), x.ndim - 2)
        return transpose(swapped, order)
    try:
        common = np.broadcast_shapes(*(_resized(y.shape, axis, 1) for y in (x, picks)))
    except ValueError:
        raise Error(f"{x.type} and its indices {picks.type} differ on another axis") from None
    table = as_value(x, x.type.format, _resized(common, axis, x.shape[axis]))
    places = as_value(picks, INT32, _resized(common, axis, picks.shape[axis]))
    return Array(emit(ops.DynamicGather((table, places), axis=axis)))


def rotate(x: Array, shift: Array, axis: int) -> Array:
    """`np.roll` by a traced int32, where `ops.can_rotate` holds."""
    return Array(emit(ops.Rotate((x.value, shift.value), axis=axis)))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]
