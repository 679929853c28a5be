"""The rules of dots, convolutions and batch normalisation."""

import math
from functools import partial
from typing import Any

import numpy as np

from tpusim.importers.stablehlo.interpreter import Rule, Walk
from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.stablehlo.reductions import strides_and_padding
from tpusim.importers.xla import window_ops
from tpusim.importers.xla.dots import Product, multiplied
from tpusim.numerics.formats import F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.numpy import special


def dot_general(walk: Walk, op: Operation, a: Any, b: Any) -> Any:
    numbers = op.attributes["dot_dimension_numbers"]
    terms = math.prod(op.operands[0].type.shape[axis] for axis in numbers["contracting"][0])
    return _multiplied(op, partial(hlo.dot_general, **numbers), a, b, terms)


def dot(walk: Walk, op: Operation, a: Any, b: Any) -> Any:
    return _multiplied(op, _dot, a, b, op.operands[0].type.shape[-1])


def _dot(a: Any, b: Any) -> Any:
    return hlo.dot_general(a, b, ([a.ndim - 1], [0]))


def convolution(walk: Walk, op: Operation, x: Any, w: Any) -> Any:
    given, layouts = op.attributes, op.attributes["dimension_numbers"]
    strides, padding = strides_and_padding(op, len(layouts[0]) - 2)
    product = partial(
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
    terms = math.prod(op.operands[1].type.shape[axis] for axis in layouts[1][1:])
    return _multiplied(op, product, x, w, terms)


def _multiplied(op: Operation, product: Product, a: Any, b: Any, terms: int) -> Any:
    """`DEFAULT` is left to the run: JAX writes it also where no precision was asked for."""
    if a is None or b is None:
        return broadcast_to(0, op.type.shape)
    stated = op.attributes.get("precision_config", [])
    precision = next((name.lower() for name in ("HIGHEST", "HIGH") if name in stated), None)
    asked = op.attributes.get("algorithm", precision)
    return multiplied(product, a, b, op.type.format, terms, asked)


def batch_norm_inference(walk: Walk, op: Operation, x: Any, *features: Any) -> Any:
    scale, offset, mean, variance = (_spread(op, feature) for feature in features)
    return (x - mean) * (scale * special.rsqrt(variance + op.attributes["epsilon"])) + offset


def batch_norm_training(walk: Walk, op: Operation, x: Any, scale: Any, offset: Any) -> list[Any]:
    moments = [moment(x.astype(F32), axis=_batch_axes(op)) for moment in (np.mean, np.var)]
    return [batch_norm_inference(walk, op, x, scale, offset, *moments), *moments]


def batch_norm_grad(walk: Walk, op: Operation, x: Any, *others: Any) -> list[Any]:
    scale, mean, variance = (_spread(op, feature) for feature in others[:3])
    gradient, inverse = others[3].astype(F32), special.rsqrt(variance + op.attributes["epsilon"])
    normal = (x - mean) * inverse
    of_scale, of_offset = (np.sum(y, axis=_batch_axes(op)) for y in (gradient * normal, gradient))
    shared = (_spread(op, of_offset) + normal * _spread(op, of_scale)) / (x.size // scale.size)
    return [(gradient - shared) * (scale * inverse), of_scale, of_offset]


def _batch_axes(op: Operation) -> tuple[int, ...]:
    return tuple(i for i in range(len(op.type.shape)) if i != op.attributes["feature_index"])


def _spread(op: Operation, feature: Any) -> Any:
    """In f32, and ready to broadcast over the batch."""
    return np.expand_dims(feature.astype(F32), _batch_axes(op))


_NORMS = (batch_norm_inference, batch_norm_training, batch_norm_grad)
RULES = {rule.__name__: Rule(rule) for rule in (dot_general, dot, convolution, *_NORMS)}
