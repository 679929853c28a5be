"""How each op can be sharded: a label for each of its dimensions, as in an einsum.

Dimensions with the same label are cut alike, and those labelled `None` stay whole. Cutting a label
that the result lacks leaves each chip with a partial result, to be combined by the op's `fold`.
An op with no rule runs whole on every chip.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from tpusim.ir import ops
from tpusim.ir.graph import Op
from tpusim.ir.traits import Trait
from tpusim.pod.spmd.partition_specs import Axes, Mesh, Spec

Labels = tuple[Hashable, ...]
Cuts = dict[Hashable, Axes]  # the mesh axes that cut each label


class Rule(NamedTuple):
    operands: Sequence[Labels]
    result: Labels
    fold: str = "add"
    fixed: Labels = ()  # these keep their cuts if they can: a table is too large to move


def _alike(op: Op, keeps: Callable[[int], bool] = lambda dim: True) -> Rule:
    """Each dimension passes through, if the op `keeps` it."""
    ndim = max(value.type.ndim for value in (*op.operands, *op.results))
    labels = tuple(dim if keeps(dim) else None for dim in range(ndim))
    return Rule([labels if value.type.ndim else () for value in op.operands], labels)


def _unchanged(op: Op) -> Rule:
    """The dimensions that are as long in every operand as in the result."""
    shapes = [value.type.shape for value in (*op.operands, op.result) if value.type.ndim]
    return _alike(op, lambda dim: len({shape[dim] for shape in shapes}) == 1)


def _slice(op: ops.Slice) -> Rule:
    kept, steps = _unchanged(op).result, op.steps
    return _alike(op, lambda dim: kept[dim] is not None and steps[dim] == 1)


def _broadcast(op: Op) -> Rule:
    return _unchanged(op)._replace(result=_alike(op).result)


def _reshape(op: Op) -> Rule:
    """Two dimensions start at the same place if as many elements lie outside each."""
    before, after = (
        tuple(at if n > 1 else None for n, at in zip(s, accumulate((1, *s), mul), strict=False))
        for s in (op.operands[0].type.shape, op.result.type.shape)
    )
    before, after = (
        tuple(at if at in other else None for at in own)
        for own, other in ((before, after), (after, before))
    )
    return Rule([before], after)


def _reduce(op: ops.Reduce) -> Rule:
    kept = _alike(op, lambda dim: dim != op.axis).result
    return Rule(_alike(op).operands, kept, op.function.name)


def _reduce_window(op: ops.ReduceWindow) -> Rule:
    slides = list(zip(op.window, op.strides, op.padding, strict=True))
    return _alike(op, lambda dim: slides[dim] == (1, 1, (0, 0)))


def _dot(op: ops.DotGeneral) -> Rule:
    sides = []
    for side, value in enumerate(op.operands):
        labels: list[Hashable] = [(side, dim) for dim in range(value.type.ndim)]
        for role, axes in (("batch", op.batch), ("contracting", op.contracting)):
            for number, dim in enumerate(axes[side]):
                labels[dim] = (role, number)
        sides.append(tuple(labels))
    batch = [sides[0][dim] for dim in op.batch[0]]
    return Rule(sides, (*batch, *((side, dim) for side in (0, 1) for dim in op.free_axes(side))))


def _convolution(op: ops.Convolution) -> Rule:
    space = (None,) * (op.result.type.ndim - 2)
    inner, outer = ("in", "out") if op.groups == 1 else (None, None)
    return Rule([("batch", *space, inner), (*space, inner, outer)], ("batch", *space, outer))


def _gather(op: Op) -> Rule:
    table, count = tuple(range(op.operands[0].type.ndim)), len(op.operands) - 1
    fold = "add" if op.result.type.format.name != "bool" else "maximum"
    return Rule([table, *[("ids",)] * count], ("ids", *(table[count:] or (None,))), fold, table)


def _lookup(op: ops.Lookup) -> Rule:
    """Every chip sees every bag. Only a plain sum can be put together from sums over some rows."""
    table = ("rows" if op.combiner == "sum" else None, "width")
    return Rule([table, *[(None,)] * (len(op.operands) - 1)], (None, "width"), fixed=table)


def _scatter(op: Op) -> Rule:
    table, count = tuple(range(op.operands[0].type.ndim)), len(op.operands) - 2
    updates = (None, *(table[count:] or (None,)))
    return Rule([table, updates, *[(None,)] * count], table, fixed=table)


SHARDING_RULES: dict[type[Op], Callable[[Any], Rule]] = {
    **dict.fromkeys((*ops.having(Trait.ELEMENTWISE), ops.Iota), _alike),
    **dict.fromkeys(
        (ops.Concatenate, ops.Pad, ops.DynamicSlice, ops.DynamicUpdateSlice), _unchanged
    ),
    ops.Slice: _slice,
    ops.Broadcast: _broadcast,
    ops.Reshape: _reshape,
    ops.Transpose: lambda op: _alike(op)._replace(result=tuple(op.axes)),
    ops.Reduce: _reduce,
    ops.ReduceWindow: _reduce_window,
    ops.DotGeneral: _dot,
    ops.Convolution: _convolution,
    ops.Gather: _gather,
    ops.Lookup: _lookup,
    ops.Scatter: _scatter,
}


def spec_of(labels: Labels, cuts: Cuts) -> Spec:
    return tuple(cuts.get(label, ()) for label in labels)


def offers(rule: Rule, specs: Sequence[Spec], sizes: Sequence[int]) -> list[tuple[Hashable, Axes]]:
    """The cuts that the operands have, with those first that are most worth keeping.

    Labels of the result come before those that are folded, so a fully sharded weight is gathered.
    Then come those that more operands share, and then those of the larger operand.
    """

    def worth(offer: tuple[Hashable, Axes, int]) -> tuple[int, ...]:
        label, _, size = offer
        sharers = sum(label in labels for labels in rule.operands)
        return label in rule.fixed, label in rule.result, sharers, size

    found = [
        (label, axes, size)
        for labels, spec, size in zip(rule.operands, specs, sizes, strict=True)
        for label, axes in zip(labels, spec, strict=True)
        if axes
    ]
    return [(label, axes) for label, axes, _ in sorted(found, key=worth, reverse=True)]


def accept(op: Op, rule: Rule, offered: Iterable[tuple[Hashable, Axes]], mesh: Mesh) -> Cuts:
    """Take each offer in turn, as far as its axes are free and cut its label evenly."""
    lengths: dict[Hashable, int] = {}
    for value, labels in zip((*op.operands, op.result), (*rule.operands, rule.result), strict=True):
        for label, length in zip(labels, value.type.shape, strict=True):
            lengths[label] = math.gcd(lengths.get(label, 0), length)
    lengths[None] = 1
    cuts: Cuts = {}
    for label, axes in offered:
        have = cuts.get(label, ())
        for axis in axes[len(have) :] if axes[: len(have)] == have else ():
            taken = any(axis in others for others in cuts.values())
            if taken or lengths[label] % mesh.size((*have, axis)):
                break
            have = cuts[label] = (*have, axis)
    return cuts
