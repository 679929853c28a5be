"""Spreads one array's layout to the ops around it, as far as they can follow and gain by it."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from tpusim.compiler.graph.layout.dataflow import Carry, Dataflow, Reductions
from tpusim.compiler.graph.layout.layouts import Layout, long_axes, pads_lanes, reshaped_runs, vregs
from tpusim.compiler.graph.passes.layout_assignment import keeps_bits
from tpusim.ir import Op, Trait, Value, ops
from tpusim.ir.types import Ints
from tpusim.memory.layout import MAX_RANK

_MAX_FOLDED_STEP = 8  # of a slice, each of whose rows comes from this many


class Placement(NamedTuple):
    """How an op runs. Its arrays have 1 along the dimensions of its `frame` that they lack."""

    frame: Layout
    layouts: dict[Value, Layout]


def propagate(
    flow: Dataflow, seed: Value, layout: Layout, taken: Container[Op]
) -> dict[Op, Placement]:
    """The ops that take the layout of `seed`, apart from those that are `taken` already."""
    placed: dict[Op, Placement] = {}
    seen, waiting = {seed}, deque([(seed, layout)])
    while waiting:
        value, layout = waiting.popleft()
        for op in flow.neighbours(value):
            is_settled = op in placed or op in taken or op in flow.carried_tables
            if is_settled or not (found := _follow(op, value, layout)):
                continue
            if _splits_tiles(op, found.frame) and not flow.feeds_dot(op.operands[0]):
                continue
            pairs = found.layouts.items()
            if sum(vregs(x.type.shape) - vregs(own.stored(x.type.shape)) for x, own in pairs) <= 0:
                continue
            placed[op] = found
            for other, own in pairs:
                has_lanes = is_relabelling(op) or own.dims[-1:] == found.frame.dims[-1:]
                if has_lanes and other not in seen:
                    seen.add(other)
                    waiting.append((other, own))
    return placed


def _splits_tiles(op: Op, frame: Layout) -> bool:
    """Whether it moves whole tiles for a part of each. That pays only if a dot reads the array."""
    minor = {axis for dim in frame.dims[frame.folded - 2 :] for axis in dim}
    return isinstance(op, ops.Indexed) and _is_traced(op, minor.intersection(cut_axes(op) or ()))


def _is_traced(op: ops.Indexed, axes: set[int]) -> bool:
    return any(op.indices[axis].constant is None for axis in axes)


def is_relabelling(op: Op) -> bool:
    """Whether, once it has a layout, it only gives other names to its operand's axes."""
    return isinstance(op, ops.Reshape | ops.Transpose)


def _follow(op: Op, value: Value, layout: Layout) -> Placement | None:
    """How `op` runs if one of its arrays has this layout; None if it cannot."""
    if is_relabelling(op):
        return _relabelled(op, value, layout)
    if isinstance(op, ops.DotGeneral):
        return _transposed_dot(op, value, layout)
    if (cut := cut_axes(op)) is None:
        return None
    arrays = [x for x in (*op.operands, *op.results) if not x.is_scalar]
    shapes = {x.type.shape for x in arrays}
    others = sorted({axis for shape in shapes for axis in long_axes(shape)} - set(layout.axes))
    frame = Layout((*((axis,) for axis in others), *layout.dims), layout.folded)
    for dim in (dim for dim in frame.dims if len(dim) > 1):
        if cut & set(dim) or any(len({shape[axis] > 1 for axis in dim}) > 1 for shape in shapes):
            return None
    if len(frame.dims) + 2 * frame.folded >= MAX_RANK or not _suits(op, frame, cut):
        return None
    return Placement(frame, {x: frame.within(x.type.shape) for x in arrays})


def _relabelled(op: Op, value: Value, layout: Layout) -> Placement | None:
    (x,), y = op.operands, op.result
    runs: dict[Ints, Ints]
    if isinstance(op, ops.Transpose):
        runs = {(op.axes[axis],): (axis,) for axis in long_axes(y.type.shape)}
    else:
        runs = reshaped_runs(x.type.shape, y.type.shape)
    other = layout.renamed(runs if value is x else {new: old for old, new in runs.items()})
    return other and Placement(layout, {value: layout, y if value is x else x: other})


def _transposed_dot(op: Op, value: Value, layout: Layout) -> Placement | None:
    """With its rows in the lanes, `x @ w` is `w.T @ x.T`, which suits a `w` that is narrow."""
    x, w = op.operands
    is_narrow = w.type.ndim == 2 and all(n > 1 and pads_lanes(n) for n in w.type.shape)
    # Some MXUs take integers on one side only.
    if not is_narrow or w in (value, x) or not x.type.format.is_float or not w.type.format.is_float:
        return None
    if layout.folded or layout.dims[:-1] != ((x.type.ndim - 1,),):
        return None
    return Placement(layout, {x: layout, op.result: layout})


def cut_axes(op: Op) -> set[int] | None:
    """The axes along which an element's place matters to an op; None if it has only one layout."""
    if isinstance(op, Reductions):  # one along an axis of size 1 still flushes its term
        return {x.axis for x in op.steps if x.operands[0].type == x.result.type}
    if op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Broadcast | ops.Empty | Carry):
        return set()
    if isinstance(op, ops.Iota | ops.Concatenate):
        return {op.axis}
    if isinstance(op, ops.Slice | ops.Pad | ops.Indexed) and not op.has(Trait.INDIRECT):
        arrays = [x.type.shape for x in (*op.operands, op.result) if not x.is_scalar]
        cut = {axis for axis, sizes in enumerate(zip(*arrays, strict=True)) if len(set(sizes)) > 1}
        steps = op.steps if isinstance(op, ops.Slice) else ()
        return cut | {axis for axis, step in enumerate(steps) if step < 0}
    return set(range(op.result.type.ndim)) if op.has(Trait.ANY_LAYOUT) else None


def _suits(op: Op, frame: Layout, cut: set[int]) -> bool:
    if not cut <= set(frame.axes) or not keeps_bits(op, frame.axes):
        return False
    if not frame.folded or (lanes := frame.axes[-1]) not in cut:
        return True
    if isinstance(op, ops.DynamicUpdateSlice):
        return not _is_traced(op, cut)
    if isinstance(op, ops.Slice):
        return abs(op.steps[lanes]) <= _MAX_FOLDED_STEP
    return isinstance(op, ops.Iota | ops.Concatenate | ops.Pad)
