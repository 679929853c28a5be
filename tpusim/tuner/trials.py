"""What a sweep finds: trials, and their ranking."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np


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
    # Alike for trials that trace to the same kernels.
    _digest: str | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {f.name: plain(getattr(self, f.name)) for f in fields(self) if f.compare}


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Fastest first, and of two as fast, the one in less VMEM. Those that cannot run come last."""
    return sorted(trials, key=lambda trial: (trial.seconds or math.inf, trial.vmem_bytes or 0))


def by_setting(trials: Iterable[Trial]) -> list[list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(key_of(trial.setting), []).append(trial)
    return list(groups.values())


def key_of(value: Any) -> str:
    return json.dumps(plain(value), sort_keys=True)


def plain(value: Any) -> Any:
    """A value as JSON can hold it, and the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))


def assignments(values: Mapping[str, Any]) -> str:
    """Such as `bm=256 bk=512`."""
    return " ".join(f"{name}={label(value)}" for name, value in values.items())


def label(value: Any) -> str:
    is_round = isinstance(value, float) and float(f"{value:g}") == value
    return f"{value:g}" if is_round else str(plain(value))
