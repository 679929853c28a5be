"""`x[index] = value` and `np.add.at` in a graph. They make a new value, which `x` then stands for.

In NumPy the write would show in every view of `x` too. Here those become unusable, so that a
program cannot silently mean something else. A traced index that is out of bounds writes nothing.
"""

import weakref
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import hlo, indexing, shaping
from tpusim.ir.builder import active
from tpusim.ir.graph_ops import FOLDS
from tpusim.ir.indexing import Picks
from tpusim.ir.shaping import as_array, reshape, transpose
from tpusim.ir.tracer import GRAPH_RULES, Array, as_value
from tpusim.ir.types import EmptyError


def viewing(rule: Callable[..., Any], is_view: Callable[..., bool]) -> Callable[..., Any]:
    """`rule`, whose results in NumPy share the memory of its first argument if `is_view`."""

    @wraps(rule)
    def linked(x: Any, *args: Any, **options: Any) -> Any:
        result = rule(x, *args, **options)
        if isinstance(x, Array) and is_view(*args):
            family = vars(x).setdefault("views", [weakref.ref(x)])
            for view in result if isinstance(result, list | tuple) else [result]:
                if isinstance(view, Array) and view.ndim:
                    vars(view)["views"] = family
                    family.append(weakref.ref(view))
        return result

    return linked


def assign(function: str, x: Any, index: Any, value: Any) -> None:
    if not isinstance(x, Array):
        raise Error("a NumPy array cannot take traced values; start from np.zeros(..., like=x)")
    if x.builder is not active():
        raise Error("a branch or a loop cannot change an array from outside; .copy() it first")
    try:
        x.value = _assigned(function, x, index, value).value
    except EmptyError:
        if np.broadcast_to(0, x.shape)[indexing.with_zeros(index)].size:
            raise
    for reference in vars(x).pop("views", ()):
        if (view := reference()) is not None and view is not x:
            vars(view).pop("value", None)


def _assigned(function: str, x: Array, index: Any, value: Any) -> Array:
    if isinstance(index, Array) and index.dtype == np.bool_:
        rest = x.shape[index.ndim :]
        if index.shape != x.shape[: index.ndim] or np.ndim(value) > len(rest):
            raise Error(
                f"x[mask] = value needs a mask with the leading sizes of {x.type}, and one value "
                "for every place that it picks; otherwise use np.where"
            )
        mask = reshape(index, index.shape + (1,) * len(rest))
        return as_array(np.where(mask, _combined(function, x, value), x))
    slices, picks = indexing.separated(x.shape, index)
    part = shaping.getitem(x, slices)
    if picks.indices:
        return _put_back(x, slices, _scattered(function, part, picks, value))
    return _put_back(x, slices, _combined(function, part, value))


def _fitted(value: Any, like: Array, shape: tuple[int, ...]) -> Array:
    while np.ndim(value) > len(shape) and np.shape(value)[0] == 1:
        value = value[0]
    return Array(as_value(value, like.type.format, shape))


def _combined(function: str, old: Array, value: Any) -> Array:
    new = _fitted(value, old, old.shape)
    return (
        new if function == "copy" else as_array(getattr(np, function)(old, new)).astype(old.dtype)
    )


def _scattered(function: str, x: Array, picks: Picks, value: Any) -> Array:
    others = [axis for axis in range(x.ndim) if axis not in picks.indices]
    rest = tuple(x.shape[axis] for axis in others)
    if not picks.shape:
        starts, sizes = picks.box(x.shape)
        old = hlo.dynamic_slice(x, starts, sizes)
        new = reshape(_combined(function, reshape(old, rest), value), sizes)
        traced = [(at, n) for at, n in zip(starts, x.shape, strict=True) if isinstance(at, Array)]
        if traced:
            inside = reduce(np.logical_and, [(at >= 0) & (at < size) for at, size in traced])
            new = as_array(np.where(inside, new, old))
        return hlo.dynamic_update_slice(x, new, starts)
    updates = _fitted(value, x, (*rest[: picks.place], *picks.shape, *rest[picks.place :]))
    updates = transpose(updates, np.argsort(picks.order(updates.ndim)))
    order = [*picks.indices, *others]
    written = hlo.scatter(transpose(x, order), [*picks.indices.values()], updates, function)
    return transpose(written, np.argsort(order))


def _put_back(x: Array, slices: tuple[Any, ...], part: Array) -> Array:
    kept = [item for item in slices if item is not None]
    ranges = [range(size)[item] for item, size in zip(kept, x.shape, strict=True)]
    part = reshape(part, [*map(len, ranges)])
    part = shaping.flip(part, [axis for axis, r in enumerate(ranges) if r.step < 0])
    ranges = [r if r.step > 0 else r[::-1] for r in ranges]
    if part.shape == x.shape:
        return part
    if all(r.step == 1 or len(r) == 1 for r in ranges):
        return hlo.dynamic_update_slice(x, part, [r[0] for r in ranges])
    widths = [(r[0], size - 1 - r[-1], r.step - 1) for r, size in zip(ranges, x.shape, strict=True)]
    written = reduce(
        np.logical_and,
        [
            _among(hlo.iota(x.shape, axis), r)
            for axis, r in enumerate(ranges)
            if len(r) < x.shape[axis]
        ],
    )
    return as_array(np.where(written, hlo.pad(part, 0, widths), x))


def _among(index: Array, picked: range) -> Any:
    return (
        (index >= picked[0])
        & (index <= picked[-1])
        & (index % picked.step == picked[0] % picked.step)
    )


def put_along_axis(x: Any, indices: Any, values: Any, axis: int) -> None:
    assign("copy", x, tuple(indexing.along_axis(x, indices, axis)), values)


GRAPH_RULES.update(
    {f"{function}.at": partial(assign, function) for function in FOLDS},
    **{"subtract.at": lambda x, index, value: assign("add", x, index, np.negative(value))},
    setitem=partial(assign, "copy"),
    fill=lambda x, value: assign("copy", x, ..., value),
    put_along_axis=put_along_axis,
)
