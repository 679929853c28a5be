"""`goodput`: simulates the runs, finds the best checkpoint interval, and sums them up."""

import inspect
import math
import os
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tpusim.errors import Error
from tpusim.fleet.faults.checkpoints import Segments, margin, search
from tpusim.fleet.faults.fault_traces import read_trace
from tpusim.fleet.faults.host_events import Episodes, Floats, events_of, require_within_limits
from tpusim.fleet.faults.job_timeline import History, simulate
from tpusim.fleet.faults.scenario import DAY_SECONDS, Scenario
from tpusim.io.json_values import to_json
from tpusim.report import goodput as views

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1

_DEFAULT_DAYS = 30.0
_FEW_ROLLBACKS = 30


@dataclass(frozen=True, repr=False, kw_only=True)
class Goodput:
    """Means over the runs. `goodput` and the shares in `lost` add up to 1."""

    goodput: float  # the share of the time that went into steps that were kept
    confidence_interval: tuple[float, float] | None  # 95%; one run gives none
    lost: dict[str, float]
    goodput_with_spares: float  # as a share of the time of all chips
    steps_per_day: float
    interval_seconds: float  # of work between checkpoints, in whole steps
    best_interval_seconds: float
    best_goodput: float
    interruptions_per_1000_chip_hours: float
    interruptions_per_day: float
    interrupted_day_share: float  # of the days, those with an interruption
    faults_per_day: float  # of hosts, spares included
    usable_share: float  # of all chips, those that make whole healthy slices
    run_goodputs: list[float]
    curve: list[tuple[float, float]]  # each interval that was tried, and its goodput
    notes: list[str]
    settings: dict[str, Any]  # with the defaults filled in
    _first_interruption_seconds: list[float] = field(compare=False)  # those of the first run

    def to_dict(self) -> dict[str, Any]:
        public = [each.name for each in fields(self) if each.compare]
        return {"format": FORMAT, **{name: to_json(getattr(self, name)) for name in public}}

    def plot(self) -> "Figure":
        """Where the time went, goodput over the checkpoint interval, and when faults struck."""
        return views.figure(self.to_dict(), self._first_interruption_seconds)

    def __repr__(self) -> str:
        return views.text(self.to_dict())

    def _headline(self) -> dict[str, float | None]:
        return views.headline(self.to_dict())


def goodput(step: object = 1.0, **settings: object) -> Goodput:
    """Simulate a long job under faults, and find how much of its time goes into kept steps.

    `step` is the time of a step: seconds, or any result with `.seconds`. `chips` is required.
    docs/goodput.md and `tpusim fleet goodput --help` explain the other settings.
    """
    scenario = Scenario.of({"step": step, **settings})
    trace = None if scenario.trace is None else read_trace(scenario.trace)
    scenario = _completed(scenario, trace)
    require_within_limits(scenario, trace)
    runs = range(scenario.runs)
    histories = [simulate(scenario, events_of(scenario, trace, run)) for run in runs]
    return _summary(scenario, trace, histories)


goodput.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        each.replace(kind=each.POSITIONAL_OR_KEYWORD if name == "step" else each.KEYWORD_ONLY)
        for name, each in inspect.signature(Scenario).parameters.items()
    ],
    return_annotation=Goodput,
)


def _completed(s: Scenario, trace: Episodes | None) -> Scenario:
    """The scenario with its length, once it fits the trace."""
    if trace and (named := int(trace.hosts.max()) + 1) > (s.trace_hosts or s.all_hosts):
        have = "trace_hosts is" if s.trace_hosts else "the job and its spares have only"
        raise Error(
            f"the trace names {named:,} hosts, but {have} {s.trace_hosts or s.all_hosts:,}; set "
            "trace_hosts to the number that it watched, with those that never failed"
        )
    if s.days is None:
        s = replace(s, days=_days_to(trace.last_seconds) if trace else _DEFAULT_DAYS)
    if s.step > s.seconds:
        raise Error(f"a step of {s.step:g} s does not fit in {s.days:g} days; give more days")
    return s


def _days_to(seconds: float) -> float:
    """Rounded up, so that a fault at the very end still falls in the run."""
    days = seconds / DAY_SECONDS
    return days if days * DAY_SECONDS >= seconds else math.nextafter(days, math.inf)


