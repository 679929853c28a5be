"""Better sharding rules for a gather or a scatter, where it is known what made its operands."""

from collections.abc import Hashable, Mapping

import numpy as np

from tpusim.ir import Op, Value, ops
from tpusim.ir.evaluator import evaluate_op
from tpusim.numerics.formats import HostArray
from tpusim.spmd.sharding_rules import SHARDING_RULES, Rule

Producers = Mapping[Value, Op]

_DEEPEST = 12  # ops that are followed, to see whether an index is a constant
_LARGEST = 1 << 24


def rule_for(op: Op, producers: Producers) -> Rule:
    rule = SHARDING_RULES[type(op)](op)
    if not isinstance(op, ops.Gather | ops.Scatter):
        return rule
    table, first = op.operands[0], 1 + isinstance(op, ops.Scatter)
    factors: list[Hashable] = list(rule.operands[0])
    for dim, index in enumerate(op.operands[first:]):
        if _counts(index, table.type.shape[dim], producers):
            factors[dim] = "ids"
            break
    else:
        # Sums into zeros, such as an embedding's gradient: each chip can add its own updates.
        is_sum = op.scalar_function == "add" and table.type.format.is_float
        if not is_sum or origin(table, producers).constant != 0:
            return rule
    others = [("ids", *each[1:]) for each in rule.operands[1:]]
    if isinstance(op, ops.Gather):
        return rule._replace(operands=[tuple(factors), *others], fixed=tuple(factors))
    return Rule([tuple(factors), *others], tuple(factors))


def origin(value: Value, producers: Producers) -> Value:
    """What it was broadcast or converted from."""
    while (op := producers.get(value)) and isinstance(op, ops.Broadcast | ops.Convert):
        value = op.operands[0]
    return value


def _counts(index: Value, rows: int, producers: Producers) -> bool:
    """Whether it names each row in turn, as often as the others. So does a batch dimension's, as in
    `take_along_axis`, and then a chip's ids are those of its own rows."""
    repeats, rest = divmod(index.type.size, rows)
    if rows == 1 or rest or (ids := _known(index, producers, _DEEPEST, {})) is None:
        return False
    return np.array_equal(ids, np.arange(rows).repeat(repeats))


def _known(
    value: Value, producers: Producers, depth: int, found: dict[Value, HostArray]
) -> HostArray | None:
    if value not in found:
        op = producers.get(value)
        is_pure = type(op) in SHARDING_RULES and not isinstance(op, ops.Collective | ops.Empty)
        if not op or not (is_pure or isinstance(op, ops.Constant | ops.Literal)):
            return None
        if not depth or value.type.size > _LARGEST or value.type.format.is_float:
            return None
        if any(_known(x, producers, depth - 1, found) is None for x in op.operands):
            return None
        found[value] = evaluate_op(op, [found[x] for x in op.operands])
    return found[value]
