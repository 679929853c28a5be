"""Walks a jaxpr, tracing each equation with the rule for its primitive.

A rule takes the equation's operands and then, as keywords, its parameters, `given` (the types of
its operands), `out` (that of its first result) and `context` (JAX's settings as it was traced).
What it gives is cast to the result's dtype. A parameter that it does not name is an error, unless
`parameters` lists it as harmless.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from tpusim.errors import Error
from tpusim.importers.jaxpr.parameters import require_known
from tpusim.importers.jaxpr.source_info import source_of
from tpusim.importers.jaxpr.values import (
    LAYOUTS,
    Key,
    as_held,
    conformed,
    from_constant,
    is_empty,
    is_unsigned,
)
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.source_locations import cite
from tpusim.trace.numpy.float_bits import MAGNITUDE

Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}
GRAPH_RULES: dict[str, Rule] = {}  # for outside a kernel only
KERNEL_RULES: dict[str, Rule] = {}  # for inside one only
UNSIGNED_RULES: dict[str, Rule] = {}  # for uint32 operands, where int32's rule would be wrong
SIGN_BLIND: set[str] = set()  # the primitives for which it is right
MOVES: set[str] = set()  # those that only move elements, so that they suit keys too
INDICES: dict[str, slice] = {}  # which of a primitive's operands are indices


def walk(jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """The results of `jaxpr`. If it is not closed, its constants come first in `arguments`."""
    if isinstance(jaxpr, ClosedJaxpr):
        types = [variable.aval for variable in jaxpr.jaxpr.constvars]
        return walk(jaxpr.jaxpr, [*map(from_constant, jaxpr.consts, types), *arguments])
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

    def read(atom: Any) -> Any:
        return from_constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    caller = active().pinned[-1] if active().pinned else None
    for equation in jaxpr.eqns:
        source = source_of(equation, caller)
        try:
            with sourced_from(source):
                results = _apply(equation, list(map(read, equation.invars)))
        except Error as error:
            cite(error, source)
            raise
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def unsupported(what: str, fix: str) -> Error:
    return Error(f"{what} is not supported; {fix}")


def _apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    given, made = ([atom.aval for atom in side] for side in (equation.invars, equation.outvars))
    if name in LAYOUTS:
        made = list(map(as_held, made))
    if made and all(map(is_empty, made)) and not equation.effects:
        return [conformed(None, aval) for aval in made]
    rule = rule_for(name)
    require_known(name, rule, equation.params)
    for at in range(len(given))[INDICES.get(name, slice(0))]:
        if is_unsigned(given[at]) and not is_empty(given[at]):  # from 2**31, it is past any end
            operands[at] = np.where(operands[at] < 0, MAGNITUDE, operands[at])
            given[at] = given[at].update(dtype=np.dtype(np.int32))
    if name not in SIGN_BLIND and name not in MOVES and any(map(is_unsigned, given)):
        if name not in UNSIGNED_RULES:
            raise unsupported(f"the JAX primitive {name} on uint32", "cast to int32 first")
        rule = UNSIGNED_RULES[name]

    def traced(*values: Any) -> Any:
        own = {"given": given, "out": made[0] if made else None, "context": equation.ctx}
        results = rule(*values, **equation.params, **own)
        return results if equation.primitive.multiple_results else [results]

    if name in MOVES and any(isinstance(x, Key) for x in operands):
        high, low = (traced(*(x[i] if isinstance(x, Key) else x for x in operands)) for i in (0, 1))
        return list(map(conformed, map(Key, high, low), made))
    return list(map(conformed, traced(*operands) or (), made))


def rule_for(name: str) -> Rule:
    in_kernel = active().in_kernel
    here, elsewhere = (KERNEL_RULES, GRAPH_RULES) if in_kernel else (GRAPH_RULES, KERNEL_RULES)
    if rule := here.get(name) or RULES.get(name):
        return rule
    if name in elsewhere:
        place = "in" if in_kernel else "outside"
        raise Error(f"the JAX primitive {name} is not supported {place} a Pallas kernel")
    raise unsupported(f"the JAX primitive {name}", "compute it before the run, or from others")
