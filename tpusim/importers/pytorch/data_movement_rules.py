"""The rules of ATen's views, copies, casts and padding."""

from collections.abc import Sequence

import numpy as np
from torch import fx

from tpusim.errors import Error
from tpusim.importers.pytorch.elementwise_rules import number_in
from tpusim.importers.pytorch.rules import RuleFunction, rules
from tpusim.importers.xla import bit_ops
from tpusim.ir.types import Axes, Shape
from tpusim.trace import data_movement, hlo
from tpusim.trace.data_movement import along, concatenate, moveaxis, reshape, transpose
from tpusim.trace.numpy.indexing import getitem, take
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray


def _slice(x: Array, axis: int, start: int | None, end: int | None, step: int) -> Array:
    return along(x, axis % x.ndim, slice(start, end, step))


def select(x: Array, axis: int, index: ArrayLike) -> object:
    return getitem(x, (*[slice(None)] * (axis % x.ndim), index))


def split_with_sizes(x: Array, sizes: Sequence[int], axis: int) -> list[RuleFunction]:
    ends = np.cumsum(sizes).tolist()
    spans = map(slice, [0, *ends], ends)
    return [lambda span=span: along(x, axis % x.ndim, span) for span in spans]


def cat(parts: Sequence[DuckArray], axis: int, *, out: Shape) -> Array:
    return concatenate([as_array(x, out.format) for x in parts if x.size], axis)


def repeat(x: Array, counts: Sequence[int]) -> object:
    return np.tile(x, counts)


def _view_as_dtype(x: Array, *, out: Shape) -> Array:
    if x.size > out.size:
        x = reshape(x, (*out.shape, -1))
    return reshape(bit_ops.bitcast(x, out.format), out.shape)


def _padding(x: Array, edges: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(edges[::2], edges[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def constant_pad_nd(x: Array, edges: Sequence[int], value: float, *, out: Shape) -> ArrayLike:
    fill = number_in(out.format, value)
    return hlo.pad(x, fill, _padding(x, edges)) if x.size else fill


def _padded(mode: str) -> RuleFunction:
    def pad(x: Array, edges: Sequence[int]) -> Array:
        widths = np.array(_padding(x, edges))
        grown = np.pad(x, np.maximum(widths, 0).tolist(), mode)  # type: ignore[call-overload]
        return hlo.pad(grown, 0, np.minimum(widths, 0).tolist())

    return pad


def unfold(x: Array, axis: int, size: int, step: int, *, out: Shape) -> Array:
    """Windows along an axis, whose elements become the last axis."""
    if not x.ndim:
        return x
    axis, count = axis % x.ndim, out.shape[axis % x.ndim]
    if size == step:
        tiles = along(x, axis, slice(count * size))
        windows = reshape(tiles, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    else:
        windows = take(x, np.arange(count)[:, None] * step + np.arange(size), axis)
    return moveaxis(windows, axis + 1, -1)


def as_strided(x: Array, shape: Axes, strides: Axes, offset: int | None, *, node: fx.Node) -> Array:
    """Each element is found in `x` by its address in PyTorch's storage."""
    held = node.args[0].meta["val"]
    start = held.storage_offset()
    offset = start if offset is None else offset
    if (tuple(shape), tuple(strides), offset) == (x.shape, held.stride(), start):
        return x
    have = _addresses(x.shape, held.stride(), start).ravel()
    wanted, order = _addresses(shape, strides, offset), np.argsort(have, kind="stable")
    places = order[np.minimum(np.searchsorted(have[order], wanted), have.size - 1)]
    if not np.array_equal(have[places], wanted):
        raise Error(
            "as_strided reaches outside its tensor here; call it on the whole of the tensor"
        )
    if np.array_equal(places.ravel(), np.arange(have.size)):
        return reshape(x, shape)
    return take(x, places)


def _addresses(shape: Axes, strides: Axes, offset: int) -> np.typing.NDArray[np.int64]:
    steps = zip(np.indices(shape, sparse=True), strides, strict=True)
    return np.asarray(sum((index * stride for index, stride in steps), np.int64(offset)))


_COPIES = "alias clone detach lift_fresh_copy _to_copy expand"  # the translator casts, broadcasts
_RESHAPES = "view view_copy _unsafe_view unsqueeze squeeze"
_PADS = dict(reflection="reflect", replication="edge")
RULES = rules(
    split_with_sizes,
    cat,
    repeat,
    constant_pad_nd,
    unfold,
    as_strided,
    **dict.fromkeys(_COPIES.split(), lambda x: x),
    **dict.fromkeys(_RESHAPES.split(), lambda x, *, out: reshape(x, out.shape)),
    **{f"{name}_pad{n}d": _padded(mode) for name, mode in _PADS.items() for n in (1, 2, 3)},
    view__dtype=_view_as_dtype,
    view_copy__dtype=_view_as_dtype,
    copy=lambda _, source: source,
    permute=transpose,
    permute_copy=transpose,
    as_strided_copy=as_strided,
    slice__Tensor=_slice,
    select__int=select,
    flip=lambda x, axes: data_movement.flip(x, axes) if x.ndim else x,
    diagonal=lambda x, offset, first, second: np.diagonal(x, offset, first, second),
)
