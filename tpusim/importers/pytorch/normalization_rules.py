"""The rules of ATen's layer, group and batch normalisations."""

import math
from collections.abc import Sequence

from tpusim.importers.pytorch.rules import rules, wide
from tpusim.ir.types import Ints
from tpusim.trace.data_movement import moveaxis, reshape
from tpusim.trace.numpy.special import rsqrt
from tpusim.trace.tracer import Array

Parameter = Array | None  # one that may be left out


def moments(x: Array, axes: Ints) -> tuple[Array, Array]:
    """The mean, and the mean square about it."""
    mean = wide(x).mean(axis=axes, keepdims=True)
    centred = wide(x) - mean
    return mean, (centred * centred).mean(axis=axes, keepdims=True)


def _scaled(x: Array, scale: Parameter, bias: Parameter) -> Array:
    x = x if scale is None else x * wide(scale)
    return x if bias is None else x + wide(bias)


def native_layer_norm(
    x: Array, shape: Sequence[int], scale: Parameter, bias: Parameter, eps: float
) -> list[Array]:
    mean, variance = moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    reciprocal = rsqrt(variance + eps)
    return [_scaled((wide(x) - mean) * reciprocal, scale, bias), mean, reciprocal]


def native_group_norm(
    x: Array, scale: Parameter, bias: Parameter, _n: int, _c: int, _hw: int, groups: int, eps: float
) -> list[Array]:
    """The channels stay last, as for the convolutions around it, and are averaged in groups."""
    images = wide(moveaxis(x, 1, -1))
    (count, *space, channels), pixels = images.shape, tuple(range(1, x.ndim - 1))

    def group_means(y: Array) -> Array:
        return reshape(y.mean(axis=pixels), (count, groups, -1)).mean(axis=-1)

    def spread(y: Array) -> Array:
        return reshape(y.repeat(channels // groups, axis=1), (count, *[1] * len(space), channels))

    mean = group_means(images)
    centred = images - spread(mean)
    reciprocal = rsqrt(group_means(centred * centred) + eps)
    return [moveaxis(_scaled(centred * spread(reciprocal), scale, bias), -1, 1), mean, reciprocal]


def _batch_norm(
    x: Array,
    scale: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_variance: Parameter,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Parameter]:
    """The result, the mean and reciprocal deviation that it used, and the running statistics."""
    images = wide(moveaxis(x, 1, -1))
    if training or running_mean is None or running_variance is None:
        mean, variance = (reshape(y, -1) for y in moments(images, tuple(range(x.ndim - 1))))
    else:
        mean, variance = wide(running_mean), wide(running_variance)
    if training and running_mean is not None and running_variance is not None:
        count = math.prod(images.shape[:-1])
        unbiased = variance * (count / max(count - 1, 1))
        running_mean = running_mean + (mean - running_mean) * momentum
        running_variance = running_variance + (unbiased - running_variance) * momentum
    reciprocal = rsqrt(variance + eps)
    y = _scaled(images - mean, _scaled(reciprocal, scale, None), bias)
    return [moveaxis(y, -1, 1), mean, reciprocal, running_mean, running_variance]


RULES = rules(
    native_layer_norm,
    native_group_norm,
    _native_batch_norm_legit_functional=_batch_norm,
    _native_batch_norm_legit_no_training=lambda x, scale, bias, mean, variance, momentum, eps: (
        _batch_norm(x, scale, bias, mean, variance, False, momentum, eps)
    ),
    _native_batch_norm_legit__no_stats=lambda x, scale, bias, _, momentum, eps: _batch_norm(
        x, scale, bias, None, None, True, momentum, eps
    ),
)
