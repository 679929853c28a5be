"""Warns where a jaxpr computes in a dtype that the machine holds in another width."""

from collections.abc import Iterator, Sequence

from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from tpusim.importers.jaxpr.jax_internals import jaxprs_in_params
from tpusim.importers.jaxpr.rule_table import RULES
from tpusim.importers.jaxpr.source_info import source_of
from tpusim.importers.jaxpr.translator import Traits
from tpusim.importers.jaxpr.values import LAYOUT_PRIMITIVES, STAND_INS
from tpusim.ir import Source
from tpusim.ir.source_locations import warn

# An int64 that does not fit has been refused, or warned of, where it was made.
_FIT_IN_INT32 = ("bool", "int8", "uint8", "int16", "uint16", "int32", "int64")
# Of integers that fit in 32 bits, these give others that do.
_EXACT_ON_INTEGERS = {"argmax", "argmin", "max", "min", "clamp", "reduce_max", "reduce_min", "sort"}
_EXACT_ON_INTEGERS |= {"and", "or", "xor", "not", "sign", "rem", "shift_right_arithmetic", "get"}


def warn_of_64_bits(jaxpr: Jaxpr, caller: Source | None) -> None:
    """Warn once for each dtype, at the first line whose value may change."""
    lines: dict[str, Source | None] = {}
    for equation, source in _equations(jaxpr, caller):
        outputs, inputs = (set(map(_dtype, atoms)) for atoms in (equation.outvars, equation.invars))
        for dtype in sorted(outputs & {"float64", "int64"} | inputs & {"float64"}):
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


def needs_stand_ins(jaxpr: Jaxpr, caller: Source | None) -> bool:
    """Whether an argument of a dtype that the machine lacks is used uncast. If so, this warns."""
    lacking = STAND_INS.keys() & map(_dtype, jaxpr.invars)
    equations = _equations(jaxpr, caller) if lacking else ()
    uses = [(_dtype_sensitive(equation), source) for equation, source in equations]
    for atoms, source in (*uses, (jaxpr.outvars, caller)):
        for dtype in sorted(lacking.intersection(map(_dtype, atoms))):
            warn(
                f"the machine has no {dtype}, so this takes the argument as {STAND_INS[dtype]}, "
                f"and its values may differ from JAX's; cast it to {STAND_INS[dtype]} first",
                source,
            )
            return True
    return False


def _dtype_sensitive(equation: JaxprEqn) -> Sequence[Atom]:
    """The operands and results for which a stand-in dtype could change what it computes."""
    if _bodies(equation):
        return list(equation.outvars)
    if equation.primitive.name in (*LAYOUT_PRIMITIVES, "convert_element_type"):
        return [x for x in equation.invars if isinstance(x, Literal)]
    return list(equation.invars)


def _is_exact(equation: JaxprEqn, dtype: str) -> bool:
    name = equation.primitive.name
    if _bodies(equation):
        return True
    if name == "convert_element_type":
        old, new = _dtype(equation.invars[0]), _dtype(equation.outvars[0])
        return "float" in new if dtype == "float64" else old in _FIT_IN_INT32
    if name in RULES and Traits.DATA_MOVEMENT in RULES[name].traits:
        return True  # it loses nothing that the cast or the result after it would keep
    return dtype == "int64" and name in _EXACT_ON_INTEGERS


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
    return str(getattr(atom.aval, "dtype", None))
