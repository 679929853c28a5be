"""The rules of ATen's reductions, scans and sorts."""

import math
from collections.abc import Callable
from functools import wraps

import numpy as np

from tpusim import nn
from tpusim.importers.pytorch.normalization_rules import moments
from tpusim.importers.pytorch.rules import RuleFunction, rules, wide
from tpusim.importers.xla import reduction_ops, sort_network
from tpusim.ir.types import Axes, Ints, Shape
from tpusim.numerics.formats import BOOL, F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import along, reshape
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


def _var_mean(x: Array, dims: Dims, correction: float | None, *, out: Shape) -> list[Array]:
    axes = _axes(x, dims)
    mean, variance = moments(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    variance = variance * (count / freedom if freedom > 0 else math.inf)
    return [reshape(variance, out.shape), reshape(mean, out.shape)]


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


def _cdist_forward(a: Array, b: Array, order: float, *, out: Shape) -> Array:
    return linalg_vector_norm(wide(a)[..., :, None, :] - b[..., None, :, :], order, -1, out=out)


def _pdist_forward(x: Array, order: float, *, out: Shape) -> Array:
    firsts, seconds = np.triu_indices(len(x), 1)
    return linalg_vector_norm(wide(x)[firsts] - x[seconds], order, -1, out=out)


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
    return sort_network.sort_with_places(x, dim, descending=descending)


def _ranked(x: Array, rank: int | None, dim: int, *, out: Shape) -> list[Array]:
    """Counted from 1. With no rank, the lower median, which is NaN if any element is."""
    x = reshape(x, x.shape or 1)
    axis, ordered = dim % x.ndim, _sort(x, dim, descending=False)
    found = [along(part, axis, (rank or (x.shape[axis] + 1) // 2) - 1) for part in ordered]
    if rank is None and x.type.format.is_float:
        last = [along(part, axis, -1) for part in ordered]
        found = [where(np.isnan(last[0]), *pair) for pair in zip(last, found, strict=True)]
    return [reshape(part, out.shape) for part in found]


def topk(x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    return sort_network.top_k(x, k, dim, largest=largest)


def _softmax(function: Callable[[Array, int], object]) -> RuleFunction:
    return _along_one_axis(lambda x, dim: function(wide(x), dim))


_SUM, _MEAN, _PROD = _reduction("sum", 0), _reduction("mean", math.nan), _reduction("prod", 1)
_MAX, _MIN = _reduction("max", -math.inf), _reduction("min", math.inf)
RULES = rules(
    linalg_vector_norm,
    _cdist_forward,
    _pdist_forward,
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
    var__correction=lambda x, dims, correction, *, out: _var_mean(x, dims, correction, out=out)[0],
    var_mean__correction=_var_mean,
    kthvalue=_ranked,
    median__dim=lambda x, dim, *, out: _ranked(x, None, dim, out=out),
    median__default=lambda x, *, out: _ranked(reshape(x, -1), None, 0, out=out)[0],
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
)
