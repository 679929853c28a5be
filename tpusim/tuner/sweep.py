"""Drives a search on each setting: from the record where it can, and on the workers otherwise."""

import math
from bisect import bisect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from tpusim.errors import Error
from tpusim.io.json_values import json_key
from tpusim.report.text import assignments
from tpusim.runtime.compiled import Argument
from tpusim.tuner.record_file import Record
from tpusim.tuner.search import Point, search
from tpusim.tuner.search_space import Space, is_tile_keyword
from tpusim.tuner.sweep_axes import Setting
from tpusim.tuner.trials import Params, Trial, ranked
from tpusim.tuner.workers import Workers

MAX_TRIALS = 1_000_000


class WantsValues(Trial):
    """What a runner returns if the timing depends on arrays that it was not given."""


# Takes a program, its keywords, a chip, the arguments, and their values if those are loaded.
Runner = Callable[..., Trial]
Job = tuple[Setting, Params]
Progress = Callable[[int, int, int], None]  # trials finished, in all, and taken from the record


@dataclass(eq=False)
class Plan:
    """The search on one setting."""

    setting: Setting
    space: Space
    is_default: bool
    own_sizes: Mapping[str, int] = field(default_factory=dict)
    trials: dict[Point, Trial] = field(default_factory=dict)
    seconds: dict[Point, float] = field(default_factory=dict)

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.space.values()))

    def params(self, point: Point) -> Params:
        return {name: self.space[name][at] for name, at in zip(self.space, point, strict=True)}

    @property
    def start(self) -> Point | None:
        """The point of the program's own sizes, if they are all known."""
        if not self.own_sizes or not self.space.keys() <= self.own_sizes.keys():
            return None
        places = (bisect(values, self.own_sizes[name]) for name, values in self.space.items())
        return tuple(max(place - 1, 0) for place in places)

    def is_hopeless(self, point: Point) -> bool:
        """Whether tiles that are no larger have overflowed VMEM."""
        grows = [is_tile_keyword(x) and {*map(type, self.space[x])} == {int} for x in self.space]
        return any(
            all(a <= b if more else a == b for a, b, more in zip(other, point, grows, strict=True))
            for other, trial in self.trials.items()
            if trial.error and " of VMEM and the limit is " in trial.error
        )

    def ranking(self, budget: int | None) -> list[Trial]:
        """Every trial of a user's space; of a default space, one for each distinct kernel.

        Those that cannot run are listed as far as the budget has room.
        """
        distinct: dict[str | Point, Trial] = {}
        for point, trial in sorted(self.trials.items()):
            distinct.setdefault((self.is_default and trial._digest) or point, trial)
        return ranked(distinct.values())[:budget]


class Sweep:
    def __init__(self, runner: Runner, workers: Workers, record: Record) -> None:
        self._runner, self._workers, self._record = runner, workers, record
        self._values: dict[int, list[Argument]] = {}  # by the id of the inputs that needed them

    def run(self, plans: list[Plan], budget: int | None, seed: int, progress: Progress) -> None:
        total, finished, resumed = count_trials(plans, budget), 0, 0
        self._check_record(plans)
        searches = {
            plan: search(plan.lengths, plan.seconds, budget, seed, plan.start, plan.is_hopeless)
            for plan in plans
        }
        while batch := [(plan, point) for plan in plans for point in next(searches[plan], [])]:
            jobs = [(plan.setting, plan.params(point)) for plan, point in batch]
            with closing(self.trials(jobs)) as trials:
                for number, trial, is_resumed in trials:
                    plan, point = batch[number]
                    plan.trials[point] = trial
                    if trial.error is None or math.prod(plan.lengths) <= (budget or math.inf):
                        finished, resumed = finished + 1, resumed + is_resumed
                    progress(finished, total, resumed)
            for plan, point in batch:
                plan.seconds[point] = plan.trials[point].seconds or math.inf

    def trials(self, jobs: list[Job]) -> Generator[tuple[int, Trial, bool], None, None]:
        """Each job's number, its trial, and whether the record had it, as they finish."""
        new = {}
        for number, (setting, params) in enumerate(jobs):
            if trial := self._record.find(setting.labels, params):
                yield number, replace(trial, params=params, setting=setting.labels), True
            else:
                new[number] = setting, params
        for number, trial in self._simulate(new):
            self._record.add(trial)
            yield number, trial, False

    def _simulate(self, jobs: dict[int, Job]) -> Iterator[tuple[int, Trial]]:
        """Arrays are loaded and sent only once a trial has asked for them."""
        again = {}
        tasks = ((number, self._task(*job)) for number, job in jobs.items())
        for number, trial in self._workers.run(tasks):
            setting, params = jobs[number]
            if isinstance(trial, WantsValues) and setting.inputs.load:
                if id(setting.inputs) not in self._values:
                    self._values[id(setting.inputs)] = setting.inputs.load()
                again[number] = setting, params
            else:
                plain = Trial(**vars(trial))  # and not a `WantsValues`
                yield number, replace(plain, params=params, setting=setting.labels)
        if again:
            yield from self._simulate(again)

    def _task(self, setting: Setting, params: Params) -> Callable[[], Trial]:
        arrays = setting.inputs.arguments, self._values.get(id(setting.inputs))
        program, keywords = self._workers.program, self._workers.serialize(params)
        return partial(self._runner, program, keywords, setting.chip, *arrays)

    def _check_record(self, plans: list[Plan]) -> None:
        """No header can say whether the program or its data has changed, so run a trial again."""
        if self._record.path is None:
            return
        for name, values in plans[0].space.items():
            if len(set(map(json_key, values))) < len(values):
                raise Error(f"two values of {name} print alike, so no record can tell them apart")
        for old in ranked(self._record.trials.values()):
            for plan in (plan for plan in plans if plan.setting.labels == old.setting):
                given = {(n, json_key(x)): x for n, values in plan.space.items() for x in values}
                params = {n: given.get((n, json_key(x)), x) for n, x in old.params.items()}
                ((_, new),) = self._simulate({0: (plan.setting, params)})
                if (new.cycles, new.vmem_bytes) != (old.cycles, old.vmem_bytes):
                    change = f"{assignments(old.params) or 'a trial'} now gives another result"
                    if new._digest != old._digest:
                        raise self._record.refusal(f"{change}, so the program has changed")
                    self._record.start_again(f"is out of date, as {change}")
                return


def count_trials(plans: list[Plan], budget: int | None) -> int:
    sizes = [math.prod(plan.lengths) for plan in plans]
    total = sum(min(size, budget or size) for size in sizes)
    if total > MAX_TRIALS:
        raise Error(f"the sweep has {total:,} trials and the most is {MAX_TRIALS:,}; set a budget")
    return total
