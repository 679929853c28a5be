"""Better sharding rules for a gather or a scatter, where it is known what made its operands."""

from collections.abc import Hashable, Mapping

import numpy as np

from tpusim.ir import Op, Trait, Value, ops
from tpusim.ir.evaluator import evaluate_op
from tpusim.numerics.formats import BOOL, INT32, HostArray
from tpusim.spmd.sharding_rules import SHARDING_RULES, Rule

Producers = Mapping[Value, Op]

_DEEPEST = 16  # ops that are followed, to see whether an index is a constant
_LARGEST = 1 << 24
_UNKNOWN = np.int32(INT32.minimum)
_CONSTANTS = (ops.Constant, ops.Literal, ops.Iota)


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
    if rows == 1 or rest or index.type.size > _LARGEST:
        return False
    return np.array_equal(_known(index, producers, _DEEPEST, {}), np.arange(rows).repeat(repeats))


def _known(
    value: Value, producers: Producers, depth: int, found: dict[Value, HostArray]
) -> HostArray:
    """Its elements, as far as they are constants. JAX stacks those with indices that are not."""
    if value not in found:
        found[value] = np.broadcast_to(_UNKNOWN, value.type.shape)
        op, kind = producers.get(value), value.type
        if op and depth and kind.size <= _LARGEST and kind.format in (INT32, BOOL):
            moves = op.has(Trait.STRIDED) or isinstance(op, ops.Concatenate)
            if moves or op.has(Trait.ELEMENTWISE) or isinstance(op, _CONSTANTS):
                operands = [_known(x, producers, depth - 1, found) for x in op.operands]
                if moves or all((x != _UNKNOWN).all() for x in operands):
                    found[value] = evaluate_op(op, operands)
    return found[value]
