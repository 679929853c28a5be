"""Thins out an unrolled kernel, for a check that looks at one equation at a time.

Production kernels repeat a few lines thousands of times. The result has the types of the original,
but does not compute the same values.
"""

from collections.abc import Hashable

from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from tpusim.importers.jaxpr.jax_internals import jaxprs_in_params
from tpusim.importers.jaxpr.nested_jaxprs import with_bodies

_FEW = 100  # equations, which are not worth thinning


def without_repeats(equation: JaxprEqn) -> JaxprEqn:
    """In each long jaxpr within it, an equation stands for all from its line with its types."""
    return with_bodies(equation, _thinned)


def _thinned(jaxpr: Jaxpr) -> Jaxpr:
    if len(jaxpr.eqns) <= _FEW and not any(any(jaxprs_in_params(x.params)) for x in jaxpr.eqns):
        return jaxpr
    kept: dict[Hashable, JaxprEqn] = {}
    stand_ins: dict[Atom, Atom] = {}

    def renamed(atoms: list[Atom]) -> list[Atom]:
        return [x if isinstance(x, Literal) else stand_ins.get(x, x) for x in atoms]

    for number, equation in enumerate(jaxpr.eqns):
        key = _likeness(equation) if len(jaxpr.eqns) > _FEW else number
        if first := kept.get(key):
            stand_ins.update(zip(equation.outvars, first.outvars, strict=True))
        else:
            kept[key] = without_repeats(equation).replace(invars=renamed(equation.invars))
    return jaxpr.replace(eqns=[*kept.values()], outvars=renamed(jaxpr.outvars))


def _likeness(equation: JaxprEqn) -> tuple[object, ...]:
    types = [(type(x), x.aval) for x in (*equation.invars, *equation.outvars)]
    bodies = map(id, jaxprs_in_params(equation.params))
    return equation.primitive, equation.source_info.traceback, *types, *bodies
