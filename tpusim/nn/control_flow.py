"""Branches and loops that may depend on a program's data."""

from collections.abc import Callable
from typing import Any

from tpusim.ir.builder import is_tracing
from tpusim.trace import control_flow


def cond(
    condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any
) -> Any:
    """`if_true(*args)` or `if_false(*args)`, which must give the same types."""
    if is_tracing():
        return control_flow.cond(condition, if_true, if_false, *args)
    return control_flow.copied((if_true if condition else if_false)(*args))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
    """`carry = body(carry)` while `condition(carry)` holds. The carry keeps its types."""
    if is_tracing():
        return control_flow.while_loop(condition, body, initial)
    carry = control_flow.copied(initial)
    while condition(carry):
        carry = control_flow.copied(body(carry))
    return carry


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], initial: Any) -> Any:
    """`carry = body(i, carry)` for each `i` from `lower` up to `upper`."""
    return while_loop(
        lambda state: state[0] < upper, lambda state: (state[0] + 1, body(*state)), (lower, initial)
    )[1]
