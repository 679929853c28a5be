"""NumPy's indexing of a graph's arrays, with indices that may be traced or arrays themselves.

A traced index counts from the end if it is negative, and is then clamped, as in JAX.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import hlo, shaping
from tpusim.ir.shaping import as_array, axes_of, expand_index, reshape, transpose
from tpusim.ir.tracer import GRAPH_RULES, Array, Traced, common_shape
from tpusim.ir.types import EmptyError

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


def getitem(x: Any, index: Any) -> Array:
    x = as_array(x)
    if is_basic(index):
        return shaping.getitem(x, index)
    slices, picks = separated(x.shape, index)
    x = shaping.getitem(x, slices)
    others = [axis for axis in range(x.ndim) if axis not in picks.indices]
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
            raise Error(
                "the shape of x[mask] depends on the data, and a program's shapes are fixed; "
                "use np.where(mask, x, 0)"
            )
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


def take(x: Any, indices: Any, axis: int | None = None) -> Array:
    x = reshape(x, -1) if axis is None else as_array(x)
    return getitem(x, (*[slice(None)] * axes_of(axis or 0, x.ndim)[0], indices))


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Array:
    x = reshape(x, -1) if axis is None else as_array(x)
    return hlo.gather(x, along_axis(x, indices, axis or 0))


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
