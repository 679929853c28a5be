"""Branches and loops that may depend on a program's data."""

from collections.abc import Callable
from typing import Any

from tpusim.ir.builder import is_tracing
from tpusim.trace import control_flow
from tpusim.trace.control_flow import Body, Carry, Predicate
from tpusim.trace.tracer import Array, ArrayLike


def cond(
    condition: ArrayLike, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: object
) -> Any:
    """`if_true(*args)` or `if_false(*args)`, which must give the same types."""
    if is_tracing():
        return control_flow.cond(condition, if_true, if_false, *args)
    return control_flow.copy_tree((if_true if condition else if_false)(*args))


def while_loop(condition: Predicate[Carry], body: Body[Carry], initial: Carry) -> Carry:
    """`carry = body(carry)` while `condition(carry)` holds. The carry keeps its types."""
    if is_tracing():
        return control_flow.while_loop(condition, body, initial)
    carry: Carry = control_flow.copy_tree(initial)
    while condition(carry):
        carry = control_flow.copy_tree(body(carry))
    return carry


def fori_loop(
    lower: int | Array,
    upper: int | Array,
    body: Callable[[int | Array, Carry], Carry],
    initial: Carry,
) -> Carry:
    """`carry = body(i, carry)` for each `i` from `lower` up to `upper`."""
    return while_loop(
        lambda state: state[0] < upper, lambda state: (state[0] + 1, body(*state)), (lower, initial)
    )[1]
