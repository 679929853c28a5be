"""Sends kernels to Pallas' interpreter, and knows what that cannot imitate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import JaxprEqn, Primitive

from tpusim.importers.jaxpr.jax_internals import mpmd_map_p, pallas_call_p
from tpusim.importers.jaxpr.nested_jaxprs import walk
from tpusim.importers.jaxpr.source_info import source_of

INTERPRETING = jax.make_user_context(False)  # which holds even inside `emulate`

_HARDWARE_PRNG = ("prng_random_bits", "stochastic_round")  # for which it gives zeros, or nothing


@contextmanager
def interpreting() -> Iterator[None]:
    with pltpu.force_tpu_interpret_mode(), INTERPRETING(True):
        try:
            yield
        except Exception:
            pltpu.reset_tpu_interpret_mode_state()  # or the next kernel would find this one's
            raise


def first_gap(call: Callable[[], object]) -> str | None:
    """The first thing in `call` that the interpreter cannot do, with its line."""
    for equation in walk(jax.make_jaxpr(call)().eqns):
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


def _force_interpreter(primitive: Primitive) -> None:
    """JAX's own switch misses a kernel whose `pallas_call` was made before it was thrown."""
    original = primitive.bind

    def bind(*args: object, **params: object) -> object:
        if INTERPRETING.value:
            params["interpret"] = params["interpret"] or pltpu.InterpretParams()
            # It shuffles the steps of a parallel axis, for which it needs their count.
            if getattr(params.get("grid_mapping"), "num_dynamic_grid_bounds", 0):
                params["compiler_params"] = None
        return original(*args, **params)

    primitive.bind = bind


_force_interpreter(pallas_call_p)
_force_interpreter(mpmd_map_p)
