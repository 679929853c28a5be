"""Runs the steps on every chip's shards, or on one chip's shapes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tpusim.ir.graph import Region, Value
from tpusim.ir.printer import region_text
from tpusim.ir.types import Shape
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import INT32, HostArray
from tpusim.pod.spmd.collective_order import Segment, Step
from tpusim.pod.spmd.partition_specs import Mesh
from tpusim.pod.spmd.spmd_ops import Collective, Permute

MOST_COMPUTING_CHIPS = 256

Held = list[HostArray] | Shape  # a shard for each chip, or only their type


class Cost(NamedTuple):
    seconds: float = 0.0
    mxu_seconds: float = 0.0  # what its products would take at the chip's peak


Runner = Callable[[Region, Sequence[Any]], tuple[Sequence[HostArray] | None, Cost]]


class Execution:
    """With `timing_only`, it still works out integers where it can, since they may be addresses."""

    def __init__(self, mesh: Mesh, runner: Runner, timing_only: bool) -> None:
        self._mesh, self._runner, self._timing_only = mesh, runner, timing_only
        self._timed: dict[Any, Cost] = {}

    def run(
        self, program: Region, steps: Sequence[Step], arguments: Sequence[Held]
    ) -> tuple[list[Held], dict[Step, Cost]]:
        """The results, and each segment's cost on the chip that took longest."""
        held = dict(zip(program.parameters, arguments, strict=True))
        costs: dict[Step, Cost] = {}
        for step, dead in zip(steps, last_uses(program, steps), strict=True):
            operands = [held[value] for value in step.operands]
            if isinstance(step, Segment):
                results, costs[step] = self._segment(step.region, operands)
            else:
                results = [self._collective(step, operands[0])]
            held.update(zip(step.results, results, strict=True))
            for value in dead:
                del held[value]
        return [held[value] for value in program.results], costs

    def _segment(self, region: Region, operands: list[Held]) -> tuple[list[Held], Cost]:
        known = [x for x in operands if isinstance(x, list)]
        steers = all(value.type.format is INT32 for value in region.results)
        wanted = not self._timing_only or (steers and self._mesh.chips <= MOST_COMPUTING_CHIPS)
        if len(known) < len(operands) or not wanted:
            return [value.type for value in region.results], self._time(region, operands)
        runs: dict[tuple[int, ...], tuple[Any, Cost]] = {}
        outputs = []
        for chip in range(self._mesh.chips):
            shards = [x[chip] for x in known]
            if (key := tuple(map(id, shards))) not in runs:
                runs[key] = self._runner(region, shards)
            outputs.append(runs[key][0])
        return list(map(list, zip(*outputs, strict=True))), max(cost for _, cost in runs.values())

    def _time(self, region: Region, operands: list[Held]) -> Cost:
        first = [x if isinstance(x, Shape) else x[0] for x in operands]
        key = (region_text(region), *(x if isinstance(x, Shape) else x.tobytes() for x in first))
        if key not in self._timed:
            self._timed[key] = self._runner(region, first)[1]
        return self._timed[key]

    def _collective(self, op: Collective, shards: Held) -> Held:
        if isinstance(shards, Shape):
            return op.result.type
        received: dict[int, HostArray] = {}
        alike: dict[tuple[int, ...], list[HostArray]] = {}
        for group in self._mesh.groups(op.axes).tolist():
            sent = [shards[chip] for chip in group]
            if (key := tuple(map(id, sent))) not in alike:
                alike[key] = _exchanged(op, sent)
            received.update(zip(group, alike[key], strict=True))
        return [received[chip] for chip in range(self._mesh.chips)]


def _exchanged(op: Collective, sent: list[HostArray]) -> list[HostArray]:
    """Parts are folded in 32 bits, in the order of the members, and rounded once."""
    if isinstance(op, Permute):
        return [sent[0], *sent[:-1]]
    if op.fold:
        fmt, fold = op.result.type.format, getattr(np, op.fold)
        with np.errstate(all="ignore"):
            wide = np.asarray(reduce(fold, (part.astype(fmt.wide.dtype) for part in sent)))
        joined = cast(wide, fmt) if fmt.is_float else wide.astype(fmt.dtype)
    else:
        joined = np.concatenate(sent, op.join)
    if op.split is not None:
        return np.split(joined, len(sent), op.split)
    return [joined] * len(sent)


def last_uses(program: Region, steps: Sequence[Step]) -> list[list[Value]]:
    """What can be freed after each step. The inputs stay."""
    kept, found = {*program.parameters, *program.results}, []
    for step in reversed(steps):
        found.append([value for value in step.operands if value not in kept])
        kept.update(step.operands)
    return found[::-1]
