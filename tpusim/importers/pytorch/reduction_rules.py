"""The rules of ATen's reductions, scans and sorts, and of the normalisations built on them."""

import math
from collections.abc import Callable, Sequence
from functools import wraps

import numpy as np

from tpusim import nn
from tpusim.importers.pytorch.rules import RuleFunction, rules, wide
from tpusim.importers.xla import reduction_ops, sort_network
from tpusim.ir.types import Axes, Ints, Shape
from tpusim.numerics.formats import BOOL, F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import moveaxis, reshape
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

Dims = int | Axes | None  # None or no axes means all of them


def _axes(x: DuckArray, dims: Dims) -> Ints:
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(axis % x.ndim for axis in listed) if x.ndim else ()


def _in_result_words(x: Array, out: Shape) -> Array:
    """A `dtype` argument casts the operand first. Sums are in 32 bits."""
    return x.astype(out.format).astype(out.format.wide)


def _reduction(method: str, of_nothing: float) -> RuleFunction:
    def apply(x: Array, dims: Dims = None, *, out: Shape) -> ArrayLike:
        if not x.size:
            return of_nothing
        x = x.astype(BOOL) if method in ("any", "all") else _in_result_words(x, out)
        return reshape(getattr(x, method)(axis=_axes(x, dims)), out.shape)

    return apply


def _of_everything(rule: RuleFunction) -> RuleFunction:
    """For an overload that has no axes, and whose second argument is something else."""
    return lambda x, *, out: rule(x, out=out)


def _along_one_axis(function: RuleFunction) -> RuleFunction:
    """PyTorch lets a tensor of no dimensions stand for one of one."""

    @wraps(function)
    def apply(x: Array, *args: object, **keywords: object) -> object:
        found = function(reshape(x, x.shape or 1), *args, **keywords)
        if x.ndim:
            return found
        return [reshape(y, ()) for y in found] if isinstance(found, list) else reshape(found, ())

    return apply


def _extremum_and_index(function: str) -> RuleFunction:
    def apply(x: Array, dim: int | None, *, out: Shape) -> list[Array]:
        x = reshape(x, -1) if dim is None or not x.ndim else x
        axis = (dim or 0) % x.ndim
        found = reduction_ops.extremum_and_index(x, hlo.iota(x.shape, axis), function, [axis])
        return [reshape(part, out.shape) for part in found]

    return apply


def _index_of(function: str) -> RuleFunction:
    return lambda x, dim, *, out: _extremum_and_index(function)(x, dim, out=out)[1]


def _variance(x: Array, dims: Dims, correction: float | None, *, out: Shape) -> Array:
    axes = _axes(x, dims)
    _, variance = _moments(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    return reshape(variance * (count / freedom if freedom > 0 else math.inf), out.shape)


def linalg_vector_norm(x: Array, order: float, dims: Dims, *, out: Shape) -> Array:
    sizes, axes = abs(wide(x)), _axes(x, dims)
    if math.isinf(order):
        norm = sizes.max(axis=axes) if order > 0 else sizes.min(axis=axes)
    elif order in (0, 1):
        norm = (sizes if order else (sizes != 0).astype(F32)).sum(axis=axes)
    elif order == 2:
        norm = as_array(np.sqrt((sizes * sizes).sum(axis=axes)))
    else:
        norm = (sizes ** float(order)).sum(axis=axes) ** (1 / order)
    return reshape(norm, out.shape)


def _cumulative(function: str) -> RuleFunction:
    return _along_one_axis(
        lambda x, dim, *, out: reduction_ops.cumulative(
            _in_result_words(x, out), function, dim % x.ndim
        )
    )


def _running_extremum(function: str) -> RuleFunction:
    def apply(x: Array, dim: int) -> list[Array]:
        best = reduction_ops.cumulative(x, function, axis := dim % x.ndim)
        places = where((x == best) | (x != x), hlo.iota(x.shape, axis), 0)
        return [best, reduction_ops.cumulative(places, "maximum", axis)]

    return _along_one_axis(apply)


def _sort(x: Array, dim: int, descending: bool) -> list[Array]:
    """Always stable."""
    ascending = sort_network.by_keys(1)
    order = (lambda lefts, rights: ascending(rights, lefts)) if descending else ascending
    return sort_network.sort([x, hlo.iota(x.shape, dim % x.ndim)], dim, order)


def topk(x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    return sort_network.top_k(x, k, dim, largest=largest)


def _softmax(function: Callable[[Array, int], object]) -> RuleFunction:
    return _along_one_axis(lambda x, dim: function(wide(x), dim))


def _moments(x: Array, axes: Ints) -> tuple[Array, Array]:
    """The mean, and the mean square about it."""
    mean = wide(x).mean(axis=axes, keepdims=True)
    centred = wide(x) - mean
    return mean, (centred * centred).mean(axis=axes, keepdims=True)


def _scaled(x: DuckArray, scale: Array | None, bias: Array | None) -> DuckArray:
    x = x if scale is None else x * wide(scale)
    return x if bias is None else x + wide(bias)


def native_layer_norm(
    x: Array, shape: Sequence[int], scale: Array | None, bias: Array | None, eps: float
) -> list[DuckArray]:
    mean, variance = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    reciprocal = nn.rsqrt(variance + eps)
    return [_scaled((wide(x) - mean) * reciprocal, scale, bias), mean, reciprocal]


def _batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    training: bool,
    _momentum: float,
    eps: float,
) -> list[DuckArray]:
    """Channels go last, as for the convolutions around it. Running statistics are not updated."""
    images = moveaxis(x, 1, -1)
    mean, variance = (None, None) if training else (running_mean, running_variance)
    return [moveaxis(as_array(nn.batch_norm(images, mean, variance, scale, bias, eps=eps)), -1, 1)]


_SUM, _MEAN, _PROD = _reduction("sum", 0), _reduction("mean", math.nan), _reduction("prod", 1)
_MAX, _MIN = _reduction("max", -math.inf), _reduction("min", math.inf)
RULES = rules(
    linalg_vector_norm,
    native_layer_norm,
    sum__dim_IntList=_SUM,
    sum__default=_of_everything(_SUM),
    mean__dim=_MEAN,
    mean__default=_of_everything(_MEAN),
    prod__dim_int=_PROD,
    prod__default=_of_everything(_PROD),
    amax=_MAX,
    amin=_MIN,
    max__default=_MAX,
    min__default=_MIN,
    any=_reduction("any", False),
    all=_reduction("all", True),
    max__dim=_extremum_and_index("maximum"),
    min__dim=_extremum_and_index("minimum"),
    argmax=_index_of("maximum"),
    argmin=_index_of("minimum"),
    var__correction=_variance,
    cumsum=_cumulative("add"),
    cumprod=_cumulative("multiply"),
    logcumsumexp=_cumulative("logaddexp"),
    cummax=_running_extremum("maximum"),
    cummin=_running_extremum("minimum"),
    sort__default=_along_one_axis(_sort),
    sort__stable=_along_one_axis(lambda x, _, dim, descending: _sort(x, dim, descending)),
    topk=_along_one_axis(topk),
    _softmax=_softmax(nn.softmax),
    _log_softmax=_softmax(nn.log_softmax),
    _native_batch_norm_legit_functional=_batch_norm,
    _native_batch_norm_legit_no_training=lambda x, scale, bias, mean, variance, momentum, eps: (
        _batch_norm(x, scale, bias, mean, variance, False, momentum, eps)
    ),
    _native_batch_norm_legit__no_stats=lambda x, scale, bias, _, momentum, eps: _batch_norm(
        x, scale, bias, None, None, True, momentum, eps
    ),
)
