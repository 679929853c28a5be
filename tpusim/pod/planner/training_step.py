"""A whole training step: every stage's passes, in the one-forward-one-backward (1F1B) order."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.pod.fabric import Fabric
from tpusim.pod.planner.microbatch import FROM_HOST, TO_HOST, Pass, Passes, Way, least_work
from tpusim.pod.planner.optimizer_programs import STATE_BYTES, updating_seconds
from tpusim.pod.planner.parallelism import Layout
from tpusim.pod.planner.remat_policies import OPTIMIZER
from tpusim.pod.sharded.step_schedule import total_bytes
from tpusim.pod.task_timeline import Task, starts_and_ends
from tpusim.report.spans import COMPUTE, Span

MAX_PASSES = 2**16
MAX_SPANS = 100_000


class _PassId(NamedTuple):
    stage: int
    microbatch: int
    backward: bool

    @property
    def name(self) -> str:
        return f"{'backward' if self.backward else 'forward'} {self.microbatch}"


class _Update(NamedTuple):
    seconds: float
    computing: float
    streaming: float


class Training:
    """Each pass is three tasks: up to its handover, the send to the next stage, and the rest."""

    def __init__(self, layout: Layout) -> None:
        stages, count = layout.stages(), layout.microbatches
        if (total := 2 * len(stages) * count) > MAX_PASSES:
            raise Error(
                f"the step has {total:,} passes through stages, and the limit is {MAX_PASSES:,}; "
                "use a smaller batch or a larger microbatch"
            )
        self.fabric = Fabric(layout.job.slice, layout.mesh)
        passes = Passes(layout, self.fabric)
        self._passes: dict[_PassId, Pass] = {}
        for stage, layers in enumerate(stages):
            for turn in _schedule(stage, len(stages), count):
                syncs = turn.microbatch == count - 1 and layout.mesh["data"] > 1
                way = Way(True, turn.microbatch > 0, syncs) if turn.backward else Way()
                self._passes[turn] = passes.get(layers, way)
        self._updates = [_update(layout, layout.held(layers)) for layers in stages]
        self._starts, self._ends = starts_and_ends(
            self._tasks(layout, total_bytes([stages[0][0].output]))
        )
        self.seconds = max(self._ends)

    def breakdown(self) -> dict[str, float]:
        """On the stage that is busy longest."""
        totals = [[x.seconds, x.computing, x.seconds - x.computing] for x in self._updates]
        for turn, each in self._passes.items():
            for column, seconds in enumerate((each.seconds, each.computing, each.on_host)):
                totals[turn.stage][column] += seconds
        longest, compute, on_host = max(totals)
        return {
            "compute": compute,
            "communication": max(longest - compute - on_host, 0.0),
            "bubble": max(self.seconds - longest, 0.0),
            "host": on_host,
        }

    def spans(self) -> list[Span]:
        """Passes are shown in detail while there is room, the earliest first."""
        found, room = [], MAX_SPANS
        starts = {turn: self._starts[3 * number] for number, turn in enumerate(self._passes)}
        detailed = {
            turn
            for turn in sorted(starts, key=starts.__getitem__)
            if (room := room - self._passes[turn].span_count) >= 0
        }
        free = [0.0] * len(self._updates)
        for number, (turn, each) in enumerate(self._passes.items()):
            group, start = f"stage {turn.stage}", starts[turn]
            sent, arrived = self._starts[3 * number + 1], self._ends[3 * number + 1]
            if start > free[turn.stage]:
                found.append(Span("bubble", COMPUTE, free[turn.stage], start, group, "idle"))
            free[turn.stage] = end = self._ends[3 * number + 2]
            if turn in detailed:
                found += [
                    Span(f"{turn.name}: {name}", track, start + first, start + last, group, kind)
                    for name, track, first, last, _, kind in each.spans()
                ]
            else:
                found.append(Span(turn.name, COMPUTE, start, end, group, "step"))
            if arrived > sent:
                track = f"links: pipeline, {'back' if turn.backward else 'on'}"
                found.append(Span(turn.name, track, sent, arrived, group, "communication"))
        for stage, number in enumerate(range(-len(self._updates), 0)):
            group, start, end = f"stage {stage}", self._starts[number], self._ends[number]
            _, computing, streaming = self._updates[stage]
            found.append(Span("update", COMPUTE, end - computing, end, group))
            for track in (FROM_HOST, TO_HOST) if streaming else ():
                found.append(
                    Span("optimizer", track, start, start + streaming, group, "communication")
                )
            if end < self.seconds:
                found.append(Span("bubble", COMPUTE, end, self.seconds, group, "idle"))
        return found

    def _tasks(self, layout: Layout, stream_bytes: int) -> Iterator[Task]:
        stages = len(self._updates)
        numbers = {turn: 3 * number for number, turn in enumerate(self._passes)}
        nbytes = stages * stream_bytes
        pairs = list(pairwise(range(stages)))
        sending = self.fabric.task("permute", nbytes, ["pipeline"], pairs).seconds if pairs else 0
        for turn, each in self._passes.items():
            onward, own = -1 if turn.backward else 1, f"{turn.stage}"
            before = numbers.get(_PassId(turn.stage - onward, turn.microbatch, turn.backward))
            send = sending * (0 <= turn.stage + onward < stages)
            blocked = () if layout.job.overlap else (numbers[turn] + 1,)
            yield Task("pass", own, each.handover, () if before is None else (before + 1,))
            yield Task("send", f"{own} by {onward}", send, (numbers[turn],))
            yield Task("rest", own, each.seconds - each.handover, blocked)
        for stage, update in enumerate(self._updates):
            yield Task("update", f"{stage}", update.seconds)


def least_seconds(layout: Layout) -> float:
    """A bound: each stage does its own work, and waits for a microbatch to come and to return."""
    each = [
        sum(count * least_work(layer, layout) for layer, count in Counter(layers).items())
        for layers in layout.stages()
    ]
    return max(sum(each[:stage]) + layout.microbatches * own for stage, own in enumerate(each))


def _update(layout: Layout, weights: int) -> _Update:
    """An offloaded state streams through the chip, in and out at once."""
    job = layout.job
    computing = updating_seconds(weights, job.weight_dtype, job.chip)
    state_bytes = STATE_BYTES[job.weight_dtype] * weights * (OPTIMIZER in layout.remat.offloaded)
    streaming = state_bytes / job.chip.host_bandwidth
    return _Update(
        max(computing, streaming) if job.overlap else computing + streaming, computing, streaming
    )


def _schedule(stage: int, stages: int, count: int) -> Iterator[_PassId]:
    """A stage runs ahead by as many forward passes as there are stages after it."""
    ahead = stages - 1 - stage
    for number in range(count + ahead):
        if number < count:
            yield _PassId(stage, number, False)
        if number >= ahead:
            yield _PassId(stage, number - ahead, True)
