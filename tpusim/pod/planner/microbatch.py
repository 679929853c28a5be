"""One microbatch's pass through a stage, forward or backward, as tasks on a chip and its links."""

from functools import cache
from typing import NamedTuple

from tpusim.pod.fabric import Fabric
from tpusim.pod.planner import work
from tpusim.pod.planner.layer_shards import Layer
from tpusim.pod.planner.parallelism import WEIGHT_BYTES, Layout
from tpusim.pod.planner.work import Communication, Work
from tpusim.pod.task_timeline import Task, busy_seconds, length, play
from tpusim.report.spans import COMPUTE, Span

After = tuple[int, ...]


class Pass(NamedTuple):
    spans: list[Span]
    handover: float  # when the next stage's input is ready
    seconds: float
    computing: float


class Passes:
    def __init__(self, layout: Layout, fabric: Fabric) -> None:
        self._layout, self._fabric = layout, fabric
        self._tasks: list[Task] = []
        self._task = cache(self._make_task)
        self._items = cache(self._make_items)
        self.get = cache(self._make_pass)

    def _make_pass(
        self, layers: tuple[Layer, ...], backward: bool, accumulates: bool, syncs: bool
    ) -> Pass:
        """Each layer's weights are gathered during the one before, and its gradients leave during
        the one after. They are added to earlier ones if it `accumulates`, and summed over the
        data-parallel replicas if it `syncs`.
        """
        self._tasks, order = [], layers[::-1] if backward else layers
        chain, weights, pending = After(), self._gather(order[0], ()), []
        for layer, following in zip(order, (*order[1:], None), strict=True):
            needed, weights = weights, self._gather(following, chain) if following else ()
            chain, side = chain + needed, After()
            for task, is_side_task in self._items(layer, backward):
                if is_side_task:
                    side = self._add(task, chain)
                else:
                    chain = self._add(task, chain)
            if backward:
                pending.append((layer, self._scatter(layer, chain + side)))
            # An addition needs the chip, so it waits a layer for its reduce-scatter to end.
            while len(pending) > (accumulates and following is not None):
                self._finish(*pending.pop(0), accumulates, syncs)
        spans = play(self._tasks)
        handover = length(spans[number] for number in chain)
        return Pass(spans, handover, length(spans), busy_seconds(spans, "compute"))

    def _gather(self, layer: Layer, after: After) -> After:
        return self._on_weights("all_gather", layer, after)

    def _scatter(self, layer: Layer, after: After) -> After:
        return self._on_weights("reduce_scatter", layer, after) or after

    def _on_weights(self, op: str, layer: Layer, after: After) -> After:
        added = After()
        for axes, count in layer.weights.items():
            added += self._add(self._task(Communication(op, WEIGHT_BYTES * count, axes)), after)
        return added

    def _finish(self, layer: Layer, after: After, accumulates: bool, syncs: bool) -> None:
        held = self._layout.held((layer,))
        if accumulates:
            seconds = work.accumulating_seconds(held, self._layout.job.chip)
            after = self._add(Task("accumulate", COMPUTE, seconds), after)
        if syncs:
            summing = Communication("all_reduce", WEIGHT_BYTES * held, ("data",))
            self._add(self._task(summing), after)

    def _add(self, task: Task | None, after: After) -> After:
        if task is None:
            return ()
        if self._tasks and not self._layout.job.overlap:
            after = (len(self._tasks) - 1,)
        self._tasks.append(Task(task.name, task.track, task.seconds, after, task.loads))
        return (len(self._tasks) - 1,)

    def _make_items(self, layer: Layer, backward: bool) -> list[tuple[Task, bool]]:
        again = self._layout.recompute and layer is self._layout.layers.block
        items = layer.forward * again + layer.backward if backward else layer.forward
        return [
            (task, isinstance(item, Work) and item.off_critical_path)
            for item in items
            if (task := self._task(item))
        ]

    def _make_task(self, item: Work | Communication) -> Task | None:
        if isinstance(item, Work):
            return Task(item.name, COMPUTE, work.seconds(item, self._layout.job.chip))
        return self._fabric.task(*item) if self._fabric.chips(item.axes) > 1 else None
