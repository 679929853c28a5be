"""One run, event by event: when the job hangs, waits, restarts and works, and how fast.

Checkpoints change none of that, only how much of the work is kept. So they are applied to the run's
`History` afterwards, and every interval is judged on the same faults.
"""

from array import array
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import groupby
from operator import itemgetter

from tpusim.fleet.faults.host_events import FAULT, REPAIR, SLOWING, Event
from tpusim.fleet.faults.pool import UNOWNED, Pool
from tpusim.fleet.faults.scenario import Scenario


class History:
    """The job's clock runs only while it works. Work is in seconds at its full speed."""

    def __init__(self) -> None:
        self.clock_seconds = array("d", [0])
        self.work_seconds = array("d", [0])  # done by each of those times
        self.rollback_seconds = array("d")  # on the clock, when no group was left running
        self.wipes = array("b")  # whether each took the checkpoint in memory too
        self.interruption_seconds = array("d")  # since the run began
        self.lost_seconds = dict.fromkeys(("detection", "restart", "repair", "stragglers"), 0.0)
        self.slice_seconds = 0.0  # whole healthy slices, spares included, summed over time
        self.faults = 0


def simulate(scenario: Scenario, events: Iterable[Event]) -> History:
    job = _Job(scenario)
    for seconds, simultaneous in groupby(events, itemgetter(0)):
        job.advance(seconds)
        job.apply(list(simultaneous))
    job.advance(scenario.seconds)
    return job.history


class _Job:
    """Each of its groups is running, restarting, or waiting in the pool for blocks."""

    def __init__(self, scenario: Scenario) -> None:
        self.history = History()
        self._scenario, self._pool, self._groups = scenario, Pool(scenario), scenario.groups
        self._running = set(range(self._groups))
        self._restarting: dict[int, float] = {}  # when each will run
        self._timers: list[tuple[float, int]] = []  # the same, and those that a fault cut short
        self._slow: dict[int, int] = {}  # open slow episodes, by host
        self._now = self._noticed = self._hung_until = self._stalled_until = 0.0
        self._is_wiped = False

    def advance(self, seconds: float) -> None:
        self.history.slice_seconds += (seconds - self._now) * self._pool.healthy_slices
        timers = self._timers
        while timers and timers[0][0] <= seconds:
            due, group = heappop(timers)
            if self._restarting.get(group) == due:
                self._spend(due)
                del self._restarting[group]
                self._running.add(group)
                self._is_wiped = False
        self._spend(seconds)

    def apply(self, events: list[Event]) -> None:
        """The events of one instant."""
        pool, affected = self._pool, {}
        for _, kind, host in events:
            # Before any block is reassigned, so that two hosts of one block both count.
            if kind == FAULT and (group := pool.owner(host)) != UNOWNED:
                affected[host] = group
        for _, kind, host in events:
            if kind == FAULT:
                self.history.faults += 1
                pool.fail(host)
            elif kind == REPAIR:
                pool.repair(host)
            elif episodes := self._slow.pop(host, 0) + (1 if kind == SLOWING else -1):
                self._slow[host] = episodes
        if affected:
            self._interrupt(set(affected.values()), len(affected))
        if pool.waiting:
            for group in pool.refill():
                self._restart(group)

    def _interrupt(self, groups: set[int], hosts: int) -> None:
        s, history, now = self._scenario, self.history, self._now
        stopped = groups & self._running
        self._running -= stopped
        cut_short = [self._restarting.pop(group) for group in groups if group in self._restarting]
        if stopped or cut_short:
            history.interruption_seconds.append(now)
            if now >= self._noticed:  # otherwise it is found along with the one before
                self._noticed = now + s.detection_seconds
            if stopped or not self._running:
                self._hung_until = self._noticed
        if not self._running:
            history.rollback_seconds.append(history.clock_seconds[-1])
            history.wipes.append(hosts > 1)
            self._is_wiped |= hosts > 1
            self._stalled_until = now
        elif stopped:
            self._stalled_until = self._noticed + s.stall_seconds

    def _restart(self, group: int) -> None:
        s = self._scenario
        from_memory = self._running or (s.checkpoint == "memory" and not self._is_wiped)
        read_seconds = s.memory_seconds * self._groups if from_memory else s.storage_seconds
        due = max(self._now, self._noticed) + s.restart_seconds + read_seconds
        self._restarting[group] = due
        heappush(self._timers, (due, group))

    def _spend(self, until: float) -> None:
        """Attribute the time up to `until`, in which no group changes state, to its causes."""
        history, lost, now = self.history, self.history.lost_seconds, self._now
        self._now = until
        if now < self._hung_until:
            lost["detection"] += min(self._hung_until, until) - now
            now = self._hung_until
        if now >= until:
            return
        if self._pool.waiting:
            lost["repair"] += (until - now) * len(self._pool.waiting) / self._groups
        if self._restarting:
            lost["restart"] += (until - now) * len(self._restarting) / self._groups
        share = len(self._running) / self._groups
        if now < self._stalled_until:
            lost["restart"] += (min(self._stalled_until, until) - now) * share
            now = self._stalled_until
        if not share or now >= until:
            return
        work = (until - now) * share
        if self._slow and any(self._pool.owner(host) in self._running for host in self._slow):
            lost["stragglers"] += work - work / self._scenario.straggler_slowdown
            work /= self._scenario.straggler_slowdown
        history.clock_seconds.append(history.clock_seconds[-1] + until - now)
        history.work_seconds.append(history.work_seconds[-1] + work)
