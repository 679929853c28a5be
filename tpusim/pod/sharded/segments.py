"""Divides a chip's program into steps: collectives, and segments that the emulator can run."""

from collections.abc import Mapping
from dataclasses import dataclass

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.ops import Collective
from tpusim.spmd.collective_order import inputs_of, live_ops, scheduled
from tpusim.spmd.pipeline_parallel import Tick


@dataclass(frozen=True, eq=False)
class Segment:
    """What a chip runs with no communication."""

    region: Region
    tick: Tick | None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.region.parameters

    @property
    def results(self) -> tuple[Value, ...]:
        return self.region.results


Step = Segment | Collective


def is_rematerialized(op: Op) -> bool:
    """Each segment computes these for itself, so that they fuse with their users."""
    if isinstance(op, ops.Convert):
        (x,) = op.operands
        return x.constant is not None or op.result.type.format.bits > x.type.format.bits
    return isinstance(op, ops.Nullary) or op.has(Trait.STRIDED)


def steps_of(program: Region, ticks: Mapping[Op, Tick]) -> list[Step]:
    body = scheduled(live_ops(program))
    exported = exported_by(program, body)
    return connected(_divided(body, exported, ticks), body, exported)


def exported_by(program: Region, body: list[Op]) -> set[Value]:
    return {*program.results, *(op.operands[0] for op in body if isinstance(op, Collective))}


def with_views(op: Op, views: Mapping[Value, Op]) -> list[Op]:
    """The op, and then the rematerialized ones that lead to it."""
    needed, reads = [op], set[Value]()
    for each in needed:
        needed += [views[value] for value in {*each.reads} - reads if value in views]
        reads.update(each.reads)
    return needed


def connected(steps: list[Step], body: list[Op], exported: set[Value]) -> list[Step]:
    """Puts each segment's ops in order, and finds its parameters and its results."""
    order = {op: number for number, op in enumerate(body)}
    regions = [step.region for step in steps if isinstance(step, Segment)]
    for region in regions:
        region.ops = sorted(set(region.ops), key=order.__getitem__)
        region.parameters = inputs_of(*region.ops)
    wanted = exported.union(*(region.parameters for region in regions))
    for region in regions:
        region.results = tuple(x for op in region.ops for x in op.results if x in wanted)
        wanted.difference_update(region.results)
    return steps


def _divided(body: list[Op], exported: set[Value], ticks: Mapping[Op, Tick]) -> list[Step]:
    """A segment ends where a collective starts or is waited for, and where a tick ends."""
    views: dict[Value, Op] = {}
    steps: list[Step] = []
    in_flight = set[Value]()
    for op in body:
        if isinstance(op, Collective):
            steps.append(op)
            in_flight.add(op.result)
            continue
        if is_rematerialized(op):
            views[op.result] = op
            if op.result not in exported:
                continue
        needed = with_views(op, views)
        reads = {value for each in needed for value in each.reads}
        last = steps[-1] if steps else None
        if not isinstance(last, Segment) or last.tick != ticks.get(op) or reads & in_flight:
            steps.append(last := Segment(Region((), []), ticks.get(op)))
        last.region.ops += needed
        in_flight -= reads
    return steps
