"""The rules of the primitives that Pallas adds for a kernel's values, and of a kernel's gathers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax import lax
from jax.core import ShapedArray

from tpusim.importers.jaxpr.jax_internals import _einshape, _einshape_kernel
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue, format_for, reshaped
from tpusim.importers.xla import bit_ops
from tpusim.ir.builder import active
from tpusim.ir.source_locations import warn_portability
from tpusim.lang import packing
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.numerics.formats import F32, INT32, HostArray
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape, transpose
from tpusim.trace.lane_gathers import gather_along
from tpusim.trace.numpy import manipulation
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.float_bits import copysign, word
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray


def roll(
    x: Array, shift: Array, axis: int, stride: int | None, stride_axis: int, **_: object
) -> Array:
    """With a `stride`, each slice along `stride_axis` is rolled that much more."""
    if stride:
        places = hlo.iota(x.shape, axis) - (shift + stride * hlo.iota(x.shape, stride_axis))
        take: Callable[..., DuckArray] = gather_along if active().in_kernel else np.take_along_axis
        return as_array(take(x, places % x.shape[axis], axis))
    known = shift.value.constant
    tile = {-1: LANES, -2: SUBLANES}.get(axis - x.ndim, 1)
    if known is None and x.shape[axis] % tile and active().in_kernel:  # JAX's tpu_pallas_test.py
        warn_portability(
            f"a TPU cannot roll an axis of {x.shape[axis]} by a traced shift; pad the axis to a "
            f"multiple of {tile}, or make the shift a constant",
            active().pinned[-1],
        )
    return manipulation.roll(x, shift if known is None else known, axis)


def bitcast(x: Array, out: ShapedArray, dim: int = -2, **_: object) -> Array:
    """It packs and unpacks rows, which in a kernel moves nothing; or else lanes."""
    fmt = format_for(out)
    if fmt.bits == x.type.format.bits:
        return bit_ops.bitcast(x, fmt)
    if dim == x.ndim - 1:
        columns = bitcast(reshape(x, (*x.shape, 1)), out.update(shape=(*out.shape, 1)))
        return reshape(columns, out.shape)
    if active().in_kernel:
        return packing.bitcast(x, fmt.dtype)
    if fmt.bits > x.type.format.bits:
        x = reshape(x, (*out.shape[:-1], -1, out.shape[-1])).mT
    cast = bit_ops.bitcast(x, fmt)
    return cast if cast.shape == out.shape else reshape(cast.mT, out.shape)


def pack_elementwise(*xs: Array, packed_dtype: jax.typing.DTypeLike, **_: object) -> Array:
    return packing.pack_elementwise(xs, packed_dtype)


def unpack_elementwise(
    x: Array, index: int, packed_dtype: jax.typing.DTypeLike, out: ShapedArray, **_: object
) -> Array:
    return packing.unpack_elementwise(x, index, packed_dtype, out.dtype)


def stochastic_round(x: Array, random_bits: Array, out: ShapedArray, **_: object) -> Array:
    """Add random bits below the last place that is kept, and truncate."""
    target = ml_dtypes.finfo(out.dtype)  # type: ignore[no-untyped-call]
    dropped, tiny = 2 ** (23 - target.nmant) - 1, float(target.smallest_normal)
    magnitude = abs(x.astype(F32))
    # The subnormals are spaced as the least normal numbers are, so lift them to those.
    lift = where(magnitude < tiny, tiny, 0.0)
    rounded = word(magnitude + lift) + (random_bits.astype(INT32) & dropped) & ~dropped
    return copysign(rounded.view(F32) - lift, x)


def einshape_lo(
    x: Array,
    equation: str,
    sizes: Sequence[tuple[str, int]],
    assert_is_tile_preserving: bool,
    avals_in: Sequence[ShapedArray],
    translator: Translator,
    **_: object,
) -> JaxValue:
    """In a kernel, Pallas rearranges whole tiles where it can, which costs nothing."""
    by_tiles = partial(_einshape_kernel, assert_is_tile_preserving=assert_is_tile_preserving)
    function = partial(by_tiles if active().in_kernel else _einshape, equation, **dict(sizes))
    return as_array(translator.call(function, [x], avals_in)[0])


def call_hi_primitive(
    *operands: JaxValue,
    _prim: Any,
    avals_in: Sequence[ShapedArray],
    translator: Translator,
    **_: object,
) -> list[JaxValue]:
    """One that is defined by a function of others, as `einshape` is."""
    return translator.call(
        lambda *xs: _prim.expand(*_prim.in_tree.unflatten(xs)), operands, avals_in
    )


def gather_along_axis(
    x: Array,
    indices: Array,
    numbers: lax.GatherDimensionNumbers,
    out: ShapedArray,
    fill: HostArray | None,
) -> Array:
    """A gather that `np.take_along_axis` can do. Without `fill`, an index is clamped."""
    batch = [axis for axis in range(out.ndim) if axis not in numbers.offset_dims]
    whole = sorted({*range(x.ndim)} - {*numbers.start_index_map, *numbers.operand_batching_dims})
    # For each axis of the operand, that of the result.
    places = dict(zip(whole, numbers.offset_dims, strict=False))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    places |= {axis: batch[own] for axis, own in pairs}
    free = sorted({*range(out.ndim)} - {*places.values()})
    if (
        numbers.collapsed_slice_dims != numbers.start_index_map
        or not len(free) == len(numbers.start_index_map) == 1
        or any(x.shape[axis] != out.shape[place] for axis, place in places.items())
    ):
        raise unsupported(
            "this gather in a Pallas kernel", "use jnp.take_along_axis, or index a ref in a loop"
        )
    (axis,) = numbers.start_index_map
    order = [places.get(each, *free) for each in range(x.ndim)]
    indices = reshaped(indices, [n if at in batch else 1 for at, n in enumerate(out.shape)])
    indices = transpose(broadcast_to(hlo.as_indices(indices), out.shape), order)
    inside = as_array(np.clip(indices, 0, x.shape[axis] - 1))
    picked = gather_along(x, inside, axis)
    if fill is not None:
        picked = where(inside == indices, picked, fill)
    return transpose(picked, np.argsort(order).tolist())


# Mosaic drops a callback. The others speak to its scheduler and to a profiler.
_WITHOUT_EFFECT = ("debug_callback", "add_dependency", "trace_value", "request_p_state")
RULES = {
    **rules(Traits.DATA_MOVEMENT, roll, einshape_lo),
    **rules(Traits.NONE, bitcast, call_hi_primitive),
    **rules(Traits.KERNEL_ONLY, pack_elementwise, unpack_elementwise, stochastic_round),
    **rules(Traits.KERNEL_ONLY, **dict.fromkeys(_WITHOUT_EFFECT, lambda *operands, **_: None)),
}
