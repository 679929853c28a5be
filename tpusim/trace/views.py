"""NumPy's views: arrays that share storage, so that a write to one shows in the others."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active
from tpusim.ir.graph import Op, Value
from tpusim.trace import data_movement, hlo, strides
from tpusim.trace.data_movement import along
from tpusim.trace.promotion import as_array
from tpusim.trace.storage import Layout, Storage, moved
from tpusim.trace.tracer import Array


def view_of(x: Array, result: Array, *, is_diagonal: bool = False) -> Array:
    """`result`, which moves alone made from `x`, sharing its storage wherever NumPy's would.

    A diagonal is a view even where the reshape that it is traced with would have to copy.
    """
    moves = _moves_between(x.value, result.value)
    if moves is None or x.is_scalar:
        return Array(result.value)
    storage, (kept, _, writable), steps = x.storage, x.layout, strides.of(x)
    if is_diagonal:
        return Array(result.value, storage, Layout((*kept, *moves), None, writable))
    for move in moves:
        # Where the order is unknown, no two axes are taken to lie one after the other.
        apart = strides.in_c_order([2 * size for size in move.operands[0].type.shape])
        found = strides.after(move, apart if steps is None else steps)
        if found is not None:
            kept, steps = (*kept, move), None if steps is None else found
            continue
        copy = Storage(move.result)
        if steps is None:
            storage.add_twin(copy)
        else:
            steps, writable = strides.in_c_order(move.result.type.shape), True
        storage, kept = copy, ()
    return Array(result.value, storage, Layout(kept, steps, writable))


def ravelled(x: Array, result: Array) -> Array:
    """Unlike a reshape, it copies an array that has gaps."""
    steps, copy = strides.of(x), Array(result.value)
    if steps is None:
        x.storage.add_twin(copy.storage)
    return view_of(x, result) if steps and strides.is_contiguous(x.shape, steps) else copy


def read_only(x: Array) -> Array:
    x.layout = x.layout._replace(writable=False)
    return x


def _moves_between(source: Value, result: Value) -> list[Op] | None:
    moves: list[Op] = []
    while result is not source:
        if (move := active().views.get(result)) is None:
            return None
        moves.insert(0, move)
        result = move.operands[0]
    return moves


def write(x: Array, new: Array) -> None:
    """`x[...] = new`, of the same type."""
    if not x.layout.writable:
        raise Error("this array is a read-only view, as it is in NumPy; change a .copy() of it")
    if new.value is not x.value:
        x.storage.write(_written(x.storage.read(), x.layout.moves, new).value)
        x.value = new.value


def _written(old: Value, moves: Sequence[Op], new: Array) -> Array:
    """`old`, with `new` in the place of what `moves` make of it."""
    if not moves:
        return new
    move, whole = moves[0], Array(old)
    part = _written(moved(old, move), moves[1:], new)
    match move:
        case ops.Reshape() | ops.Broadcast():  # one that adds no element, or it would be read-only
            return data_movement.reshape(part, whole.shape)
        case ops.Transpose():
            return data_movement.transpose(part, np.argsort(move.axes))
        case ops.Bitcast():
            return data_movement.bitcast(part, whole.dtype)
        case ops.DynamicSlice():
            return with_box(whole, [*map(Array, move.operands[1:])], part)
    assert isinstance(move, ops.Slice)
    cuts = zip(move.starts, move.steps, move.shape, strict=True)
    return with_slice(whole, [range(at, at + step * size, step) for at, step, size in cuts], part)


def with_box(x: Array, starts: Sequence[Any], part: Array) -> Array:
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
    """`x` with `part` at these places along each axis."""
    part = data_movement.reshape(part, [*map(len, ranges)])
    part = data_movement.flip(part, [axis for axis, r in enumerate(ranges) if r.step < 0])
    ranges = [range(r[0], r[0] + 1) if len(r) == 1 else r[:: np.sign(r.step)] for r in ranges]
    if active().in_kernel or part.shape == x.shape:
        return _spliced(x, ranges, part, 0)
    if all(r.step == 1 for r in ranges):
        return hlo.dynamic_update_slice(x, part, [r[0] for r in ranges])
    widths = [(r[0], size - 1 - r[-1], r.step - 1) for r, size in zip(ranges, x.shape, strict=True)]
    written = [
        _among(hlo.iota(x.shape, axis), r)
        for axis, r in enumerate(ranges)
        if len(r) < x.shape[axis]
    ]
    return as_array(np.where(reduce(np.logical_and, written), hlo.pad(part, 0, widths), x))


def _spliced(x: Array, ranges: Sequence[range], part: Array, axis: int) -> Array:
    """A kernel has no op that updates a slice, so it joins the part to what lies around it."""
    if part.shape == x.shape:
        return part
    first, end, step = ranges[axis][0], ranges[axis][-1] + 1, ranges[axis].step
    middle = _spliced(along(x, axis, slice(first, end, step)), ranges, part, axis + 1)
    if step > 1:
        spread = along(data_movement.repeat(middle, step, axis), axis, slice(end - first))
        is_new = hlo.iota(spread.shape, axis) % step == 0
        middle = as_array(np.where(is_new, spread, along(x, axis, slice(first, end))))
    before = [along(x, axis, slice(first))] if first else []
    after = [along(x, axis, slice(end, None))] if end < x.shape[axis] else []
    return data_movement.concatenate([*before, middle, *after], axis)


def _among(index: Array, picked: range) -> Any:
    return (
        (index >= picked[0])
        & (index <= picked[-1])
        & (index % picked.step == picked[0] % picked.step)
    )
