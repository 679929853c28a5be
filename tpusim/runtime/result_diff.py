"""`diff`: what a change bought."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from tpusim.errors import Error
from tpusim.io.result_files import checked_run, read_run
from tpusim.profiler.differences import Run, differences
from tpusim.report.diff import diff_html, diff_text
from tpusim.runtime.result import Result

ResultLike = Result | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Diff:
    """Two runs side by side. Print it, or leave it last in a notebook's cell."""

    _data: dict[str, Any]

    @property
    def speedup(self) -> float:
        """The time before over the time after."""
        return float(self._data["speedup"])

    def to_dict(self) -> dict[str, Any]:
        """Every row, ready for JSON."""
        return deepcopy(self._data)

    def __repr__(self) -> str:
        return f"Diff(speedup={self.speedup:.4g})"

    def __str__(self) -> str:
        return diff_text(self._data)

    def _repr_html_(self) -> str:
        return diff_html(self._data)


def diff(before: ResultLike, after: ResultLike) -> Diff:
    """Two runs side by side, by cause, module, op and line.

    Each is a `Result`, its `to_dict()`, or a file of that as JSON. They may be of different
    programs, and on different chips.
    """
    return Diff(differences(_run_of(before, "before"), _run_of(after, "after")))


def _run_of(given: object, role: str) -> Run:
    if isinstance(result := getattr(given, "result", given), Result):  # as a validation has
        return result.to_dict() | {"profile": result.profile.to_dict()}
    if isinstance(given, Mapping):
        return checked_run(given, f"the dict given as {role}")
    if isinstance(given, str) and given.lstrip().startswith("{") and given.rstrip().endswith("}"):
        raise Error(f"{role} is JSON text; pass json.loads of it, or the path of its file")
    if isinstance(given, str | os.PathLike):
        return read_run(given)
    kind = type(given).__name__
    raise Error(f"diff takes a Result, its to_dict() or the path of its JSON, not {kind}")
