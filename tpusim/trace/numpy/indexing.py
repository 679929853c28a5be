"""NumPy's indexing of a graph's arrays, with indices that may be traced or arrays themselves.

A traced index counts from the end if it is negative, and is then clamped, as in JAX. A run that
meets one out of bounds warns of it.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.graph import IndexingSource
from tpusim.ir.source_locations import user_source, warn
from tpusim.ir.types import EmptyError
from tpusim.trace import boolean_masks, data_movement, hlo
from tpusim.trace.data_movement import axes_of, expand_index, reshape, transpose
from tpusim.trace.dispatch import GRAPH_RULES
from tpusim.trace.promotion import as_array, common_shape
from tpusim.trace.tracer import Array, Traced

_ARRAYS = (Traced, np.ndarray, list, tuple, range)


@dataclass(frozen=True)
class Picks:
    """The integers and arrays in an index."""

    indices: dict[int, Any]  # by axis
    shape: tuple[int, ...]  # that they broadcast to
    place: int  # of that shape in the result

    def order(self, ndim: int) -> list[int]:
        """The transpose that moves their axes from the front to their place."""
        rest = range(len(self.shape), ndim)
        return [*rest[: self.place], *range(len(self.shape)), *rest[self.place :]]

    def box(self, shape: tuple[int, ...]) -> tuple[list[Any], list[int]]:
        """The starts and sizes of what scalars pick."""
        starts = [self.indices.get(axis, 0) for axis in range(len(shape))]
        return starts, [1 if axis in self.indices else size for axis, size in enumerate(shape)]


def is_basic(index: Any) -> bool:
    """Whether it holds only integers, slices, `None` and `...`."""
    return not any(isinstance(item, _ARRAYS) for item in _items(index))


def gives_view(index: Any, ndim: int) -> bool:
    """In NumPy, for a result of `ndim` dimensions. A single element is a copy."""
    items = _items(index)
    picks = (x for x in items if isinstance(x, _ARRAYS))
    is_plain = all(isinstance(x, Array) and x.is_scalar for x in picks)
    return is_plain and (ndim > 0 or any(x is ... for x in items))


def at_the_start(index: Any) -> tuple[Any, ...]:
    """An index of the same kind that suits any array."""
    return tuple(
        slice(None) if isinstance(x, slice) else _as_index_array(x) if _picks(x) else x
        for x in _items(index)
    )


def _as_index_array(item: Any) -> Any:
    return item if isinstance(item, Array) else np.asarray(with_zeros(item))


def checked() -> AbstractContextManager[None]:
    """Marks the ops traced inside, so that a run checks their indices."""
    pinned = active().pinned
    source = pinned[-1] if pinned else user_source()
    return sourced_from(source if pinned or not source else IndexingSource(*source))


def out_of_bounds(index: int, size: int) -> str:
    return (
        f"index {index} is out of bounds for a dimension of {size}, where NumPy would fail; here a "
        "read takes the nearest element and a write is dropped. Correct the index, or np.clip it"
    )


def getitem(x: Any, index: Any) -> Any:
    x = as_array(x)
    if is_basic(index):
        return data_movement.getitem(x, index)
    if (selection := boolean_masks.select(x, index)) is not None:
        return selection
    slices, picks = separated(x.shape, index)
    x = data_movement.getitem(x, slices)
    others = [axis for axis in range(x.ndim) if axis not in picks.indices]
    with checked():
        if not picks.shape:
            return reshape(hlo.dynamic_slice(x, *picks.box(x.shape)), [x.shape[i] for i in others])
        picked = hlo.gather(transpose(x, [*picks.indices, *others]), [*picks.indices.values()])
    return transpose(picked, picks.order(picked.ndim))


def separated(shape: tuple[int, ...], index: Any) -> tuple[tuple[Any, ...], Picks]:
    """An index as its slices and `None`s, and what then picks from their result."""
    given = [part for item in _items(index) for part in _by_axis(item)]
    items, sizes, indices = expand_index(tuple(given), len(shape)), iter(shape), {}
    for axis, item in enumerate(items):
        size = 1 if item is None else next(sizes)
        if _picks(item):
            indices[axis] = _from_the_front(item, size)
    # Indices that stand side by side leave their axes in their place, and others put them first.
    runs = sum(is_pick for is_pick, _ in groupby(given, _picks))
    picks = Picks(indices, common_shape([*indices.values()]), min(indices) if runs == 1 else 0)
    return tuple(slice(None) if _picks(item) else item for item in items), picks


def with_zeros(thing: Any) -> Any:
    """With a NumPy array in the place of each traced one, to find out shapes."""
    if isinstance(thing, tuple | list):
        return type(thing)(map(with_zeros, thing))
    return np.broadcast_to(thing.dtype.type(0), thing.shape) if isinstance(thing, Array) else thing


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _picks(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, slice))


@dataclass(frozen=True)
class _Masked:
    """What a mask that is known picks along one of its axes."""

    indices: Any
    size: int


def _by_axis(item: Any) -> list[Any]:
    if isinstance(item, list | tuple) and any(isinstance(part, Array) for part in item):
        return [np.stack(item)]
    if isinstance(item, np.ndarray | list) and (mask := np.asarray(item)).dtype == np.bool_:
        return [*map(_Masked, np.nonzero(mask), mask.shape)] if mask.ndim else [item]
    return [item]


def _from_the_front(index: Any, size: int) -> Any:
    if isinstance(index, _Masked):
        if index.size != size:
            raise Error(f"a mask of {index.size} cannot index a dimension of {size}")
        index = index.indices
    if isinstance(index, Array):
        if index.dtype == np.bool_:
            raise Error(boolean_masks.DATA_DEPENDENT)
        if (known := index.value.constant) is not None and not -size <= known < size:
            warn(out_of_bounds(known, size))
        whole = np.issubdtype(index.dtype, np.integer)
        return np.where(index < 0, index.astype(np.int32) + size, index) if whole else index
    index = np.asarray(index)
    if not index.size:
        raise EmptyError("an index is empty")
    if index.dtype.kind not in "iu":
        raise Error(f"cannot index a dimension of {size} with {index.dtype} of shape {index.shape}")
    for outside in index[(index < -size) | (index >= size)][:1]:
        raise Error(f"index {outside} is out of bounds for a dimension of {size}")
    return index.astype(np.int64) % size


def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    x = reshape(a, -1) if axis is None else as_array(a)
    (axis,) = axes_of(axis or 0, x.ndim)
    if mode == "wrap":
        indices = np.remainder(indices, x.shape[axis])
    elif mode == "clip":
        indices = np.clip(indices, 0, x.shape[axis] - 1)
    elif mode != "raise":
        raise Error(f"np.take has the modes raise, wrap and clip, and not {mode!r}")
    if _as_index_array(indices).dtype == np.bool_:  # numbers here, not a mask
        indices = _as_index_array(indices).astype(np.int32)
    return getitem(x, (*[slice(None)] * axis, indices))


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Array:
    x = reshape(x, -1) if axis is None else as_array(x)
    places = along_axis(x, indices, axis or 0)
    with checked():
        return hlo.gather(x, places)


def along_axis(x: Any, indices: Any, axis: int) -> list[Any]:
    """An index for each axis of `x`: `indices` for one, and every place for the others."""
    if np.ndim(indices) != x.ndim:
        raise Error(f"indices along an axis need as many dimensions as the array, {x.ndim}")
    (axis,) = axes_of(axis, x.ndim)
    return [
        _from_the_front(indices, size)
        if other == axis
        else hlo.iota([size if i == other else 1 for i in range(x.ndim)], other)
        for other, size in enumerate(x.shape)
    ]


GRAPH_RULES.update(getitem=getitem, take=take, take_along_axis=take_along_axis)
