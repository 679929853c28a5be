"""The two kinds of run: jobs that come and stay, and jobs that come, queue and leave."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tpusim.fleet.placement.cluster import SLACK, Floats, Indices
from tpusim.fleet.placement.idle_causes import CAUSES, stranded_shares, stranded_total
from tpusim.fleet.placement.policies import Scheduler
from tpusim.fleet.placement.resources import IO

# The causes of stranding are recomputed whenever its total has grown by this share.
_ATTRIBUTION_STEP = 0.01


@dataclass
class Log:
    """What became of each job, and the accelerators that were stranded: on average, if timed."""

    nodes: Indices  # -1 for a job that never started
    start_seconds: Floats
    finish_seconds: Floats
    stranded: Floats = field(default_factory=lambda: np.zeros(len(CAUSES)))
    # After each event: when it was, the accelerators allocated and stranded, and the jobs waiting.
    states: list[tuple[float, float, float, int]] = field(default_factory=list)


def _blank_log(jobs: int) -> Log:
    return Log(np.full(jobs, -1), np.full(jobs, np.nan), np.full(jobs, np.nan))


def run_filling(scheduler: Scheduler) -> Log:
    """Offer each job once. The accelerators asked for so far stand in for time."""
    cluster = scheduler.cluster
    log, waiting = _blank_log(len(cluster.jobs)), np.zeros(len(cluster.asked), np.intp)
    asked, allocated, wanted, stranded, refused = 0.0, 0.0, 0.0, 0.0, 0
    for number, job in enumerate(cluster.jobs):
        asked += job.accelerators
        if assigned := scheduler.start(number):
            log.nodes[number] = assigned[0]
            allocated += job.accelerators
        else:
            refused += 1
            if cluster.could_fit(kind := cluster.kind_of[number]):
                waiting[kind] += 1
                wanted += job.accelerators
        stranded = stranded_total(cluster, allocated, wanted)
        log.states.append((asked, allocated, stranded, refused))
    if stranded:
        log.stranded = stranded * stranded_shares(cluster, waiting)
    return log


@dataclass(slots=True)
class _Running:
    devices: Indices
    finish_seconds: float
    speed: float = 1.0


class TimedRun:
    """Jobs come in order. The oldest that fits starts, so a small one may pass a large one."""

    def __init__(self, scheduler: Scheduler, arrival_seconds: list[float]) -> None:
        self._scheduler, self._cluster = scheduler, scheduler.cluster
        self._arrivals = deque(enumerate(arrival_seconds))
        self._log = _blank_log(len(arrival_seconds))
        self._now = arrival_seconds[0]
        self._finishes: list[tuple[float, int]] = []  # a heap, with entries that are out of date
        self._running: dict[int, _Running] = {}
        self._readers: dict[int, set[int]] = {}  # by node, the jobs that use its I/O
        self._saturated: set[int] = set()
        self._uses_io = self._cluster.demand[IO].sum(0) > 0
        self._queues: dict[int, deque[int]] = {}  # by kind
        self._waiting = np.zeros(len(self._cluster.asked), np.intp)
        self._oldest = np.zeros(len(self._cluster.asked), np.intp)
        self._queued = 0
        self._allocated = self._wanted = 0.0  # accelerators, of running and of waiting jobs
        self._attributed = self._unattributed = 0.0  # stranded accelerator-seconds
        self._cause_shares = np.zeros(len(CAUSES))

    def run(self) -> Log:
        first = self._now
        while self._arrivals or self._running:
            arrival = self._arrivals[0][1] if self._arrivals else math.inf
            finish = self._next_finish()
            self._advance(min(arrival, finish))
            if finish <= arrival:
                freed = set()
                while self._next_finish() <= self._now:
                    freed.add(self._finish(heapq.heappop(self._finishes)[1]))
                for node in freed:
                    self._share_io(node)
                self._serve_queue(np.array(sorted(freed)))
            else:
                self._arrive(self._arrivals.popleft()[0])
            self._log.states.append((self._now, self._allocated, self._stranded(), self._queued))
        if self._attributed:
            self._log.stranded += self._unattributed * self._cause_shares
            self._log.stranded /= self._now - first
        return self._log

    def _next_finish(self) -> float:
        while self._finishes:
            seconds, job = self._finishes[0]
            if job in self._running and self._running[job].finish_seconds == seconds:
                return seconds
            heapq.heappop(self._finishes)
        return math.inf

    def _stranded(self) -> float:
        return stranded_total(self._cluster, self._allocated, self._wanted)

    def _advance(self, seconds: float) -> None:
        self._unattributed += (added := self._stranded() * (seconds - self._now))
        self._now = seconds
        if added and self._unattributed > _ATTRIBUTION_STEP * self._attributed:
            self._cause_shares = stranded_shares(self._cluster, self._waiting)
            self._log.stranded += self._unattributed * self._cause_shares
            self._attributed, self._unattributed = self._attributed + self._unattributed, 0

    def _arrive(self, job: int) -> None:
        kind = self._cluster.kind_of[job]
        if not self._start(job) and self._cluster.could_fit(kind):
            self._queues.setdefault(kind, deque()).append(job)
            self._count(kind, 1)

    def _count(self, kind: int, change: int) -> None:
        self._waiting[kind] += change
        self._queued += change
        self._wanted += change * float(self._cluster.asked[kind])
        if self._waiting[kind]:
            self._oldest[kind] = self._queues[kind][0]

    def _serve_queue(self, freed: Indices) -> None:
        kinds = np.flatnonzero(self._waiting) if self._queued else freed[:0]
        while len(kinds := kinds[self._cluster.fits(kinds, freed[:, None]).any(0)]):
            kind = int(kinds[self._oldest[kinds].argmin()])
            if started := self._start(self._queues[kind][0]):
                self._queues[kind].popleft()
                self._count(kind, -1)
            if not started or not self._waiting[kind]:
                kinds = kinds[kinds != kind]

    def _start(self, job: int) -> bool:
        if not (assigned := self._scheduler.start(job)):
            return False
        (node, devices), asks = assigned, self._cluster.jobs[job]
        self._log.nodes[job], self._log.start_seconds[job] = node, self._now
        self._allocated += asks.accelerators
        self._running[job] = _Running(devices, self._now + (asks.duration_seconds or 0))
        heapq.heappush(self._finishes, (self._running[job].finish_seconds, job))
        if self._uses_io[self._cluster.kind_of[job]]:
            self._readers.setdefault(node, set()).add(job)
            self._share_io(node)
        return True

    def _finish(self, job: int) -> int:
        node = int(self._log.nodes[job])
        self._cluster.release(self._cluster.kind_of[job], node, self._running.pop(job).devices)
        self._readers.get(node, set()).discard(job)
        self._allocated -= self._cluster.jobs[job].accelerators
        self._log.finish_seconds[job] = self._now
        return node

    def _share_io(self, node: int) -> None:
        """Set the speed of the node's jobs, and so when they finish."""
        cluster = self._cluster
        if cluster.free[IO, node].min() < -SLACK:
            self._saturated.add(node)
        elif node in self._saturated:
            self._saturated.remove(node)
        else:
            return
        jobs = sorted(self._readers[node])
        demands = cluster.demand[IO][:, [cluster.kind_of[job] for job in jobs]]
        shares = map(_fair_speeds, demands.tolist(), cluster.capacity[IO, node].tolist())
        for job, speed in zip(jobs, map(min, *shares), strict=True):
            if speed != (run := self._running[job]).speed:
                work_seconds = (run.finish_seconds - self._now) * run.speed
                run.finish_seconds, run.speed = self._now + work_seconds / speed, speed
                heapq.heappush(self._finishes, (run.finish_seconds, job))


def _fair_speeds(demands: list[float], capacity: float) -> list[float]:
    """The share of its demand that each gets, under max-min fairness."""
    for served, demand in enumerate(sorted(demands)):
        level = capacity / (len(demands) - served)
        if demand > level * (1 + SLACK):
            return [level / each if each > level else 1.0 for each in demands]
        capacity -= demand
    return [1.0] * len(demands)
