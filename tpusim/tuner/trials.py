"""A sweep's trials, and their ranking."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from tpusim.io.json_values import json_key, to_json

Params = dict[str, object]  # a value for each of a program's keywords


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One choice of keywords on one setting. If it cannot run, `error` says why."""

    params: dict[str, Any] = field(default_factory=dict)  # the program's keywords
    setting: dict[str, Any] = field(default_factory=dict)  # whatever else the sweep ranges over
    cycles: int | None = None
    seconds: float | None = None
    utilization: float | None = None
    vmem_bytes: int | None = None
    bound: str | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()  # as `Result.warnings`
    # Alike for trials that trace to the same kernels.
    _digest: str | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {f.name: to_json(getattr(self, f.name)) for f in fields(self) if f.compare}


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Fastest first, and of two as fast, the one in less VMEM. Those that cannot run come last."""
    return sorted(trials, key=lambda trial: (trial.seconds or math.inf, trial.vmem_bytes or 0))


def by_setting(trials: Iterable[Trial]) -> list[list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(json_key(trial.setting), []).append(trial)
    return list(groups.values())
