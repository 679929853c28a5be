"""The rules of StableHLO's dots, convolutions and batch normalisation."""

import math
from functools import partial

from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.stablehlo.reduction_rules import strides_and_padding
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import window_ops
from tpusim.importers.xla.dot_precision import Dot, dot_with_precision
from tpusim.numerics.formats import F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, expand_dims
from tpusim.trace.numpy import special
from tpusim.trace.tracer import Array


def dot_general(ctx: Translator, op: Operation, a: Array | None, b: Array | None) -> Array:
    numbers = op.attributes["dot_dimension_numbers"]
    terms = math.prod(op.operands[0].tensor.shape[axis] for axis in numbers["contracting"][0])
    return _with_precision(op, partial(hlo.dot_general, **numbers), a, b, terms)


def dot(ctx: Translator, op: Operation, a: Array | None, b: Array | None) -> Array:
    return _with_precision(op, _dot, a, b, op.operands[0].tensor.shape[-1])


def _dot(a: Array, b: Array) -> Array:
    return hlo.dot_general(a, b, ([a.ndim - 1], [0]))


def convolution(ctx: Translator, op: Operation, x: Array | None, w: Array | None) -> Array:
    given, layouts = op.attributes, op.attributes["dimension_numbers"]
    strides, padding = strides_and_padding(op, len(layouts[0]) - 2)
    convolve = partial(
        window_ops.convolution,
        layouts=layouts,
        strides=strides,
        padding=padding,
        lhs_dilation=given.get("lhs_dilation", ()),
        rhs_dilation=given.get("rhs_dilation", ()),
        feature_groups=given["feature_group_count"],
        batch_groups=given["batch_group_count"],
        reversal=given.get("window_reversal", ()),
    )
    terms = math.prod(op.operands[1].tensor.shape[axis] for axis in layouts[1][1:])
    return _with_precision(op, convolve, x, w, terms)


def _with_precision(op: Operation, dot: Dot, a: Array | None, b: Array | None, terms: int) -> Array:
    """`DEFAULT` is left to the run: JAX writes it also where no precision was asked for."""
    if a is None or b is None:
        return broadcast_to(0, op.type.shape)
    stated = op.attributes.get("precision_config", [])
    precision = next((name.lower() for name in ("HIGHEST", "HIGH") if name in stated), None)
    asked = op.attributes.get("algorithm", precision)
    return dot_with_precision(dot, a, b, op.type.format, terms, asked)


def batch_norm_inference(ctx: Translator, op: Operation, x: Array, *features: Array) -> Array:
    scale, offset, mean, variance = (_per_feature(op, feature) for feature in features)
    centred = x - mean
    inverse: Array = special.rsqrt(variance + op.attributes["epsilon"])
    return centred * (scale * inverse) + offset


def batch_norm_training(
    ctx: Translator, op: Operation, x: Array, scale: Array, offset: Array
) -> list[Array]:
    moments = [x.astype(F32).mean(axis=_batch_axes(op)), x.astype(F32).var(axis=_batch_axes(op))]
    return [batch_norm_inference(ctx, op, x, scale, offset, *moments), *moments]


def batch_norm_grad(ctx: Translator, op: Operation, x: Array, *others: Array) -> list[Array]:
    scale, mean, variance = (_per_feature(op, feature) for feature in others[:3])
    gradient, inverse = others[3].astype(F32), special.rsqrt(variance + op.attributes["epsilon"])
    normal = (x - mean) * inverse
    of_scale, of_offset = (y.sum(axis=_batch_axes(op)) for y in (gradient * normal, gradient))
    shared = (_per_feature(op, of_offset) + normal * _per_feature(op, of_scale)) / (
        x.size // scale.size
    )
    return [(gradient - shared) * (scale * inverse), of_scale, of_offset]


def _batch_axes(op: Operation) -> tuple[int, ...]:
    return tuple(i for i in range(len(op.type.shape)) if i != op.attributes["feature_index"])


def _per_feature(op: Operation, feature: Array) -> Array:
    """A vector with an element per feature, in f32 and shaped to broadcast over the batch."""
    return expand_dims(feature.astype(F32), _batch_axes(op))


_NORMS = (batch_norm_inference, batch_norm_training, batch_norm_grad)
RULES = {rule.__name__: Rule(rule) for rule in (dot_general, dot, convolution, *_NORMS)}
