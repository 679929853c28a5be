"""What a kernel may do on a TPU that Pallas' interpreter cannot imitate."""

from collections.abc import Callable, Iterator

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from tpusim.importers.jaxpr.jax_internals import jaxprs_in_params
from tpusim.importers.jaxpr.source_info import source_of

_HARDWARE_PRNG = ("prng_random_bits", "stochastic_round")  # for which it gives zeros, or nothing


def first_gap(call: Callable[[], object]) -> str | None:
    """The first such thing that `call` does, with its line."""
    for equation in _equations(jax.make_jaxpr(call)().jaxpr):
        if gap := _gap(equation):
            return f"{gap} ({source_of(equation, None)})"
    return None


def _gap(equation: JaxprEqn) -> str | None:
    name, dtypes = equation.primitive.name, [getattr(x.aval, "dtype", "") for x in equation.invars]
    if name in _HARDWARE_PRNG or (name == "random_bits" and str(dtypes[0]) == "key<pl>"):
        return "it has no hardware PRNG"
    if "ReshapeTransform" in str(equation.params.get("tree")):
        return "it cannot reshape a ref"
    return None


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from _equations(body)
