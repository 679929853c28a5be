"""From a NumPy function to the rule that traces it."""

import sys
from collections.abc import Callable, Mapping, Set
from functools import cache
from typing import Any, NoReturn

from tpusim.errors import Error
from tpusim.ir.builder import active, active_or_none
from tpusim.ir.source_locations import warn
from tpusim.trace.uint64_tracking import TRACKING, call_tracked

Rule = Callable[..., object]

# SciPy's ufuncs that mean what a rule of the same name does.
_FROM_SCIPY = ("erf", "exp2", "expm1", "log1p", "cbrt")
_EMATH = "lib.scimath."
_PREFIXES = {"numpy": "", "numpy._core.umath": "", "numpy.linalg": "linalg.", "numpy.fft": "fft."}


@cache
def name_of(function: Rule) -> str:
    """Its key in the rule table.

    Found by identity, since `np.linalg.trace` and `np.trace`, for one, have the same `__name__`.
    """
    name = function.__name__
    scipy = "" if name in _FROM_SCIPY else "scipy.special."
    for module, prefix in (*_PREFIXES.items(), ("scipy.special", scipy)):
        if getattr(sys.modules.get(module), name, None) is function:
            return prefix + name
    return f"{getattr(function, '__module__', 'another library')}.{name}".removeprefix("numpy.")


@cache
def _table() -> tuple[Mapping[str, Rule], Set[str]]:
    """Imported on first use: the rules are written with traced arrays, whose methods call them."""
    from tpusim.trace.rule_table import GRAPH_ONLY, RULES

    return RULES, GRAPH_ONLY


def has_rule(name: str) -> bool:
    return name in _table()[0]


def call(name: str, /, *args: object, **options: object) -> Any:
    """Trace a call to the NumPy function `name`."""
    rules, graph_only = _table()
    rule = rules.get(name)
    if rule is None and has_rule(real := name.removeprefix(_EMATH)):
        warn(f"np.emath.{real} runs as np.{real}, and gives NaN in place of a complex number")
        return call(real, *args, **options)
    if rule is None or (name in graph_only and active().in_kernel):
        shown = name if name.startswith("scipy.") else f"np.{name}"
        problem = f"{shown} is not available {here()}; "
        refuse(problem, "docs/language.md lists what is", "docs/graphs.md lists what is")
    return call_tracked(name, rule, args, options) if TRACKING.get() else rule(*args, **options)


def here() -> str:
    return "in a kernel" if active().in_kernel else "in a program"


def refuse(problem: str, fix_in_a_kernel: str, fix_in_a_program: str) -> NoReturn:
    builder = active_or_none()
    in_kernel = builder is None or builder.in_kernel
    raise Error(problem + (fix_in_a_kernel if in_kernel else fix_in_a_program))
