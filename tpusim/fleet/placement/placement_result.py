"""`Placement`: the figures of a run, and how they are worked out from its log."""

from copy import deepcopy
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpusim.fleet.placement.cluster import Cluster, Floats
from tpusim.fleet.placement.idle_causes import CAUSES
from tpusim.fleet.placement.resources import ACCELERATORS, RESOURCES, Job
from tpusim.fleet.placement.simulation import Log
from tpusim.report import placement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
HOURS_PER_YEAR = 8760
_TIMELINE_POINTS = 200


class Assignment(NamedTuple):
    """What became of a job. Times count from the first arrival; what never happened is None."""

    job: Job
    node: int | None  # its position in the list of nodes
    start_seconds: float | None
    finish_seconds: float | None


@dataclass(frozen=True, repr=False)
class Placement:
    """If jobs leave, amounts are means over the run. If they stay, they are as at its end."""

    settings: dict[str, Any]
    nodes: int
    accelerators: int
    jobs: int
    unplaced_jobs: int
    oversized_jobs: int  # those of the unplaced that no node could take, even when empty
    allocation: float  # the share of the accelerators that jobs hold
    allocation_by_resource: dict[str, float]  # oversubscribed I/O can pass 1
    stranded_accelerators: dict[str, float]  # idle, and wanted by waiting jobs; by cause
    stalled_accelerators: float  # held, but waiting for I/O
    waste_dollars_per_year: float  # of the stranded and the stalled
    timeline: dict[str, list[float]]
    notes: list[str]  # what the files hold that was ignored
    assignments: list[Assignment]
    # Only where jobs leave:
    makespan_seconds: float | None = None
    waste_dollars: float | None = None
    waiting_seconds: dict[str, float] | None = None  # mean, median, p95 and max
    completion_seconds: dict[str, float] | None = None  # from arrival to finish
    stretch: dict[str, float] | None = None  # running time over duration

    def to_dict(self) -> dict[str, Any]:
        """Everything but `assignments`, ready for JSON."""
        names = (field.name for field in fields(self) if field.name != "assignments")
        return {"format": FORMAT} | {name: deepcopy(getattr(self, name)) for name in names}

    def plot(self) -> "Figure":
        """The accelerators and the queue through the run, and the waste by its cause."""
        return placement.figure(self.to_dict())

    def __repr__(self) -> str:
        return placement.text(self.to_dict())

    def _headline(self) -> dict[str, float]:
        return placement.headline(self.to_dict())


def summarise(
    settings: dict[str, Any],
    cluster: Cluster,
    log: Log,
    arrivals: list[float] | None,
    notes: list[str],
) -> Placement:
    placed, kinds = log.nodes >= 0, np.array(cluster.kind_of)
    held, stalled = np.ones(placed.sum()), 0.0  # the share of the run for which each job is there
    times: dict[str, Any] = {}
    if arrivals is not None:
        span = log.states[-1][0]
        came, start, finish = (
            np.array(x)[placed] for x in (arrivals, log.start_seconds, log.finish_seconds)
        )
        durations = np.array([job.duration_seconds for job in cluster.jobs], float)[placed]
        extra = np.maximum(finish - (start + durations), 0)
        held = (finish - start) / (span or 1)
        stalled = float((cluster.asked[kinds[placed]] * extra).sum() / (span or 1))
        times = {
            "makespan_seconds": float(span),
            "waiting_seconds": _spread(start - came),
            "completion_seconds": _spread(finish - came),
            "stretch": _spread(1 + extra / np.where(durations > 0, durations, 1)),
        }
    dollars_per_hour = float(log.stranded.sum() + stalled) * settings["dollars_per_hour"]
    if times:
        times["waste_dollars"] = dollars_per_hour * times["makespan_seconds"] / 3600
    totals = cluster.capacity.sum(1)
    shares = (cluster.demand[:, kinds[placed]] * held).sum(1) / np.where(totals > 0, totals, 1)
    shares = shares.round(12).tolist()
    return Placement(
        settings=settings,
        nodes=len(cluster.devices),
        accelerators=cluster.accelerators,
        jobs=len(kinds),
        unplaced_jobs=int((~placed).sum()),
        oversized_jobs=sum(not cluster.could_fit(kind) for kind in kinds[~placed].tolist()),
        allocation=shares[ACCELERATORS],
        allocation_by_resource={RESOURCES[row]: shares[row] for row in np.flatnonzero(totals)},
        stranded_accelerators=dict(zip(CAUSES, log.stranded.tolist(), strict=True)),
        stalled_accelerators=stalled,
        waste_dollars_per_year=dollars_per_hour * HOURS_PER_YEAR,
        timeline=_timeline(log, "seconds" if times else "accelerators_asked"),
        notes=notes,
        assignments=_assignments(cluster, log),
        **times,
    )


def _spread(values: Floats) -> dict[str, float] | None:
    if not len(values):
        return None
    median, p95, most = np.percentile(values, [50, 95, 100]).tolist()
    return {"mean": float(values.mean()), "median": median, "p95": p95, "max": most}


def _timeline(log: Log, axis: str) -> dict[str, list[float]]:
    """The state at evenly spaced moments."""
    states = np.array([(0, 0, 0, 0), *log.states], float)
    moments = np.linspace(0, states[-1, 0], _TIMELINE_POINTS)
    samples = np.maximum(states[np.searchsorted(states[:, 0], moments, "right") - 1], 0)
    samples[:, 0] = moments
    names = (axis, "allocated", "stranded", "waiting_jobs")
    return dict(zip(names, samples.round(6).T.tolist(), strict=True))


def _assignments(cluster: Cluster, log: Log) -> list[Assignment]:
    nodes = [node if node >= 0 else None for node in log.nodes.tolist()]
    starts, finishes = (
        np.where(np.isnan(times), np.array(None), times).tolist()
        for times in (log.start_seconds, log.finish_seconds)
    )
    return list(map(Assignment, cluster.jobs, nodes, starts, finishes))