def _summary(s: Scenario, trace: Episodes | None, histories: list[History]) -> Goodput:
    segments = [Segments(s, history) for history in histories]

    @cache
    def shares(steps: float) -> Floats:
        """A row for each part of `Work`, and a column for each run."""
        table: Floats = np.array([each.work(steps) for each in segments]).T / s.seconds
        return table

    best, tried = search(lambda steps: shares(steps)[0], s.seconds // s.step)
    steps = best if s.interval_seconds is None else max(round(s.interval_seconds / s.step), 1)
    goodputs, (mean, pauses, rework) = shares(steps)[0], shares(steps).mean(axis=1).tolist()
    best = max(best, steps, key=lambda each: shares(each)[0].mean())
    half = margin(goodputs)
    all_seconds, all_days = s.runs * s.seconds, s.runs * s.days
    stopped = {
        cause: sum(history.lost_seconds[cause] for history in histories) / all_seconds
        for cause in histories[0].lost_seconds
    }
    interrupted = [history.interruption_seconds for history in histories]
    interrupted_days = sum(
        len({x // DAY_SECONDS for x in run if x < s.seconds}) for run in interrupted
    )
    per_day = sum(map(len, interrupted)) / all_days
    slices = sum(history.slice_seconds for history in histories) / all_seconds
    return Goodput(
        goodput=mean,
        confidence_interval=None if half is None else (max(mean - half, 0), min(mean + half, 1)),
        lost={"checkpoints": pauses, "rework": rework, **stopped},
        goodput_with_spares=mean * s.chips / s.all_chips,
        steps_per_day=mean * DAY_SECONDS / s.step,
        interval_seconds=steps * s.step,
        best_interval_seconds=best * s.step,
        best_goodput=float(shares(best)[0].mean()),
        interruptions_per_1000_chip_hours=1000 * per_day / (24 * s.chips),
        interruptions_per_day=per_day,
        interrupted_day_share=interrupted_days / (s.runs * math.ceil(s.days)),
        faults_per_day=sum(history.faults for history in histories) / all_days,
        usable_share=slices * s.slice_chips / s.all_chips,
        run_goodputs=goodputs.tolist(),
        curve=[(x * s.step, float(shares(x)[0].mean())) for x in sorted({*tried, best, steps})],
        notes=_notes(s, trace, sum(each.rollbacks for each in segments)),
        settings=_settings(s, trace),
        _first_interruption_seconds=interrupted[0].tolist(),
    )


def _notes(s: Scenario, trace: Episodes | None, rollbacks: int) -> list[str]:
    unused = {
        "repair_seconds": s.spare_chips is None and "spare_chips",
        "storage_bytes_per_second": not s.checkpoint_bytes and "checkpoint_bytes",
        "memory_bytes_per_second": not s.checkpoint_bytes and "checkpoint_bytes",
        "replicas": s.groups == 1 and s.spare_chips is None and "recovery by replica",
        "offender_factor": not s.offender_share and "offender_share",
        "hosts_per_rack": not s.faults_per_rack_day and "faults_per_rack_day",
        "straggler_slowdown": not s.stragglers_per_host_day and "stragglers_per_host_day",
        "straggler_seconds": not s.stragglers_per_host_day and "stragglers_per_host_day",
        "stall_seconds": s.recovery != "replica" and "recovery by replica",
    }
    notes = [
        f"{name} changes nothing without {missing}."
        for name, missing in unused.items()
        if missing and getattr(s, name) != getattr(Scenario, name)
    ]
    if rollbacks < _FEW_ROLLBACKS:
        notes.append(
            f"The job went back to a checkpoint under {_FEW_ROLLBACKS} times in all the runs, too "
            "seldom to fix the best interval."
        )
    if trace and trace.last_seconds < 0.9 * s.seconds:
        notes.append(f"The trace covers only {trace.last_seconds / s.seconds:.0%} of a run.")
    if trace and (endless := np.isnan(trace.length_seconds).sum()):
        notes.append(f"The trace gives no end for {endless:,} faults: see repair_seconds.")
    if trace and s.runs > 1 and not (s.faults_per_host_day or s.faults_per_rack_day):
        notes.append("Every run replays one trace, so the 95% interval leaves out its luck.")
    if trace and s.trace_hosts is None:
        notes.append(f"The trace is taken to have watched {s.all_hosts:,} hosts: see trace_hosts.")
    return notes


def _settings(s: Scenario, trace: Episodes | None) -> dict[str, object]:
    settings = {each.name: getattr(s, each.name) for each in fields(s)}
    if trace:
        is_file = isinstance(s.trace, str | os.PathLike)
        settings["trace"] = os.fspath(s.trace) if is_file else f"{len(trace.hosts):,} faults"
    return settings
