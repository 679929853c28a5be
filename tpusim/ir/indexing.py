"""NumPy's indexing of a graph's arrays, with indices that may be traced or arrays themselves.

A traced index counts from the end if it is negative, and is then clamped, as in JAX.
"""

from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import hlo, shaping
from tpusim.ir.shaping import as_array, axes_of, expand_index, reshape, transpose
from tpusim.ir.tracer import GRAPH_RULES, Array, Traced, common_shape


def getitem(x: Any, index: Any) -> Array:
    x = as_array(x)
    items = expand_index(index, x.ndim)
    if not any(isinstance(item, Traced | np.ndarray | list | tuple | range) for item in items):
        return shaping.getitem(x, index)
    picks = {at: item for at, item in enumerate(items) if not isinstance(item, slice | None)}
    x = shaping.getitem(x, tuple(slice(None) if at in picks else i for at, i in enumerate(items)))
    indices = {axis: _from_the_front(item, x.shape[axis]) for axis, item in picks.items()}
    others = [axis for axis in range(x.ndim) if axis not in picks]
    rank = len(common_shape(list(indices.values())))
    if not rank:
        sizes = [1 if axis in picks else size for axis, size in enumerate(x.shape)]
        part = hlo.dynamic_slice(x, [indices.get(axis, 0) for axis in range(x.ndim)], sizes)
        return reshape(part, [x.shape[axis] for axis in others])
    picked = hlo.gather(transpose(x, [*picks, *others]), list(indices.values()))
    # Indices that stand side by side leave their axes in their place, and others put them first.
    place = min(picks) if max(picks) - min(picks) < len(picks) else 0
    rest = range(rank, picked.ndim)
    return transpose(picked, [*rest[:place], *range(rank), *rest[place:]])


def _from_the_front(index: Any, size: int) -> Any:
    if isinstance(index, Array):
        whole = np.issubdtype(index.dtype, np.integer)
        return np.where(index < 0, index.astype(np.int32) + size, index) if whole else index
    index = np.asarray(index)
    if index.dtype == np.bool_ and index.shape == (size,):
        return np.flatnonzero(index)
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
    if np.ndim(indices) != x.ndim:
        raise Error(f"np.take_along_axis needs indices with as many dimensions as {x.type}")
    (axis,) = axes_of(axis or 0, x.ndim)
    everywhere = [
        hlo.iota([size if i == other else 1 for i in range(x.ndim)], other)
        for other, size in enumerate(x.shape)
    ]
    everywhere[axis] = _from_the_front(indices, x.shape[axis])
    return hlo.gather(x, everywhere)


GRAPH_RULES.update(getitem=getitem, take=take, take_along_axis=take_along_axis)
