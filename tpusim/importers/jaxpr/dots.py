"""The primitives that run on the MXUs."""

import math
from collections.abc import Sequence
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np
from jax import lax

from tpusim.importers.jaxpr.interpreter import GRAPH_RULES, RULES, unsupported
from tpusim.importers.jaxpr.values import format_for, is_empty
from tpusim.importers.xla import window_ops
from tpusim.importers.xla.dots import Algorithm, multiplied
from tpusim.ir.builder import active
from tpusim.numerics.precision import PASSES
from tpusim.trace import hlo
from tpusim.trace.tracer import Array

_PRESETS: dict[str, str | Algorithm] = {
    **dict.fromkeys(("DEFAULT", "ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"), "default"),
    "BF16_BF16_F32": Algorithm("bf16", "bf16", "f32", 1),
    "BF16_BF16_F32_X3": Algorithm("bf16", "bf16", "f32", 3),
    "BF16_BF16_F32_X6": Algorithm("bf16", "bf16", "f32", 6),
    "F32_F32_F32": Algorithm("f32", "f32", "f32", 1),
}
_MLIR_TYPES = dict(float32="f32", bfloat16="bf16", float8_e4m3fn="f8E4M3FN", float8_e5m2="f8E5M2")


def _precision_of(asked: Any) -> str | Algorithm | None:
    """Of two precisions, one for each operand, the higher."""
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
    a: Any, b: Any, *, dimension_numbers: Any, precision: Any, out: Any, **_: Any
) -> Any:
    if is_empty(a):
        return 0
    contracting, batch = dimension_numbers
    dot = _block_dot if active().in_kernel else hlo.dot_general
    product = partial(dot, contracting=contracting, batch=batch)
    terms = math.prod(a.shape[axis] for axis in contracting[0])
    return multiplied(product, a, b, format_for(out.dtype), terms, _precision_of(precision))


def _block_dot(a: Array, b: Array, contracting: Sequence[Any], batch: Sequence[Any]) -> Any:
    left, right = list(ascii_letters[: a.ndim]), list(ascii_letters[-b.ndim :][: b.ndim])
    for ours, theirs in (*zip(*batch, strict=True), *zip(*contracting, strict=True)):
        right[theirs] = left[ours]
    shared = {*left} & {*right}
    made = [left[axis] for axis in batch[0]] + [x for x in left + right if x not in shared]
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(made)}", a, b)


def convolution(
    x: Array,
    w: Array,
    *,
    dimension_numbers: Any,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    out: Any,
    **_: Any,
) -> Any:
    def product(x: Array, w: Array) -> Any:
        slides = window_strides, padding, lhs_dilation, rhs_dilation
        groups = feature_group_count, batch_group_count
        return window_ops.convolution(x, w, dimension_numbers, *slides, *groups)

    terms = w.size // w.shape[dimension_numbers.rhs_spec[0]]
    return multiplied(product, x, w, format_for(out.dtype), terms, _precision_of(precision))


RULES.update(dot_general=dot_general)
GRAPH_RULES.update(conv_general_dilated=convolution)
