"""What changes an array in place: `x[index] = value`, `x += y`, `out=`, `np.add.at` and the like.

A traced index that is out of bounds writes nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active
from tpusim.ir.source_locations import warn
from tpusim.ir.types import EmptyError
from tpusim.numerics.formats import BOOL, Format, format_of
from tpusim.trace import boolean_masks, captures, data_movement, hlo, strides, views
from tpusim.trace.data_movement import reshape, transpose
from tpusim.trace.dispatch import GRAPH_RULES, NUMPY_RULES
from tpusim.trace.numpy import indexing
from tpusim.trace.numpy.indexing import Picks
from tpusim.trace.promotion import as_array, as_value
from tpusim.trace.tracer import Array


def assign(function: str, x: Any, index: Any, value: Any) -> None:
    x = _target(x)
    if function != "copy" and not x.type.format.is_float and _may_have_fractions(value):
        warn(f"this casts the values to {x.dtype} first, where NumPy casts each result; cast them")
    try:
        views.write(x, _assigned(function, x, index, value))
    except EmptyError:
        if np.broadcast_to(0, x.shape)[indexing.with_zeros(index)].size:
            raise


def _may_have_fractions(value: Any) -> bool:
    if isinstance(value, Array):
        return value.type.format.is_float
    return bool(np.any(np.mod(value, 1)))


def store(out: Any, result: Any, *, casting: str = "same_kind", is_update: bool = False) -> Any:
    """What a function with `out=` does with its result. An update is an operator, such as `+=`."""
    if not isinstance(out, Array | np.ndarray):
        raise Error(f"out= takes an array, not {type(out).__name__}; store to a ref with ref[...]")
    if problem := _unsuited(out, result, casting):
        if not is_update:
            raise Error(f"{problem}; leave out= out, or cast with .astype")
        warn(f"{problem}, so this makes a new array, where NumPy would fail; write x = x + y")
        return result
    if not out.size:
        return out
    target = _target(out)
    views.write(target, _fitted(result, target, out.shape))
    return target


def _unsuited(out: Any, result: Any, casting: str) -> str:
    if not (out.layout.writable if isinstance(out, Array) else out.flags.writeable):
        return "the array is read-only"
    shape, made, wanted = np.shape(result), format_of(result.dtype), format_of(out.dtype)
    pairs = zip(shape[::-1], out.shape[::-1], strict=False)
    if len(shape) > out.ndim or any(size not in (1, room) for size, room in pairs):
        return f"a result of shape {shape} does not fit in an array of shape {out.shape}"
    if casting != "unsafe" and _kind(made) > _kind(wanted):
        return f"a result of {made} cannot be stored in an array of {wanted}"
    return ""


def _kind(fmt: Format) -> int:
    return (fmt is not BOOL) + fmt.is_float


def _target(x: Any) -> Array:
    """A traced array takes over from a NumPy array that is to hold traced values."""
    if isinstance(x, Array):
        return x
    if not isinstance(x, np.ndarray) or not x.flags.writeable:
        raise Error("only a writable array can be changed in place; change a .copy() of it")
    storage = as_array(x).storage
    captures.hand_over(x, storage)
    return Array(storage.read(), storage, strides.layout_like(x))


def taken_over(thing: Any) -> Any:
    """With each NumPy array that was given traced values replaced by the array that has them."""
    if type(thing) in (list, tuple):
        return type(thing)(map(taken_over, thing))
    storage = captures.successor(thing)
    return Array(storage.read(), storage, strides.layout_like(thing)) if storage else thing


def _assigned(function: str, x: Array, index: Any, value: Any) -> Array:
    if (selection := boolean_masks.select(x, index)) is not None:
        new = _combined(function, x, selection.spread(value))
        return as_array(np.where(selection.picked, new, x))
    if function == "copy" and _is_already_there(x, index, value):
        return x
    if indexing.is_basic(index) or active().in_kernel:
        ranges, shape = data_movement.sliced(x.shape, index)
        if function == "copy":
            return views.with_slice(x, ranges, _fitted(value, x, shape))
        return views.with_slice(
            x, ranges, _combined(function, data_movement.getitem(x, index), value)
        )
    slices, picks = indexing.separated(x.shape, index)
    with indexing.checked():
        part = _scattered(function, data_movement.getitem(x, slices), picks, value)
    return views.with_slice(x, data_movement.sliced(x.shape, slices)[0], part)


def _is_already_there(x: Array, index: Any, value: Any) -> bool:
    """`x[index] += y` changes a view, and then assigns the view to itself."""
    is_view = isinstance(value, Array) and value.storage is x.storage
    return is_view and x[index].value is x.storage.read(value.layout.moves)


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
        old = reshape(hlo.dynamic_slice(x, starts, sizes), rest)
        return views.with_box(x, starts, reshape(_combined(function, old, value), sizes))
    updates = _fitted(value, x, (*rest[: picks.place], *picks.shape, *rest[picks.place :]))
    updates = transpose(updates, np.argsort(picks.order(updates.ndim)))
    order = [*picks.indices, *others]
    written = hlo.scatter(transpose(x, order), [*picks.indices.values()], updates, function)
    return transpose(written, np.argsort(order))


def put_along_axis(x: Any, indices: Any, values: Any, axis: int) -> None:
    assign("copy", x, tuple(indexing.along_axis(x, indices, axis)), values)


def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, Array) and casting == "unsafe":  # how np.full fills its array
        src.__array__()
    store(dst, as_array(src if where is True else np.where(where, src, dst)), casting=casting)


def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise Error(f"np.fill_diagonal takes a matrix here, not {a.type}")
    count, on = min(a.shape), hlo.iota(a.shape, 0) == hlo.iota(a.shape, 1)
    row = hlo.pad(_fitted(val, a, (count,)), 0, [(0, a.shape[1] - count)])
    assign("copy", a, ..., np.where(on, row, a))


def _in_place(function: Callable[..., Any], x: Array, *args: Any, **options: Any) -> None:
    views.write(x, function(x, *args, **options))


NUMPY_RULES.update(
    {"ndarray.fill": lambda x, value: assign("copy", x, ..., value)},
    setitem=partial(assign, "copy"),
    copyto=copyto,
)
GRAPH_RULES.update(
    {f"{function}.at": partial(assign, function) for function in ops.REDUCERS},
    **{"subtract.at": lambda x, index, value: assign("add", x, index, np.negative(value))},
    **{f"ndarray.{f.__name__}": partial(_in_place, f) for f in (np.sort, np.partition)},
    put_along_axis=put_along_axis,
    fill_diagonal=fill_diagonal,
)
