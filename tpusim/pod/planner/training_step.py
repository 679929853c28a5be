"""A whole training step: every stage's passes, in the one-forward-one-backward (1F1B) order."""

from collections.abc import Iterator
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.pod.fabric import Fabric
from tpusim.pod.planner.microbatch import Pass, Passes
from tpusim.pod.planner.parallelism import Layout
from tpusim.pod.planner.work import size_bytes, updating_seconds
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


class Training:
    """Each pass is three tasks: up to its handover, the send to the next stage, and the rest."""

    def __init__(self, layout: Layout) -> None:
        stages, count = layout.stages, layout.microbatches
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
                extras = (turn.microbatch > 0, syncs) if turn.backward else (False, False)
                self._passes[turn] = passes.get(layers, turn.backward, *extras)
        self._updates = [updating_seconds(layout.held(each), layout.job.chip) for each in stages]
        self._starts, self._ends = starts_and_ends(self._tasks(layout))
        self.seconds = max(self._ends)

    def breakdown(self) -> dict[str, float]:
        """On the stage that is busy longest."""
        busy, computing = list(self._updates), list(self._updates)
        for turn, each in self._passes.items():
            busy[turn.stage] += each.seconds
            computing[turn.stage] += each.computing
        longest, compute = max(zip(busy, computing, strict=True))
        return {
            "compute": compute,
            "communication": max(longest - compute, 0.0),
            "bubble": max(self.seconds - longest, 0.0),
        }

    def spans(self) -> list[Span]:
        """Passes are shown in detail while there is room, the earliest first."""
        found, room = [], MAX_SPANS
        starts = {turn: self._starts[3 * number] for number, turn in enumerate(self._passes)}
        detailed = {
            turn
            for turn in sorted(starts, key=starts.__getitem__)
            if (room := room - len(self._passes[turn].spans)) >= 0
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
                    for name, track, first, last, _, kind in each.spans
                ]
            else:
                found.append(Span(turn.name, COMPUTE, start, end, group, "step"))
            if arrived > sent:
                track = f"links: pipeline, {'back' if turn.backward else 'on'}"
                found.append(Span(turn.name, track, sent, arrived, group, "communication"))
        for stage, number in enumerate(range(-len(self._updates), 0)):
            group, end = f"stage {stage}", self._ends[number]
            found.append(Span("update", COMPUTE, self._starts[number], end, group))
            if end < self.seconds:
                found.append(Span("bubble", COMPUTE, end, self.seconds, group, "idle"))
        return found

    def _tasks(self, layout: Layout) -> Iterator[Task]:
        stages = len(self._updates)
        numbers = {turn: 3 * number for number, turn in enumerate(self._passes)}
        nbytes = stages * size_bytes(layout.layers.stream)
        sending = self.fabric.task("permute", nbytes, ["pipeline"]).seconds if stages > 1 else 0
        for turn, each in self._passes.items():
            onward, own = -1 if turn.backward else 1, f"{turn.stage}"
            before = numbers.get(_PassId(turn.stage - onward, turn.microbatch, turn.backward))
            send = sending * (0 <= turn.stage + onward < stages)
            blocked = () if layout.job.overlap else (numbers[turn] + 1,)
            yield Task("pass", own, each.handover, () if before is None else (before + 1,))
            yield Task("send", f"{own} by {onward}", send, (numbers[turn],))
            yield Task("rest", own, each.seconds - each.handover, blocked)
        for stage, seconds in enumerate(self._updates):
            yield Task("update", f"{stage}", seconds)


def _schedule(stage: int, stages: int, count: int) -> Iterator[_PassId]:
    """A stage runs ahead by as many forward passes as there are stages after it."""
    ahead = stages - 1 - stage
    for number in range(count + ahead):
        if number < count:
            yield _PassId(stage, number, False)
        if number >= ahead:
            yield _PassId(stage, number - ahead, True)
