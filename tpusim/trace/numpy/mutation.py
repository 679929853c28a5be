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
from tpusim.trace.data_movement import fit_to, getitem, reshape, transpose
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy import indexing
from tpusim.trace.numpy.indexing import AdvancedIndex
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray, Index


def assign(function: str, x: DuckArray, index: Index, value: ArrayLike) -> None:
    x = _target(x)
    if function != "copy" and not x.type.format.is_float and _may_have_fractions(value):
        warn(f"this casts the values to {x.dtype} first, where NumPy casts each result; cast them")
    try:
        views.write(x, _assigned(function, x, index, value))
    except EmptyError:
        if np.broadcast_to(0, x.shape)[indexing.with_zeros(index)].size:
            raise


def _may_have_fractions(value: ArrayLike) -> bool:
    if isinstance(value, Array):
        return value.type.format.is_float
    return bool(np.any(np.mod(value, 1)))


def store(
    out: object, result: DuckArray, *, casting: str = "same_kind", is_update: bool = False
) -> DuckArray:
    """What a function with `out=` does with its result. An update is an operator, such as `+=`."""
    if not isinstance(out, Array | np.ndarray):
        raise Error(f"out= takes an array, not {type(out).__name__}; store to a ref with ref[...]")
    if problem := _why_not_storable(out, result, casting):
        if not is_update:
            raise Error(f"{problem}; leave out= out, or cast with .astype")
        warn(f"{problem}, so this makes a new array, where NumPy would fail; write x = x + y")
        return result
    if not out.size:
        return out
    target = _target(out, is_read=False)
    views.write(target, fit_to(result, target.type.format, out.shape))
    return target


def _why_not_storable(out: DuckArray, result: DuckArray, casting: str) -> str:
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


def _target(x: DuckArray, *, is_read: bool = True) -> Array:
    """A traced array replaces a NumPy array that is to hold traced values."""
    if isinstance(x, Array):
        return x
    if not isinstance(x, np.ndarray) or not x.flags.writeable:
        raise Error("only a writable array can be changed in place; change a .copy() of it")
    contents = x if is_read else np.zeros_like(captures.checked_array(x, is_read=False))
    storage = as_array(contents).storage
    captures.replace(x, storage)
    return Array(storage.read(), storage, strides.layout_like(x))


def with_replacements(thing: Any) -> Any:
    """With each NumPy array that was given traced values replaced by the array that has them."""
    if type(thing) in (list, tuple):
        return type(thing)(map(with_replacements, thing))
    storage = captures.replacement(thing)
    return Array(storage.read(), storage, strides.layout_like(thing)) if storage else thing


def _assigned(function: str, x: Array, index: Index, value: ArrayLike) -> Array:
    if (selection := boolean_masks.select(x, index)) is not None:
        new = _combined(function, x, selection.unmasked(value))
        return as_array(np.where(selection.picked, new, x))
    if function == "copy" and _is_already_there(x, index, value):
        return x
    if indexing.is_basic(index) or active().in_kernel:
        ranges, shape = data_movement.sliced(x.shape, index)
        if function == "copy":
            return views.with_slice(x, ranges, fit_to(value, x.type.format, shape))
        return views.with_slice(x, ranges, _combined(function, getitem(x, index), value))
    slices, advanced = indexing.split_index(x.shape, index)
    with indexing.checked():
        part = _scattered(function, getitem(x, slices), advanced, value)
    return views.with_slice(x, data_movement.sliced(x.shape, slices)[0], part)


def _is_already_there(x: Array, index: Index, value: ArrayLike) -> bool:
    """`x[index] += y` changes a view, and then assigns the view to itself."""
    if not isinstance(value, Array) or value.storage is not x.storage:
        return False
    return x[index].value is x.storage.read(value.layout.view_ops)


def _combined(function: str, old: Array, value: ArrayLike) -> Array:
    new = fit_to(value, old.type.format, old.shape)
    return new if function == "copy" else as_array(getattr(np, function)(old, new), old.dtype)


def _scattered(function: str, x: Array, advanced: AdvancedIndex, value: ArrayLike) -> Array:
    others = [axis for axis in range(x.ndim) if axis not in advanced.indices]
    rest = tuple(x.shape[axis] for axis in others)
    if not advanced.shape:
        starts, sizes = advanced.as_slice(x.shape)
        old = reshape(hlo.dynamic_slice(x, starts, sizes), rest)
        return views.with_dynamic_slice(x, starts, reshape(_combined(function, old, value), sizes))
    at = advanced.position
    updates = fit_to(value, x.type.format, (*rest[:at], *advanced.shape, *rest[at:]))
    updates = transpose(updates, np.argsort(advanced.order(updates.ndim)))
    order = [*advanced.indices, *others]
    written = hlo.scatter(transpose(x, order), [*advanced.indices.values()], updates, function)
    return transpose(written, np.argsort(order))


def put_along_axis(x: DuckArray, indices: ArrayLike, values: ArrayLike, axis: int) -> None:
    assign("copy", x, tuple(indexing.along_axis(x, indices, axis)), values)


def copyto(
    dst: DuckArray, src: DuckArray, casting: str = "same_kind", where: ArrayLike = True
) -> None:
    if not isinstance(dst, Array) and casting == "unsafe":  # how np.full fills its array
        src.__array__()
    store(dst, as_array(src if where is True else np.where(where, src, dst)), casting=casting)


def fill_diagonal(a: Array, val: ArrayLike) -> None:
    if a.ndim != 2:
        raise Error(f"np.fill_diagonal takes a matrix here, not {a.type}")
    count, on = min(a.shape), hlo.iota(a.shape, 0) == hlo.iota(a.shape, 1)
    row = hlo.pad(fit_to(val, a.type.format, (count,)), 0, [(0, a.shape[1] - count)])
    assign("copy", a, ..., np.where(on, row, a))


def _in_place(function: Callable[..., Any], x: Array, *args: object, **options: object) -> None:
    views.write(x, function(x, *args, **options))


RULES: dict[str, Rule] = {
    "ndarray.fill": lambda x, value: assign("copy", x, ..., value),
    "setitem": partial(assign, "copy"),
    "copyto": copyto,
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    **{f"{function}.at": partial(assign, function) for function in ops.REDUCERS},
    "subtract.at": lambda x, index, value: assign("add", x, index, np.negative(value)),
    **{f"ndarray.{f.__name__}": partial(_in_place, f) for f in (np.sort, np.partition)},
    "put_along_axis": put_along_axis,
    "fill_diagonal": fill_diagonal,
}
