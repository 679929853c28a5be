"""The rules of ATen's gathers and scatters. A run warns of an index that is out of bounds."""

from collections.abc import Sequence
from functools import wraps

import numpy as np

from tpusim.importers.pytorch.elementwise_rules import number_in
from tpusim.importers.pytorch.rules import RuleFunction, rules, wide
from tpusim.importers.xla.reduction_ops import identity
from tpusim.ir import IndexingSource
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F32, INT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, moveaxis, reshape
from tpusim.trace.numpy import indexing, mutation
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray, Index

_COMBINERS = dict(sum="add", mean="add", add="add", amax="maximum", amin="minimum")
_COMBINERS |= dict(prod="multiply", multiply="multiply")


def _checked(function: RuleFunction) -> RuleFunction:
    @wraps(function)
    def apply(*args: object, **keywords: object) -> object:
        source = active().pinned[-1]
        with sourced_from(source and IndexingSource(*source)):
            return function(*args, **keywords)

    return apply


def _as_index(indices: Sequence[Array | None]) -> Index:
    return tuple(slice(None) if index is None else index for index in indices)


def _assigned(x: Array, index: Index, values: ArrayLike, function: str = "copy") -> Array:
    mutation.assign(function, result := as_array(x), index, values)
    return result


@_checked
def embedding(table: Array, ids: Array) -> Array:
    return hlo.gather(table, [ids])


def index_select(x: Array, axis: int, index: Array) -> Array:
    if not x.ndim:
        return x
    return moveaxis(hlo.gather(moveaxis(x, axis, 0), [reshape(index, -1)]), 0, axis)


def index_put(x: Array, indices: Sequence[Array | None], values: Array, adds: bool) -> Array:
    if not all(index.size for index in indices if index is not None):
        return x
    return _assigned(x, _as_index(indices), values.astype(x.dtype), "add" if adds else "copy")


def _places(index: Array, axis: int) -> list[Array]:
    """`index` along one axis, and every place along the others."""
    return [
        index if i == axis % index.ndim else hlo.iota(index.shape, i) for i in range(index.ndim)
    ]


def gather(x: Array, axis: int, index: Array, *, out: Shape) -> Array:
    x, index = (reshape(a, a.shape or 1) for a in (x, index))
    return reshape(hlo.gather(x, _places(index, axis)), out.shape)


def scatter(
    x: Array, axis: int, index: Array, source: Array | float, reduce: str | None = None
) -> Array:
    if not index.size:
        return x
    table, index = (reshape(a, a.shape or 1) for a in (x, index))
    values = as_array(number_in(x.type.format, source), x.dtype)
    values = values[tuple(map(slice, index.shape))] if values.ndim else values
    function = _COMBINERS[reduce] if reduce else "copy"
    return reshape(hlo.scatter(table, _places(index, axis), values, function), x.shape)


def scatter_reduce(
    x: Array, axis: int, index: Array, source: Array, reduce: str, include_self: bool
) -> object:
    start = x
    if not include_self:
        start = scatter(x, axis, index, identity(_COMBINERS[reduce], x.type.format))
    total = scatter(start, axis, index, source, reduce)
    if reduce != "mean":
        return total
    counts = np.maximum(scatter(broadcast_to(+include_self, x.shape), axis, index, 1, "add"), 1)
    return wide(total) / counts if x.type.format.is_float else total // counts


def slice_scatter(
    x: Array, source: DuckArray, axis: int, start: int | None, end: int | None, step: int
) -> Array:
    index = (*[slice(None)] * (axis % x.ndim), slice(start, end, step))
    return _assigned(x, index, source.astype(x.dtype)) if source.size else x


def select_scatter(x: Array, source: Array, axis: int, index: ArrayLike) -> Array:
    return _assigned(x, (*[slice(None)] * (axis % x.ndim), index), source.astype(x.dtype))


def diagonal_scatter(x: Array, source: Array, offset: int, first: int, second: int) -> Array:
    if not source.size:
        return x
    steps, matrices = np.arange(source.shape[-1]), moveaxis(x, (first, second), (-2, -1))
    index = (..., steps + max(-offset, 0), steps + max(offset, 0))
    return moveaxis(_assigned(matrices, index, source.astype(x.dtype)), (-2, -1), (first, second))


def _repeated_places(counts: Array, *, out: Shape) -> object:
    """Each place, as many times as its count says."""
    return _rank_among(as_array(np.cumsum(counts)), hlo.iota(out.shape, 0), right=True)


def masked_scatter(x: Array, mask: Array, source: Array, *, out: Shape) -> Array:
    """The nth place that is marked takes the nth element of the source."""
    if not source.size:
        return x
    mask = broadcast_to(mask, out.shape)
    places = np.maximum(np.cumsum(reshape(mask, -1).astype(INT32)) - 1, 0)
    return where(mask, reshape(hlo.gather(reshape(source, -1), [places]), out.shape), x)


def _embedding_bag(
    table: Array,
    ids: Array,
    offsets: Array,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    weights: Array | None,
    _include_last_offset: bool,
    padding_id: int,
    *,
    out: Shape,
) -> list[Array]:
    """The modes are sum, mean and max. The other results serve only gradients."""
    count = out.shape[0]
    bags = as_array(np.searchsorted(offsets, hlo.iota(ids.shape, 0), side="right") - 1)
    bags = where(ids == padding_id, count, bags)  # a scatter drops what is outside
    rows = wide(embedding(table, ids))
    rows = rows if weights is None else rows * weights[:, None]
    start, function = (-np.inf, "maximum") if mode == 2 else (0.0, "add")
    totals = hlo.scatter(broadcast_to(start, out.shape), [bags], rows, function)
    sizes = hlo.scatter(broadcast_to(0, (count, 1)), [bags], 1)
    return [where(sizes > 0, totals / sizes if mode == 1 else totals, 0)]


def histc(x: Array, bins: int, low: Array | float, high: Array | float) -> object:
    values = wide(reshape(x, -1))
    if low == high:
        low, high = values.min(), values.max()
        low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    places = np.minimum(((values - low) * bins / (high - low)).astype(INT32), bins - 1)
    places = where((values >= low) & (values <= high), places, bins)
    return (places[:, None] == hlo.iota((1, bins), 1)).astype(F32).sum(axis=0)


def _rank_among(edges: Array, x: ArrayLike, right: bool) -> object:
    """Where each element would go in a sorted last axis."""
    x = as_array(x)
    rows, edges = x[..., None], edges[..., None, :] if edges.ndim > 1 else edges
    is_after = ~(rows < edges) if right else ~(rows <= edges)
    return is_after.astype(INT32).sum(axis=-1)


def searchsorted(
    edges: Array, x: ArrayLike, _: bool, right: bool, side: str | None, order: Array | None
) -> object:
    edges = edges if order is None else indexing.take_along_axis(edges, order)
    return _rank_among(edges, x, right or side == "right")


RULES = rules(
    _checked(index_select),
    _checked(index_put),
    _checked(gather),
    _checked(scatter),
    _checked(scatter_reduce),
    slice_scatter,
    select_scatter,
    diagonal_scatter,
    masked_scatter,
    _embedding_bag,
    histc,
    searchsorted,
    _embedding_bag_forward_only=_embedding_bag,
    repeat_interleave__Tensor=_repeated_places,
    bucketize=lambda x, edges, _, right: _rank_among(edges, x, right),
    embedding=embedding,
    index__Tensor=_checked(lambda x, indices: indexing.getitem(x, _as_index(indices))),
    scatter_add=_checked(lambda x, axis, index, source: scatter(x, axis, index, source, "add")),
)
