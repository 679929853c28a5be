"""Warns where a jaxpr computes in a dtype that the machine holds in another width."""

from collections.abc import Iterator
from functools import cache

from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn

from tpusim.importers.jaxpr.jax_internals import jaxprs_in_params
from tpusim.importers.jaxpr.rule_table import RULES
from tpusim.importers.jaxpr.source_info import source_of
from tpusim.importers.jaxpr.translator import Traits
from tpusim.importers.jaxpr.values import NARROWED
from tpusim.ir import Source
from tpusim.ir.source_locations import warn

# A 64-bit integer that does not fit has been refused, or warned of, where it was made.
_SMALL_UNSIGNED = {"bool", "uint4", "uint8", "uint16"}
_FIT_WHEN_NARROWED = {
    "int64": _SMALL_UNSIGNED | {"int4", "int8", "int16", "int32", "int64"},
    "uint64": _SMALL_UNSIGNED | {"uint32", "uint64"},
}
# Of integers that fit in 32 bits, these give others that do.
_EXACT_ON_INTEGERS = {"argmax", "argmin", "max", "min", "clamp", "reduce_max", "reduce_min", "sort"}
_EXACT_ON_INTEGERS |= {"and", "or", "xor", "not", "sign", "rem", "shift_right_arithmetic", "get"}

_name_of = cache(str)  # NumPy works out a dtype's name in Python


def warn_of_64_bits(jaxpr: Jaxpr, caller: Source | None) -> None:
    """Warn once for each dtype, at the first line whose value may change."""
    lines: dict[str, Source | None] = {}
    for equation, source in _equations(jaxpr, caller):
        outputs, inputs = (set(map(_dtype, atoms)) for atoms in (equation.outvars, equation.invars))
        for dtype in sorted(outputs & NARROWED.keys() | inputs & {"float64"}):
            if not _is_exact(equation, dtype):
                lines.setdefault(dtype, source)
    if "float64" in map(_dtype, jaxpr.outvars):
        lines.setdefault("float64", caller)
    for dtype, source in lines.items():
        narrow = dtype.replace("64", "32")
        warn(
            f"this computes in {dtype}, which the machine narrows to {narrow}, so its values may "
            f"differ from JAX's; cast to {narrow}, or turn jax_enable_x64 off",
            source,
        )


def _is_exact(equation: JaxprEqn, dtype: str) -> bool:
    name = equation.primitive.name
    if _bodies(equation):
        return True
    if name == "convert_element_type":
        old, new = _dtype(equation.invars[0]), _dtype(equation.outvars[0])
        return "float" in new if dtype == "float64" else old in _FIT_WHEN_NARROWED[dtype]
    if name in RULES and Traits.DATA_MOVEMENT in RULES[name].traits:
        return True  # it loses nothing that the cast or the result after it would keep
    if dtype == "uint64" and name in ("not", "shift_right_arithmetic"):
        return False  # they depend on the high word, which is zero
    return dtype != "float64" and name in _EXACT_ON_INTEGERS


def _equations(jaxpr: Jaxpr, caller: Source | None) -> Iterator[tuple[JaxprEqn, Source | None]]:
    """All of them, in post-order: the body of a call, loop or kernel comes before it."""
    for equation in jaxpr.eqns:
        source = source_of(equation, caller)
        for body in _bodies(equation):
            yield from _equations(body, source)
        yield equation, source


def _bodies(equation: JaxprEqn) -> list[Jaxpr]:
    return list(jaxprs_in_params(equation.params))


def _dtype(atom: Atom) -> str:
    return _name_of(getattr(atom.aval, "dtype", None))
