"""One microbatch's pass through a stage, forward or backward, as tasks on a chip and its links.

A pass is a pipelined loop over the layers. In each turn one layer runs, while the next one's
weights and offloaded activations arrive, and the last one's gradients and activations leave.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from tpusim.ir import Value
from tpusim.ir.ops import AllReduce, Collective
from tpusim.pod.fabric import Fabric
from tpusim.pod.planner import segment_samples
from tpusim.pod.planner.layer_phases import Phase, phases_of
from tpusim.pod.planner.layer_tracer import part_of
from tpusim.pod.planner.optimizer_programs import accumulating_seconds
from tpusim.pod.planner.parallelism import WEIGHT_BYTES, Layout
from tpusim.pod.planner.sharded_layers import Layer
from tpusim.pod.sharded.segments import Segment, Step
from tpusim.pod.sharded.step_schedule import chained, total_bytes
from tpusim.pod.task_timeline import Task, length, play
from tpusim.report.spans import COMPUTE, Span

TO_HOST, FROM_HOST = "host: out", "host: in"


class Way(NamedTuple):
    backward: bool = False
    accumulates: bool = False  # it adds its gradients to earlier ones
    syncs: bool = False  # it sums them over the data-parallel replicas


class Turn(NamedTuple):
    spans: list[Span]
    seconds: float
    computing: float
    on_host: float  # what the host's link adds to its length


class Pass(NamedTuple):
    turns: list[Turn]
    handover: float  # when the next stage's input is ready
    seconds: float
    computing: float
    on_host: float
    span_count: int

    def spans(self) -> Iterator[Span]:
        now = 0.0
        for turn in self.turns:
            yield from (x._replace(start=now + x.start, end=now + x.end) for x in turn.spans)
            now += turn.seconds


class Passes:
    def __init__(self, layout: Layout, fabric: Fabric) -> None:
        self._layout, self._fabric, self._chip = layout, fabric, layout.job.chip
        self.get = cache(self._pass)
        self._turn = cache(self._make_turn)
        self._body = cache(self._make_body)

    def _pass(self, layers: tuple[Layer, ...], way: Way) -> Pass:
        order = [None, None, *(layers[::-1] if way.backward else layers), None, None]
        turns = [self._turn(*order[at : at + 3], way) for at in range(len(layers) + 2)]
        seconds = sum(turn.seconds for turn in turns)
        return Pass(
            turns,
            handover=seconds - turns[-1].seconds,
            seconds=seconds,
            computing=sum(turn.computing for turn in turns),
            on_host=sum(turn.on_host for turn in turns),
            span_count=sum(len(turn.spans) for turn in turns),
        )

    def _make_turn(
        self, last: Layer | None, own: Layer | None, following: Layer | None, way: Way
    ) -> Turn:
        tasks = list(self._body(own, way.backward)) if own else []
        leaving = list(self._leaving(last, way)) if last else []
        if not self._chip.ici_overlaps_reduce_scatter:
            scatters = (len(tasks) + n for n, x in enumerate(leaving) if x.name == "reduce_scatter")
            waits = tuple(scatters)
            tasks = [task._replace(after=task.after + waits) for task in tasks]
        tasks += leaving
        tasks += self._arriving(self._phase(following, way.backward)) if following else ()
        if last and way.accumulates:
            seconds = accumulating_seconds(self._layout.held((last,)), self._chip)
            tasks.append(Task("accumulate", COMPUTE, seconds))
        if not self._layout.job.overlap:
            tasks = [task._replace(after=(n - 1,) if n else ()) for n, task in enumerate(tasks)]
        spans = play(tasks)
        seconds, on_host = length(spans), [x for x in spans if x.track in (TO_HOST, FROM_HOST)]
        if self._layout.job.overlap:
            waiting = seconds - length(x for x in spans if x.track not in (TO_HOST, FROM_HOST))
        else:
            waiting = sum(x.end - x.start for x in on_host)
        return Turn(spans, seconds, sum(x.seconds for x in tasks if x.track == COMPUTE), waiting)

    def _phase(self, layer: Layer, backward: bool) -> Phase:
        phases = phases_of(layer, self._layout.remat)
        return phases.backward if backward else phases.forward

    def _make_body(self, layer: Layer, backward: bool) -> list[Task]:
        phase = self._phase(layer, backward)
        notes = [", again"] * phase.again + [" gradient" * backward] * len(phase.steps)
        noted = zip(phase.steps, notes, strict=False)
        tasks = {step: task for step, note in noted if (task := self._task(step, note))}
        return chained(phase.steps, tasks)

    def _task(self, step: Step, note: str) -> Task | None:
        if isinstance(step, Collective):
            return self._collective(step, step.array_bytes, step.axes)
        seconds = segment_samples.seconds(step.region, self._chip)
        return Task(part_of(step.region) + note, COMPUTE, seconds)

    def _arriving(self, phase: Phase) -> Iterator[Task]:
        yield from self._on_weights((op, op.array_bytes, op.axes) for op in phase.gathers)
        yield from self._on_host("reload", FROM_HOST, phase.reloaded)

    def _leaving(self, layer: Layer, way: Way) -> Iterator[Task]:
        phase, reductions = self._phase(layer, way.backward), []
        for op in phase.reductions:
            shard_bytes = WEIGHT_BYTES * self._layout.shard(layer.reductions[op])
            axes = tuple(axis for axis in op.axes if way.syncs or axis != "data")
            reductions.append(
                (op, shard_bytes if isinstance(op, AllReduce) else op.array_bytes, axes)
            )
        yield from self._on_weights(reductions)
        yield from self._on_host("offload", TO_HOST, phase.offloaded)

    def _on_weights(
        self, sent: Iterable[tuple[Collective, int, tuple[str, ...]]]
    ) -> Iterator[Task]:
        """Those that are alike go as one, as XLA combines them. They have tracks of their own."""
        combined: dict[tuple[str, tuple[str, ...]], tuple[Collective, int]] = {}
        for op, nbytes, axes in sent:
            combined[op.opcode, axes] = op, nbytes + combined.get((op.opcode, axes), (op, 0))[1]
        for (_, axes), (op, nbytes) in combined.items():
            if task := self._collective(op, nbytes, axes):
                yield task._replace(track="links: weights")

    def _collective(self, op: Collective, nbytes: int, axes: tuple[str, ...]) -> Task | None:
        return self._fabric.task(op.opcode, nbytes, axes) if self._fabric.chips(axes) > 1 else None

    def _on_host(self, name: str, track: str, values: list[Value]) -> Iterator[Task]:
        if values:
            yield Task(name, track, total_bytes(values) / self._chip.host_bandwidth)


def least_work(layer: Layer, layout: Layout) -> float:
    """The time of a layer's segments, forward and backward."""
    forward, backward, _ = phases_of(layer, layout.remat)
    segments = (x for x in (*forward.steps, *backward.steps) if isinstance(x, Segment))
    return sum(segment_samples.seconds(x.region, layout.job.chip) for x in segments)
