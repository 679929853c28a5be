"""The releases of JAX that are tested, and how their jaxprs differ.

The rules are written for the oldest. Here a later release's equations are put in those terms.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from tpusim.importers.jaxpr.jax_internals import AbstractRef, BlockMapping
from tpusim.ir.source_locations import warn

TESTED = ("0.10.2", "0.12.2")
HAS_SHORT_BLOCKS = jax.__version_info__ >= (0, 12, 2)
# Whether `ppermute` counts places in the mesh's order of the axes, whatever order it is given.
PERMUTES_IN_MESH_ORDER = not hasattr(jax.config, "jax_raise_on_ppermute_sort_diff")

Parameters = Mapping[str, Any]


@cache
def warn_if_untested() -> None:
    if jax.__version__ not in TESTED:
        warn(
            f"tpusim is tested with JAX {' and '.join(TESTED)}, and this is {jax.__version__}; "
            "what it does not know of this release is refused, never ignored"
        )


def _scan(ft_in: Any, ft_out: Any, **rest: Any) -> Parameters:
    """The operands are a tree of the constants, the carry and the scanned arrays."""
    constants, carry, _ = (len(list(part)) for part in ft_in.unpack())
    return dict(rest, num_consts=constants, num_carry=carry)


def _composite(call_jaxpr: object, **rest: Any) -> Parameters:
    return dict(rest, jaxpr=call_jaxpr)


# By primitive: a parameter that only a later release has, and the conversion.
_RESPELLED: dict[str, tuple[str, Callable[..., Parameters]]] = {
    "scan": ("ft_in", _scan),
    "composite": ("call_jaxpr", _composite),
}


def parameters_of(equation: JaxprEqn) -> Parameters:
    given: Parameters = equation.params
    respelling = _RESPELLED.get(equation.primitive.name)
    return respelling[1](**given) if respelling and respelling[0] in given else given


def block_aval(mapping: BlockMapping) -> AbstractRef:
    return getattr(mapping, "transformed_block_aval", None) or mapping.block_aval
