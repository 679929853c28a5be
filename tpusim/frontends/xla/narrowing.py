"""The warning for a program that computes in a type which the machine lacks."""

import warnings
from typing import Any

from tpusim.ir.graph import Source

_GIVEN: dict[Any, Any] = {}  # Python's record, so that tracing a program again does not repeat one


def warn_of_type(source: Source | None, problem: str) -> None:
    path, line, _ = source or Source("tpusim", 0)
    message = f"{source}: {problem}" if source else problem
    warnings.warn_explicit(message, UserWarning, path, line, registry=_GIVEN)
