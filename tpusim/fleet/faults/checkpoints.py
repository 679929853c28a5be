"""Checkpoints, applied to the runs' histories: the work that they save, and the best interval.

A segment is the job's working time between two rollbacks. In each, the job works for an interval,
pauses for a checkpoint, and so on, until the fault takes whatever was not saved.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tpusim.fleet.faults.host_events import Floats
from tpusim.fleet.faults.job_timeline import History
from tpusim.fleet.faults.scenario import Scenario

_SLACK = 1e-6  # of a period, so that a checkpoint which ends with the fault survives rounding
_COARSE_POINTS, _FINE_POINTS, _FINE_SPAN = 40, 33, 2.5


class Work(NamedTuple):
    """What became of the time in which the job ran."""

    kept_seconds: float
    checkpoint_seconds: float
    rework_seconds: float


class Segments:
    def __init__(self, scenario: Scenario, history: History) -> None:
        self._scenario = scenario
        self._clock, self._work = np.array(history.clock_seconds), np.array(history.work_seconds)
        edges = np.array([0, *history.rollback_seconds, self._clock[-1]])
        self._starts, self._lengths = edges[:-1], np.diff(edges)
        worked = np.interp(edges, self._clock, self._work)
        self._before, self._whole = worked[:-1], np.diff(worked)
        self._wipes = np.array([*history.wipes, 0], bool)
        self.rollbacks = int(np.count_nonzero(self._lengths[:-1]))

    def work(self, steps: float) -> Work:
        """With a checkpoint after so many steps."""
        s = self._scenario
        interval = steps * s.step
        period = interval + s.pause_seconds
        saves = np.floor(self._lengths / period + _SLACK)
        saved = self._done(saves * period)
        tail = np.maximum(self._whole - saved, 0)
        unsaved = np.minimum(self._done(saves * period + interval) - saved, tail)
        kept = saved * (interval / period)
        kept[-1] += unsaved[-1]  # the run ends, and no fault takes it
        unsaved[-1] = 0
        useful = kept.sum() + unsaved.sum()
        if s.checkpoint == "memory" and self._wipes.any():
            kept = self._after_wipes(kept, interval, period)
        pauses = max(self._work[-1] - useful, 0)
        return Work(float(kept.sum()), float(pauses), float(useful - kept.sum()))

    def _after_wipes(self, kept: Floats, interval: float, period: float) -> Floats:
        """A wipe takes the job back to the last checkpoint that reached storage.

        They are copied there in the background, one at a time, so some are passed over.
        """
        copy_seconds = self._scenario.storage_seconds
        stride = max(math.ceil(copy_seconds / period), 1)
        in_time = np.floor((self._lengths - copy_seconds) / period + _SLACK)
        last_stored = np.where(in_time >= 1, 1 + (in_time - 1) // stride * stride, 0)
        stored = self._done(last_stored * period) * (interval / period)
        is_safe = last_stored > 0
        is_safe[-1] = True
        # What is only in memory lasts if a later copy reaches storage before the next wipe.
        deciding = np.flatnonzero(is_safe | self._wipes)
        following = np.searchsorted(deciding, np.arange(len(kept)), "right")
        lasts = ~self._wipes & is_safe[deciding[np.minimum(following, len(deciding) - 1)]]
        return np.where(lasts, kept, stored)

    def _done(self, seconds: Floats) -> Floats:
        """The work of each segment's first `seconds`, pauses counted as work."""
        ends = self._starts + np.minimum(seconds, self._lengths)
        done: Floats = np.interp(ends, self._clock, self._work) - self._before
        return done


def search(goodputs: Callable[[float], Floats], max_steps: float) -> tuple[float, list[float]]:
    """The best number of steps between checkpoints, and all that were tried.

    `goodputs` gives each run's. The peak is flat, so luck decides which point is the highest, and a
    smooth curve through those around it does better; unless the runs agree on that point, as they
    do when faults are regular.
    """

    def mean(steps: float) -> float:
        return float(goodputs(steps).mean())

    coarse = _whole_steps(1, max_steps, _COARSE_POINTS)
    middle = max(coarse, key=mean)
    fine = _whole_steps(middle / _FINE_SPAN, min(middle * _FINE_SPAN, max_steps), _FINE_POINTS)
    tried = sorted({*coarse, *fine})
    highest = max(tried, key=mean)
    if len(fine) < _FINE_POINTS // 2:
        return highest, tried
    curve = np.polynomial.Polynomial.fit(np.log(fine), list(map(mean, fine)), 4)
    between = _whole_steps(fine[0], fine[-1], 2000)
    smooth = between[np.argmax(curve(np.log(between)))]
    gain = goodputs(highest) - goodputs(smooth)
    # Twice the margin, since it is the luckiest of many.
    return highest if gain.mean() > 2 * (margin(gain) or 0) else smooth, tried


def margin(samples: Floats) -> float | None:
    """Half of the 95% confidence interval of the mean, by Student's t. One sample gives none."""
    if not (freedom := len(samples) - 1):
        return None
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1).
    angles = np.linspace(0, np.pi / 2, 4001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    t = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
    return float(t * samples.std(ddof=1) / math.sqrt(len(samples)))


def _whole_steps(least: float, most: float, count: int) -> list[float]:
    steps: list[float] = np.unique(np.geomspace(max(least, 1), most, count).round()).tolist()
    return steps
