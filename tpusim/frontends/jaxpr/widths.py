"""Finds where a jaxpr computes in a type that the machine holds in another width."""

from collections.abc import Iterator
from typing import Any

from jax._src.core import jaxprs_in_params
from jax.extend.core import Jaxpr, JaxprEqn

from tpusim.frontends.jaxpr.sources import source_of
from tpusim.frontends.jaxpr.walking import MOVES
from tpusim.frontends.xla.narrowing import warn_of_type
from tpusim.ir.graph import Source

# The dtypes that only an argument may have, and what stands in for each.
STAND_INS = {"float16": "float32", **dict.fromkeys(("uint8", "int16", "uint16", "uint64"), "int32")}

# Of integers that fit in 32 bits, these give others that do.
_EXACT_ON_INTEGERS = {"argmax", "argmin", "max", "min", "clamp", "reduce_max", "reduce_min", "sort"}
_EXACT_ON_INTEGERS |= {"and", "or", "xor", "not", "sign", "rem", "shift_right_arithmetic", "get"}


def warn_of_64_bits(jaxpr: Jaxpr, caller: Source | None) -> None:
    """Once for each type, at the first line whose value may change."""
    lines: dict[str, Source | None] = {}
    for equation, source in _equations(jaxpr, caller):
        for dtype in map(_dtype, equation.outvars):
            if dtype in ("float64", "int64") and not _is_exact(equation, dtype):
                lines.setdefault(dtype, source)
    if "float64" in map(_dtype, jaxpr.outvars):
        lines.setdefault("float64", caller)
    for dtype, source in lines.items():
        narrow = dtype.replace("64", "32")
        warn_of_type(
            source,
            f"this computes in {dtype}, which the machine narrows to {narrow}, so its values may "
            f"differ from JAX's; cast to {narrow}, or turn jax_enable_x64 off",
        )


def needs_stand_ins(jaxpr: Jaxpr, caller: Source | None) -> bool:
    """Whether an argument whose dtype the machine lacks meets more than a cast. If so, it warns."""
    lacking = STAND_INS.keys() & map(_dtype, jaxpr.invars)
    uses = [
        (equation.invars * (equation.primitive.name != "convert_element_type"), source)
        for equation, source in (_equations(jaxpr, caller) if lacking else ())
    ]
    for atoms, source in (*uses, (jaxpr.outvars, caller)):
        for dtype in sorted(lacking.intersection(map(_dtype, atoms))):
            warn_of_type(
                source,
                f"the machine has no {dtype}, so this takes the argument as {STAND_INS[dtype]}, "
                f"and its values may differ from JAX's; cast it to {STAND_INS[dtype]} first",
            )
            return True
    return False


def _is_exact(equation: JaxprEqn, dtype: str) -> bool:
    name = equation.primitive.name
    if dtype == "float64":  # a Python number on its way to an array of another type
        is_weak = getattr(equation.outvars[0].aval, "weak_type", False)
        return is_weak and (name in MOVES or name == "convert_element_type")
    if name == "convert_element_type":
        return _dtype(equation.invars[0]) in ("bool", "int8", "int32", "int64")
    return name in MOVES or name in _EXACT_ON_INTEGERS


def _equations(jaxpr: Jaxpr, caller: Source | None) -> Iterator[tuple[JaxprEqn, Source | None]]:
    """With the equations of each call, loop or kernel in its place."""
    for equation in jaxpr.eqns:
        source = source_of(equation, caller)
        if bodies := list(jaxprs_in_params(equation.params)):
            for body in bodies:
                yield from _equations(body, source)
        else:
            yield equation, source


def _dtype(atom: Any) -> str:
    return str(getattr(atom.aval, "dtype", None))
