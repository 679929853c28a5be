"""Walks and rewrites the jaxprs that are parameters of an equation."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from tpusim.importers.jaxpr.jax_internals import jaxprs_in_params


def walk(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from walk(body.eqns)


def with_bodies(
    equation: JaxprEqn, change: Callable[[Jaxpr], Jaxpr], names: Collection[str] | None = None
) -> JaxprEqn:
    """The equation, with `change` applied to each jaxpr in the parameters `names`, or in all."""

    def within(parameter: Any) -> Any:
        if isinstance(parameter, Jaxpr):
            return change(parameter)
        if isinstance(parameter, ClosedJaxpr):
            changed = change(parameter.jaxpr)
            return parameter if changed is parameter.jaxpr else parameter.replace(jaxpr=changed)
        return tuple(map(within, parameter)) if type(parameter) is tuple else parameter

    if not any(jaxprs_in_params(equation.params)):
        return equation
    changed = {name: within(equation.params[name]) for name in names or equation.params}
    return equation.replace(params={**equation.params, **changed})
