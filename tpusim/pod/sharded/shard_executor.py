"""Runs the steps on every chip's shards, or on one chip's shapes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tpusim.ir import Region, Shape, Value
from tpusim.ir.builder import inline
from tpusim.ir.ops import Collective
from tpusim.ir.printer import region_text
from tpusim.numerics.formats import HostArray
from tpusim.pod.sharded.segments import Segment, Step
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import Options
from tpusim.runtime.run import execute
from tpusim.runtime.timing_inputs import holds_indices
from tpusim.spmd.partition_specs import Mesh
from tpusim.trace.arguments import admit_arguments
from tpusim.trace.tracer import Array

MAX_COMPUTING_CHIPS = 256

Shards = list[HostArray] | Shape  # a shard for each chip, or only their type


class Cost(NamedTuple):
    seconds: float = 0.0
    mxu_seconds: float = 0.0  # what its dots would take at the chip's peak


Runner = Callable[[Region, Sequence[HostArray | Shape]], tuple[Sequence[HostArray], Cost]]


def run_segment(
    options: Options, region: Region, args: Sequence[HostArray | Shape]
) -> tuple[list[HostArray], Cost]:
    def program(*inputs: Array) -> list[Array]:
        return list(map(Array, inline(region, [x.value for x in inputs])))

    admitted = admit_arguments(args)
    result = execute(compile_for(program, admitted, options), admitted, options)
    return result.output, Cost(result.seconds, result.seconds * result.utilization)


class ShardExecutor:
    """With `timing_only`, it still works out integers where it can, since they may be addresses."""

    def __init__(self, mesh: Mesh, runner: Runner, timing_only: bool) -> None:
        self._mesh, self._runner, self._timing_only = mesh, runner, timing_only
        self._timed: dict[Hashable, Cost] = {}

    def run(
        self, program: Region, steps: Sequence[Step], arguments: Sequence[Shards]
    ) -> tuple[list[Shards], dict[Step, Cost]]:
        """The results, and each segment's cost on the chip that took longest."""
        values = dict(zip(program.parameters, arguments, strict=True))
        costs: dict[Step, Cost] = {}
        for step, dead in zip(steps, last_uses(program, steps), strict=True):
            operands = [values[value] for value in step.operands]
            if isinstance(step, Segment):
                results, costs[step] = self._segment(step.region, operands)
            else:
                results = [self._collective(step, operands[0])]
            values.update(zip(step.results, results, strict=True))
            for value in dead:
                del values[value]
        return [values[value] for value in program.results], costs

    def _segment(self, region: Region, operands: list[Shards]) -> tuple[list[Shards], Cost]:
        known = [x for x in operands if isinstance(x, list)]
        are_indices = all(holds_indices(value.type.format) for value in region.results)
        wanted = not self._timing_only or (are_indices and self._mesh.chips <= MAX_COMPUTING_CHIPS)
        if len(known) < len(operands) or not wanted:
            return [value.type for value in region.results], self._time(region, operands)
        runs: dict[tuple[int, ...], tuple[Sequence[HostArray], Cost]] = {}
        outputs = []
        for chip in range(self._mesh.chips):
            shards = [x[chip] for x in known]
            if (key := tuple(map(id, shards))) not in runs:
                runs[key] = self._runner(region, shards)
            outputs.append(runs[key][0])
        return list(map(list, zip(*outputs, strict=True))), max(cost for _, cost in runs.values())

    def _time(self, region: Region, operands: list[Shards]) -> Cost:
        first = [x if isinstance(x, Shape) else x[0] for x in operands]
        key = (region_text(region), *(x if isinstance(x, Shape) else x.tobytes() for x in first))
        if key not in self._timed:
            self._timed[key] = self._runner(region, first)[1]
        return self._timed[key]

    def _collective(self, op: Collective, shards: Shards) -> Shards:
        if isinstance(shards, Shape):
            return op.result.type
        received: dict[int, HostArray] = {}
        cache: dict[tuple[int, ...], list[HostArray]] = {}
        for group in self._mesh.replica_groups(op.axes).tolist():
            sent = [shards[chip] for chip in group]
            if (key := tuple(map(id, sent))) not in cache:
                cache[key] = op.exchange(sent)
            received.update(zip(group, cache[key], strict=True))
        return [received[chip] for chip in range(self._mesh.chips)]


def last_uses(program: Region, steps: Sequence[Step]) -> list[list[Value]]:
    """What can be freed after each step. The inputs stay."""
    kept, found = {*program.parameters, *program.results}, []
    for step in reversed(steps):
        found.append([value for value in step.operands if value not in kept])
        kept.update(step.operands)
    return found[::-1]
