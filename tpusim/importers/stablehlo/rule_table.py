"""The table of rules, with those of control flow, tuples and the program's own checks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tpusim.errors import Error
from tpusim.importers.stablehlo import data_movement, dots, elementwise, reductions
from tpusim.importers.stablehlo.interpreter import Rule, Walk
from tpusim.importers.stablehlo.module import Block, Operation
from tpusim.trace import control_flow, hlo

# The slack of each check, as StableHLO's reference interpreter has it.
_CHECKS: dict[str, dict[str, Any]] = {
    "@check.expect_eq": {},
    "@check.expect_close": {"ulps": 3},
    "@check.expect_almost_eq": {"tolerance": 0.001},
}
_PASSING = ("optimization_barrier", "sdy.sharding_constraint", "@Sharding", "@LayoutConstraint")


def _call(walk: Walk, op: Operation, *operands: Any) -> list[Any]:
    return walk.run(op.blocks[0], operands)


def _while(walk: Walk, op: Operation, *initial: Any) -> list[Any]:
    condition, body = (partial(walk.run, block) for block in op.blocks)
    return list(control_flow.while_loop(lambda state: condition(state)[0], body, list(initial)))


def _if(walk: Walk, op: Operation, flag: Any) -> list[Any]:
    taken, other = (partial(walk.run, block, []) for block in op.blocks)
    return list(control_flow.cond(flag, taken, other))


def _case(walk: Walk, op: Operation, index: Any) -> list[Any]:
    """An index out of range takes the last branch."""

    def among(first: int, branches: Sequence[Block]) -> Any:
        if len(branches) == 1:
            return walk.run(branches[0], [])
        half = len(branches) // 2
        return control_flow.cond(
            (index >= first) & (index < first + half),
            partial(among, first, branches[:half]),
            partial(among, first + half, branches[half:]),
        )

    return list(among(0, op.blocks))


def _check(walk: Walk, op: Operation, *operands: Any) -> list[Any]:
    types = [operand.type for operand in op.operands]
    if len(types) != 2 or types[0] != types[1] or op.results:
        raise Error(f"{op.name} takes two tensors of one type, and gives nothing")
    if operands[0] is not None:
        hlo.expect(*operands, **(_CHECKS[op.name] if types[0].format.is_float else {}))
    return []


RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **data_movement.RULES,
    **reductions.RULES,
    **dots.RULES,
    **dict.fromkeys(("func.call", "composite"), Rule(_call, on_any_shape=True)),
    **dict.fromkeys(_CHECKS, Rule(_check)),
    **dict.fromkeys(_PASSING, Rule(lambda walk, op, *operands: list(operands))),
    **dict.fromkeys(("after_all", "create_token"), Rule(lambda walk, op, *tokens: None)),
    "while": Rule(_while),
    "if": Rule(_if),
    "case": Rule(_case),
    "tuple": Rule(lambda walk, op, *operands: operands),
    "get_tuple_element": Rule(lambda walk, op, parts: parts[op.attributes["index"]]),
}
