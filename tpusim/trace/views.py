"""NumPy's views: arrays that share storage, so that a write to one shows in the others."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Op, Value, ops
from tpusim.ir.builder import active
from tpusim.trace import data_movement, hlo, strides
from tpusim.trace.data_movement import along
from tpusim.trace.numpy import manipulation
from tpusim.trace.promotion import as_array
from tpusim.trace.storage import Layout, Storage, reapply
from tpusim.trace.tracer import Array, ArrayLike


def view_of(x: Array, result: Array, *, is_diagonal: bool = False) -> Array:
    """`result`, which view ops made from `x`, sharing its storage wherever NumPy's would.

    A diagonal is a view even where the reshape that it is traced with would have to copy.
    """
    view_ops = _view_ops_between(x.value, result.value)
    if view_ops is None or x.is_scalar:
        return Array(result.value)
    storage, (kept, _, writable), steps = x.storage, x.layout, strides.of(x)
    if is_diagonal:
        return Array(result.value, storage, Layout((*kept, *view_ops), None, writable))
    for op in view_ops:
        # Where the order is unknown, no two axes are taken to lie one after the other.
        apart = strides.in_c_order([2 * size for size in op.operands[0].type.shape])
        found = strides.after(op, apart if steps is None else steps)
        if found is not None:
            kept, steps = (*kept, op), None if steps is None else found
            continue
        copy = Storage(op.result)
        if steps is None:
            storage.add_alias(copy)
        else:
            steps, writable = strides.in_c_order(op.result.type.shape), True
        storage, kept = copy, ()
    return Array(result.value, storage, Layout(kept, steps, writable))


def ravel_of(x: Array, result: Array) -> Array:
    """Unlike a reshape, it copies an array that has gaps."""
    steps, copy = strides.of(x), Array(result.value)
    if steps is None:
        x.storage.add_alias(copy.storage)
    return view_of(x, result) if steps and strides.is_contiguous(x.shape, steps) else copy


def _view_ops_between(source: Value, result: Value) -> list[Op] | None:
    view_ops: list[Op] = []
    while result is not source:
        if (op := active().views.get(result)) is None:
            return None
        view_ops.insert(0, op)
        result = op.operands[0]
    return view_ops


def write(x: Array, new: Array) -> None:
    """`x[...] = new`, of the same type."""
    if not x.layout.writable:
        raise Error("this array is a read-only view, as it is in NumPy; change a .copy() of it")
    if new.value is not x.value:
        x.storage.write(_written(x.storage.read(), x.layout.view_ops, new).value)
        x.value = new.value


def _written(old: Value, view_ops: Sequence[Op], new: Array) -> Array:
    """`old`, with `new` written to the view of it that `view_ops` make."""
    if not view_ops:
        return new
    op, whole = view_ops[0], Array(old)
    part = _written(reapply(old, op), view_ops[1:], new)
    match op:
        case ops.Reshape() | ops.Broadcast():  # a broadcast that adds elements is read-only
            return data_movement.reshape(part, whole.shape)
        case ops.Transpose():
            return data_movement.transpose(part, np.argsort(op.axes))
        case ops.Bitcast():
            return data_movement.bitcast(part, whole.dtype)
        case ops.DynamicSlice():
            return with_dynamic_slice(whole, [*map(Array, op.operands[1:])], part)
    assert isinstance(op, ops.Slice)
    cuts = zip(op.starts, op.steps, op.shape, strict=True)
    return with_slice(whole, [range(at, at + step * size, step) for at, step, size in cuts], part)


def with_dynamic_slice(x: Array, starts: Sequence[ArrayLike], part: Array) -> Array:
    """`x` with `part` from `starts`, or as it is if a traced one is out of bounds."""
    inside = [
        (at >= 0) & (at < size)
        for at, size in zip(starts, x.shape, strict=True)
        if isinstance(at, Array) and at.value.constant not in range(size)
    ]
    if inside:
        old = hlo.dynamic_slice(x, starts, part.shape)
        part = as_array(np.where(reduce(operator.and_, inside), part, old))
    return hlo.dynamic_update_slice(x, part, starts)


def with_slice(x: Array, ranges: Sequence[range], part: Array) -> Array:
    """`x` with `part` at these indices along each axis."""
    part = data_movement.reshape(part, [*map(len, ranges)])
    part = data_movement.flip(part, [axis for axis, r in enumerate(ranges) if r.step < 0])
    ranges = [range(r[0], r[0] + 1) if len(r) == 1 else r[:: np.sign(r.step)] for r in ranges]
    if active().in_kernel or part.shape == x.shape:
        return _spliced(x, ranges, part, 0)
    if all(r.step == 1 for r in ranges):
        return hlo.dynamic_update_slice(x, part, [r[0] for r in ranges])
    widths = [(r[0], size - 1 - r[-1], r.step - 1) for r, size in zip(ranges, x.shape, strict=True)]
    written = [
        _is_in_range(hlo.iota(x.shape, axis), r)
        for axis, r in enumerate(ranges)
        if len(r) < x.shape[axis]
    ]
    return as_array(np.where(reduce(operator.and_, written), hlo.pad(part, 0, widths), x))


def _spliced(x: Array, ranges: Sequence[range], part: Array, axis: int) -> Array:
    """A kernel has no op that updates a slice, so it concatenates the part and its surroundings."""
    if part.shape == x.shape:
        return part
    first, end, step = ranges[axis][0], ranges[axis][-1] + 1, ranges[axis].step
    middle = _spliced(along(x, axis, slice(first, end, step)), ranges, part, axis + 1)
    if step > 1:
        spread = along(manipulation.repeat(middle, step, axis), axis, slice(end - first))
        is_new = hlo.iota(spread.shape, axis) % step == 0
        middle = as_array(np.where(is_new, spread, along(x, axis, slice(first, end))))
    before = [along(x, axis, slice(first))] if first else []
    after = [along(x, axis, slice(end, None))] if end < x.shape[axis] else []
    return data_movement.concatenate([*before, middle, *after], axis)


def _is_in_range(index: Array, picked: range) -> Array:
    first, last, step = picked[0], picked[-1], picked.step
    return (index >= first) & (index <= last) & (index % step == first % step)
