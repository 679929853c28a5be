"""How each op can be sharded: a factor for each of its dimensions, like an einsum's letters.

Dimensions with the same factor are sharded alike, and those with `None` are replicated. Sharding a
factor that the result lacks leaves each chip with a partial result, for the rule's `reducer` to
combine. An op with no rule is replicated.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from tpusim.ir import Op, Trait, Value, ops
from tpusim.numerics.formats import BOOL
from tpusim.spmd.partition_specs import Axes, Mesh, Spec

Factors = tuple[Hashable, ...]
Sharding = dict[Hashable, Axes]  # the mesh axes that shard each factor
Candidate = tuple[Hashable, Axes]  # a factor, and axes that might shard it


class Rule(NamedTuple):
    operands: Sequence[Factors]
    result: Factors
    reducer: str = "add"
    fixed: Factors = ()  # these keep their sharding if they can: a table is too large to move

    def candidates(
        self, specs: Sequence[Spec], sizes: Sequence[int], wanted: Spec | None = None
    ) -> list[Candidate]:
        """The operands' shardings of each factor, with those first that are most worth keeping.

        Factors of the result come before reduced ones, so a fully sharded weight is gathered. Then
        come those that more operands share, and then those of the larger operand.

        If a sharding is `wanted` of the result, it gives way only to those that need no operand to
        move. An operand of size 0 can be made in any sharding.
        """

        def priority(candidate: tuple[Hashable, Axes, int]) -> tuple[int, ...]:
            factor, _, size = candidate
            users = sum(factor in factors for factors in self.operands)
            return factor in self.fixed, factor in self.result, users, size

        found = [
            (factor, axes, size)
            for factors, spec, size in zip(self.operands, specs, sizes, strict=True)
            for factor, axes in zip(factors, spec, strict=True)
            if axes
        ]
        own = [(factor, axes) for factor, axes, _ in sorted(found, key=priority, reverse=True)]
        if wanted is None:
            return own
        advised = [pair for pair in zip(self.result, wanted, strict=True) if pair[1]]
        held = [
            dict(zip(factors, spec, strict=True))
            for factors, spec, size in zip(self.operands, specs, sizes, strict=True)
            if size
        ]
        agreed = [
            (factor, axes)
            for factor, axes in own
            if {x[factor] for x in held if factor in x} == {axes}
        ]
        agreed.sort(key=lambda candidate: candidate not in advised)
        return [*(x for x in own if x[0] in self.fixed), *agreed, *advised, *own]


def passthrough(op: Op, keeps: Callable[[int], bool] = lambda dim: True) -> Rule:
    """Each dimension passes through, if the op `keeps` it."""
    ndim = max(value.type.ndim for value in (*op.operands, *op.results))
    factors = tuple(dim if keeps(dim) else None for dim in range(ndim))
    return Rule([factors if value.type.ndim else () for value in op.operands], factors)


def _same_size(op: Op) -> Rule:
    """The dimensions that are as long in every operand as in the result."""
    shapes = [value.type.shape for value in (*op.operands, op.result) if value.type.ndim]
    return passthrough(op, lambda dim: len({shape[dim] for shape in shapes}) == 1)


def _slice(op: ops.Slice) -> Rule:
    kept, steps = _same_size(op).result, op.steps
    return passthrough(op, lambda dim: kept[dim] is not None and steps[dim] == 1)


def _whole_or_one(op: Op, part: Value) -> tuple[Factors, Factors]:
    """The factors of an array and of a part of it. One element of a dimension is on one chip."""
    sizes = list(enumerate(zip(op.operands[0].type.shape, part.type.shape, strict=True)))
    return (
        tuple(dim if size in (1, length) else None for dim, (length, size) in sizes),
        tuple(dim if size == length else None for dim, (length, size) in sizes),
    )


def _dynamic_slice(op: Op) -> Rule:
    whole, part = _whole_or_one(op, op.result)
    return Rule([whole, *[()] * len(whole)], part, _merging(op))


def _dynamic_update_slice(op: Op) -> Rule:
    whole, part = _whole_or_one(op, op.operands[1])
    return Rule([whole, part, *[()] * len(whole)], whole)


def _merging(op: Op) -> str:
    """The reducer that merges one chip's elements with the others' zeros."""
    return "maximum" if op.result.type.format is BOOL else "add"


def _broadcast(op: Op) -> Rule:
    return _same_size(op)._replace(result=passthrough(op).result)


def _reshape(op: Op) -> Rule:
    """Two dimensions start at the same place if as many elements lie outside each."""
    before, after = (
        tuple(at if n > 1 else None for n, at in zip(s, accumulate((1, *s), mul), strict=False))
        for s in (op.operands[0].type.shape, op.result.type.shape)
    )
    shared = set(before) & set(after)
    before, after = (tuple(at if at in shared else None for at in x) for x in (before, after))
    return Rule([before], after)


def _reduce(op: ops.Reduce) -> Rule:
    kept = passthrough(op, lambda dim: dim != op.axis).result
    return Rule(passthrough(op).operands, kept, op.function.name)


def _window(op: ops.ReduceWindow | ops.SelectAndScatter) -> Rule:
    slides = list(zip(op.window, op.strides, op.padding, strict=True))
    return passthrough(op, lambda dim: slides[dim] == (1, 1, (0, 0)))


def _dot(op: ops.DotGeneral) -> Rule:
    sides = []
    for side, value in enumerate(op.operands):
        factors: list[Hashable] = [(side, dim) for dim in range(value.type.ndim)]
        for role, axes in (("batch", op.batch), ("contracting", op.contracting)):
            for number, dim in enumerate(axes[side]):
                factors[dim] = (role, number)
        sides.append(tuple(factors))
    batch = [sides[0][dim] for dim in op.batch[0]]
    return Rule(sides, (*batch, *((side, dim) for side in (0, 1) for dim in op.free_axes(side))))


def _convolution(op: ops.Convolution) -> Rule:
    space = (None,) * (op.result.type.ndim - 2)
    inner, outer = ("in", "out") if op.groups == 1 else (None, None)
    return Rule([("batch", *space, inner), (*space, inner, outer)], ("batch", *space, outer))


def _ragged_dot(op: ops.RaggedDot) -> Rule:
    """Every chip sees every group."""
    inner = "in" if op.blocks == 1 else None
    matrices = (None, inner, "out") if op.contracting == 1 else (None, "out", inner)
    operands: list[Factors] = [(None, inner), matrices, (None,), (None, None, "out"), (None, None)]
    return Rule(operands[: len(op.operands)], (None, "out"))


def _ragged_transposed_dot(op: Op) -> Rule:
    return Rule([(None, "in"), (None, "out"), (None,)], (None, "in", "out"))


def _gather(op: Op) -> Rule:
    table, count = tuple(range(op.operands[0].type.ndim)), len(op.operands) - 1
    result = ("ids", *(table[count:] or (None,)))
    return Rule([table, *[("ids",)] * count], result, _merging(op), table)


def _on_bags(op: ops.BagOp) -> Rule:
    """Every chip sees every bag."""
    table, by_bag = ("rows", "width"), (None, "width")
    operands: list[Factors] = [
        by_bag if x.ndim == 2 else (None,) * x.ndim for x in op.operand_types
    ]
    for place in op.table_places:
        operands[place] = table
    return Rule(operands, by_bag if isinstance(op, ops.Lookup) else table, fixed=table)


def _scatter(op: Op) -> Rule:
    table, count = tuple(range(op.operands[0].type.ndim)), len(op.operands) - 2
    updates = (None, *(table[count:] or (None,)))
    return Rule([table, updates, *[(None,)] * count], table, fixed=table)


def _collective(op: ops.Collective) -> Rule:
    """In code that is per-chip along some axes only."""
    return passthrough(op, lambda dim: dim not in (op.join, op.split))


SHARDING_RULES: dict[type[Op], Callable[[Any], Rule]] = {
    **dict.fromkeys((*ops.having(Trait.ELEMENTWISE), ops.Iota, ops.Empty), passthrough),
    **dict.fromkeys((ops.Concatenate, ops.Pad, ops.InteriorPad), _same_size),
    ops.DynamicSlice: _dynamic_slice,
    ops.DynamicUpdateSlice: _dynamic_update_slice,
    ops.Slice: _slice,
    ops.Broadcast: _broadcast,
    ops.Reshape: _reshape,
    ops.Transpose: lambda op: passthrough(op)._replace(result=tuple(op.axes)),
    ops.Reduce: _reduce,
    **dict.fromkeys((ops.ReduceWindow, ops.SelectAndScatter), _window),
    ops.DotGeneral: _dot,
    ops.Convolution: _convolution,
    ops.RaggedDot: _ragged_dot,
    ops.RaggedTransposedDot: _ragged_transposed_dot,
    ops.Gather: _gather,
    **dict.fromkeys((ops.Lookup, ops.Sgd, ops.Adagrad), _on_bags),
    ops.Scatter: _scatter,
    **dict.fromkeys(ops.Collective.__subclasses__(), _collective),
}


def spec_of(factors: Factors, sharding: Sharding) -> Spec:
    return tuple(sharding.get(factor, ()) for factor in factors)


def propagate(op: Op, rule: Rule, candidates: Iterable[Candidate], mesh: Mesh) -> Sharding:
    """Take each candidate in turn, as far as its axes are free and divide its factor evenly."""
    lengths: dict[Hashable, int] = {}
    values, all_factors = (*op.operands, op.result), (*rule.operands, rule.result)
    for value, factors in zip(values, all_factors, strict=True):
        for factor, length in zip(factors, value.type.shape, strict=True):
            lengths[factor] = math.gcd(lengths.get(factor, 0), length)
    lengths[None] = 1
    sharding: Sharding = {}
    for factor, axes in candidates:
        have = sharding.get(factor, ())
        for axis in axes[len(have) :] if axes[: len(have)] == have else ():
            taken = any(axis in others for others in sharding.values())
            if taken or lengths[factor] % mesh.size((*have, axis)):
                break
            have = sharding[factor] = (*have, axis)
    return sharding
