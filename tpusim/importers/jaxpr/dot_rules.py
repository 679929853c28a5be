"""The rules of JAX's dots and convolutions."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from string import ascii_letters

import numpy as np
from jax import lax
from jax.core import ShapedArray

from tpusim import lang as tl
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Traits, rules
from tpusim.importers.jaxpr.values import format_for, is_empty
from tpusim.importers.xla import window_ops
from tpusim.importers.xla.dot_precision import Algorithm, Precision, dot_with_precision, general_dot
from tpusim.importers.xla.ragged_dot import general_ragged_dot
from tpusim.ir.builder import active
from tpusim.ir.types import Axes, Widths
from tpusim.numerics.formats import BF16, E4M3, F32, INT8, INT32
from tpusim.numerics.precision import PASSES
from tpusim.trace.data_movement import along, reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

_PRESETS: dict[str, str | Algorithm] = {
    **dict.fromkeys(("DEFAULT", "ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"), "default"),
    "BF16_BF16_F32": Algorithm("bf16", "bf16", "f32", 1),
    "BF16_BF16_F32_X3": Algorithm("bf16", "bf16", "f32", 3),
    "BF16_BF16_F32_X6": Algorithm("bf16", "bf16", "f32", 6),
    "F32_F32_F32": Algorithm("f32", "f32", "f32", 1),
}
_EXACT_TERMS = 2**24 // 128**2  # a longer sum of int8 products may be rounded in f32
_MLIR_TYPES = dict(float32="f32", bfloat16="bf16", float8_e4m3fn="f8E4M3FN", float8_e5m2="f8E5M2")


def _precision_of(asked: lax.PrecisionLike) -> Precision:
    """If each operand has its own precision, the higher one counts."""
    if asked is None:
        return None
    if isinstance(asked, lax.DotAlgorithm):
        names = (np.dtype(dtype).name for dtype in asked[:3])
        lhs, rhs, accumulator = (_MLIR_TYPES.get(name, name) for name in names)
        return Algorithm(lhs, rhs, accumulator, asked.num_primitive_operations)
    if isinstance(asked, lax.DotAlgorithmPreset):
        if asked.name not in _PRESETS:
            raise unsupported(f"the dot algorithm {asked.name}", f"use {', '.join(_PRESETS)}")
        return _PRESETS[asked.name]
    pair = asked if isinstance(asked, tuple) else (asked,)
    return max((str(each.name).lower() for each in pair), key=list(PASSES).index)


def dot_general(
    a: DuckArray,
    b: DuckArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    out: ShapedArray,
    **_: object,
) -> ArrayLike:
    if is_empty(a):
        return 0
    contracting, batch = dimension_numbers
    if not active().in_kernel:
        asked = _precision_of(precision)
        return general_dot(as_array(a), as_array(b), contracting, batch, format_for(out), asked)
    if _is_matrix_vector(as_array(a), as_array(b), dimension_numbers):
        vectors = reshape(as_array(b), (*a.shape[:-2], 1, -1)).astype(F32)
        return reshape(as_array((as_array(a).astype(F32) * vectors).sum(axis=-1)), out.shape)
    dot = partial(_kernel_dot, contracting=contracting, batch=batch)
    terms = math.prod(a.shape[axis] for axis in contracting[0])
    return dot_with_precision(dot, a, b, format_for(out), terms, _precision_of(precision))


def _is_matrix_vector(a: Array, b: Array, numbers: lax.DotDimensionNumbers) -> bool:
    """Whether Mosaic multiplies on the VPU, in full f32: it does if the right is a single row."""
    contracting, batch = (list(map(tuple, pair)) for pair in numbers)
    if contracting != [(a.ndim - 1,), (b.ndim - 1,)] or batch != [tuple(range(a.ndim - 2))] * 2:
        return False
    formats = a.type.format, b.type.format
    suits = formats == (F32, F32) or (b.ndim == a.ndim == 2 and all(x.is_float for x in formats))
    return suits and a.ndim > 1 and b.size * a.shape[-2] == a.size


def _kernel_dot(a: Array, b: Array, contracting: Sequence[Axes], batch: Sequence[Axes]) -> Array:
    if _mosaic_casts(a, b) and len(contracting[0]) == 1:
        (i,), (j,) = contracting
        spans = [slice(k, k + _EXACT_TERMS) for k in range(0, a.shape[i], _EXACT_TERMS)]
        parts = ((along(a, i, at), along(b, j, at)) for at in spans)
        dots = (_kernel_dot(x.astype(BF16), y.astype(BF16), contracting, batch) for x, y in parts)
        return reduce(add, (dot.astype(INT32) for dot in dots))
    left, right = list(ascii_letters[: a.ndim]), list(ascii_letters[-b.ndim :][: b.ndim])
    for left_axis, right_axis in (*zip(*batch, strict=True), *zip(*contracting, strict=True)):
        right[right_axis] = left[left_axis]
    shared = {*left} & {*right}
    output = [left[axis] for axis in batch[0]] + [x for x in left + right if x not in shared]
    return as_array(np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(output)}", a, b))


def _mosaic_casts(a: Array, b: Array) -> bool:
    """Where the MXU has FP8 in place of int8, a kernel's int8 operands are multiplied as bf16."""
    if not a.type.format is b.type.format is INT8:
        return False
    chip = tl.target().chip
    return chip.dtypes["int8"] == "refused" and chip.multiplies(E4M3, E4M3)


def ragged_dot_general(
    a: DuckArray,
    b: DuckArray,
    sizes: DuckArray,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike,
    group_offset: object,
    out: ShapedArray,
    **_: object,
) -> ArrayLike:
    if group_offset is not None:
        raise unsupported(
            "a ragged dot's group_offset, which JAX compiles for no device,",
            "slice the group sizes and roll the rows",
        )
    if is_empty(a) or is_empty(sizes):
        return 0
    numbers, arrays = ragged_dot_dimension_numbers, (as_array(a), as_array(b), as_array(sizes))
    contracting, batch = numbers.dot_dimension_numbers
    axes = contracting, batch, numbers.lhs_ragged_dimensions[0], numbers.rhs_group_dimensions
    asked = _precision_of(precision)
    return general_ragged_dot(*arrays, *axes, format_for(out), asked)


def conv_general_dilated(
    x: Array,
    w: Array,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Axes,
    padding: Widths,
    lhs_dilation: Axes,
    rhs_dilation: Axes,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    out: ShapedArray,
    **_: object,
) -> Array:
    taps = [w.shape[axis] for axis in dimension_numbers.rhs_spec[2:]]
    window = window_ops.Window(taps, window_strides, padding, lhs_dilation, rhs_dilation)
    groups = feature_group_count, batch_group_count
    dot = partial(window_ops.convolution, layouts=dimension_numbers, window=window, groups=groups)
    terms = w.size // w.shape[dimension_numbers.rhs_spec[0]]
    return dot_with_precision(dot, x, w, format_for(out), terms, _precision_of(precision))


RULES = rules(Traits.NONE, dot_general)
RULES |= rules(Traits.GRAPH_ONLY, conv_general_dilated, ragged_dot_general)
