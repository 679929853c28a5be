"""From a NumPy function to the rule that traces it."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from tpusim.errors import Error
from tpusim.ir.builder import active, active_or_none
from tpusim.ir.source_locations import warn
from tpusim.trace.widened_dtypes import FOLLOWING, followed

# By their names within NumPy: "sum", "linalg.norm", "add.reduce", "ndarray.copy".
NUMPY_RULES: dict[str, Callable[..., Any]] = {}
GRAPH_RULES: dict[str, Callable[..., Any]] = {}  # outside a kernel, these come first

# SciPy's ufuncs that mean what a rule of the same name does.
_FROM_SCIPY = ("erf", "exp2", "expm1", "log1p", "cbrt")
_EMATH = "lib.scimath."


@cache
def name_of(function: Callable[..., Any]) -> str:
    """By identity, since `np.linalg.trace` and `np.trace`, for one, have the same `__name__`."""
    name = function.__name__
    homes = {"numpy": "", "numpy._core.umath": "", "numpy.linalg": "linalg.", "numpy.fft": "fft."}
    homes["scipy.special"] = "" if name in _FROM_SCIPY else "scipy.special."
    for module, prefix in homes.items():
        if getattr(sys.modules.get(module), name, None) is function:
            return prefix + name
    return f"{getattr(function, '__module__', 'another library')}.{name}".removeprefix("numpy.")


def has_rule(name: str) -> bool:
    return name in NUMPY_RULES or name in GRAPH_RULES


def call(name: str, /, *args: Any, **options: Any) -> Any:
    if name.startswith(_EMATH) and has_rule(name.removeprefix(_EMATH)):
        name = name.removeprefix(_EMATH)
        warn(f"np.emath.{name} runs as np.{name}, and gives NaN in place of a complex number")
    if name in GRAPH_RULES and not active().in_kernel:
        rule = GRAPH_RULES[name]
    elif name in NUMPY_RULES:
        rule = NUMPY_RULES[name]
    else:
        shown = name if name.startswith("scipy.") else f"np.{name}"
        problem = f"{shown} is not available {here()}; "
        refuse(problem, "docs/language.md lists what is", "docs/graphs.md lists what is")
    return followed(name, rule, args, options) if FOLLOWING.get() else rule(*args, **options)


def in_kernel() -> bool:
    builder = active_or_none()
    return builder is None or builder.in_kernel


def here() -> str:
    return "in a kernel" if active().in_kernel else "in a program"


def refuse(problem: str, fix_in_a_kernel: str, fix_in_a_program: str) -> NoReturn:
    raise Error(problem + (fix_in_a_kernel if in_kernel() else fix_in_a_program))
