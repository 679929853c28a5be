"""The rules of StableHLO's dots, convolutions, batch normalisation and linear algebra."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.stablehlo.reduction_rules import window_of
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import linear_algebra, window_ops
from tpusim.importers.xla.dot_precision import dot_with_precision, general_dot
from tpusim.importers.xla.ragged_dot import general_ragged_dot
from tpusim.numerics.formats import F32
from tpusim.trace.data_movement import broadcast_to, expand_dims
from tpusim.trace.numpy import special
from tpusim.trace.tracer import Array


def dot_general(ctx: Translator, op: Operation, a: Array | None, b: Array | None) -> Array:
    return _with_precision(op, partial(general_dot, **op.attributes["dot_dimension_numbers"]), a, b)


def dot(ctx: Translator, op: Operation, a: Array | None, b: Array | None) -> Array:
    contracting = [len(op.operands[0].tensor.shape) - 1], [0]
    return _with_precision(op, partial(general_dot, contracting=contracting, batch=((), ())), a, b)


def ragged_dot(ctx: Translator, op: Operation, *operands: Array | None) -> Array:
    a, b, sizes = operands
    axes = [list(map(int, x)) for x in op.attributes["ragged_dot_dimension_numbers"]]
    numbers: dict[str, Any] = dict(
        batch=axes[:2], contracting=axes[2:4], ragged=axes[4][0], group=axes[5]
    )
    if sizes is None:
        return broadcast_to(0, op.type.shape)
    return _with_precision(op, partial(general_ragged_dot, group_sizes=sizes, **numbers), a, b)


def convolution(ctx: Translator, op: Operation, x: Array | None, w: Array | None) -> Array:
    layouts = op.attributes["dimension_numbers"]
    _, features, *taps = (op.operands[1].tensor.shape[axis] for axis in layouts[1])
    groups = op.attributes["feature_group_count"], op.attributes["batch_group_count"]
    window = window_of(op, taps)
    convolve = partial(window_ops.convolution, layouts=layouts, window=window, groups=groups)
    product = partial(dot_with_precision, convolve, terms=features * math.prod(taps))
    return _with_precision(op, product, x, w)


def _with_precision(
    op: Operation, product: Callable[..., Array], a: Array | None, b: Array | None
) -> Array:
    """`DEFAULT` is left to the run: JAX writes it also where no precision was asked for."""
    if a is None or b is None:
        return broadcast_to(0, op.type.shape)
    stated = op.attributes.get("precision_config", [])
    precision = next((name.lower() for name in ("HIGHEST", "HIGH") if name in stated), None)
    asked = op.attributes.get("algorithm", precision)
    return product(a, b, result=op.type.format, precision=asked)


def batch_norm_inference(ctx: Translator, op: Operation, x: Array, *features: Array) -> Array:
    scale, offset, mean, variance = (_per_feature(op, feature) for feature in features)
    return (x - mean) * (scale * special.rsqrt(variance + op.attributes["epsilon"])) + offset


def batch_norm_training(ctx: Translator, op: Operation, x: Array, *affine: Array) -> list[Array]:
    moments = [x.astype(F32).mean(axis=_batch_axes(op)), x.astype(F32).var(axis=_batch_axes(op))]
    return [batch_norm_inference(ctx, op, x, *affine, *moments), *moments]


def batch_norm_grad(ctx: Translator, op: Operation, x: Array, *others: Array) -> list[Array]:
    scale, mean, variance = (_per_feature(op, feature) for feature in others[:3])
    gradient, inverse = others[3].astype(F32), special.rsqrt(variance + op.attributes["epsilon"])
    normal = (x - mean) * inverse
    of_scale, of_offset = (y.sum(axis=_batch_axes(op)) for y in (gradient * normal, gradient))
    total = _per_feature(op, of_offset) + normal * _per_feature(op, of_scale)
    return [(gradient - total / (x.size // scale.size)) * (scale * inverse), of_scale, of_offset]


def _batch_axes(op: Operation) -> tuple[int, ...]:
    return tuple(i for i in range(len(op.type.shape)) if i != op.attributes["feature_index"])


def _per_feature(op: Operation, feature: Array) -> Array:
    """A vector with an element per feature, in f32 and shaped to broadcast over the batch."""
    return expand_dims(feature.astype(F32), _batch_axes(op))


def triangular_solve(ctx: Translator, op: Operation, a: Array, b: Array) -> Array:
    flags = {name: op.attributes[name] for name in ("left_side", "lower", "unit_diagonal")}
    transposed = op.attributes["transpose_a"] != "NO_TRANSPOSE"
    return linear_algebra.triangular_solve(a, b, transposed=transposed, **flags)


def cholesky(ctx: Translator, op: Operation, a: Array) -> Array:
    return linear_algebra.cholesky(a, lower=op.attributes.get("lower", False))


_NORMS = (batch_norm_inference, batch_norm_training, batch_norm_grad)
_MATRICES = (dot_general, dot, convolution, triangular_solve, cholesky)
RULES = {rule.__name__: Rule(rule) for rule in (*_MATRICES, *_NORMS)}
RULES["chlo.ragged_dot"] = Rule(ragged_dot)
