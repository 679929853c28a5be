"""The rules of StableHLO's control flow, tuples, tokens and checks."""

from collections.abc import Sequence
from functools import partial

from tpusim.errors import Error
from tpusim.importers.stablehlo.module import Block, Operation
from tpusim.importers.stablehlo.translator import HloValue, Rule, Translator
from tpusim.trace import control_flow, hlo
from tpusim.trace.tracer import Array

# The ULPs and the absolute error that each check allows, as in StableHLO's reference interpreter.
_CHECKS = {
    "@check.expect_eq": (0, 0.0),
    "@check.expect_close": (3, 0.0),
    "@check.expect_almost_eq": (0, 0.001),
}
# The translator gives their results the shardings that they state.
CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard", "@Sharding")
_IDENTITIES = ("optimization_barrier", "@LayoutConstraint", *CONSTRAINTS)


def _call(ctx: Translator, op: Operation, *operands: HloValue) -> list[HloValue]:
    return ctx.run(op.blocks[0], operands)


def _while(ctx: Translator, op: Operation, *initial: HloValue) -> list[HloValue]:
    condition, body = (partial(ctx.run, block) for block in op.blocks)
    return control_flow.while_loop(lambda state: condition(state)[0], body, list(initial))


def _if(ctx: Translator, op: Operation, flag: Array) -> list[HloValue]:
    taken, other = (partial(ctx.run, block, []) for block in op.blocks)
    return list(control_flow.cond(flag, taken, other))


def _case(ctx: Translator, op: Operation, index: Array) -> list[HloValue]:
    """An index out of range takes the last branch."""

    def bisect(first: int, branches: Sequence[Block]) -> list[HloValue]:
        if len(branches) == 1:
            return ctx.run(branches[0], [])
        half = len(branches) // 2
        lower = partial(bisect, first, branches[:half])
        upper = partial(bisect, first + half, branches[half:])
        return list(control_flow.cond((index >= first) & (index < first + half), lower, upper))

    return bisect(0, op.blocks)


def _check(ctx: Translator, op: Operation, *operands: Array | None) -> list[HloValue]:
    types = [operand.type for operand in op.operands]
    if len(types) != 2 or types[0] != types[1] or op.results:
        raise Error(f"{op.name} takes two tensors of one type, and gives nothing")
    actual, expected = operands
    if actual is not None and expected is not None:
        ulps, tolerance = _CHECKS[op.name] if op.operands[0].tensor.format.is_float else (0, 0.0)
        hlo.expect(actual, expected, ulps=ulps, tolerance=tolerance)
    return []


RULES: dict[str, Rule] = {
    **dict.fromkeys(("func.call", "composite"), Rule(_call, vectorizes=True)),
    **dict.fromkeys(_CHECKS, Rule(_check)),
    **dict.fromkeys(_IDENTITIES, Rule(lambda ctx, op, *operands: list(operands))),
    **dict.fromkeys(("after_all", "create_token"), Rule(lambda ctx, op, *tokens: None)),
    "while": Rule(_while),
    "if": Rule(_if),
    "case": Rule(_case),
    "tuple": Rule(lambda ctx, op, *operands: operands),
    "get_tuple_element": Rule(lambda ctx, op, parts: parts[op.attributes["index"]]),
}
