"""A chip's program as steps: collectives, started early, and ordinary programs between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpusim.ir.graph import Op, Region, Value
from tpusim.pod.ici.collectives import OPS as COLLECTIVES
from tpusim.pod.spmd.stages import Tick

HEAVY = ("dot_general", "convolution", "kernel", "gather", "scatter", "lookup", "loop", "cond")
# Each segment makes these for itself, so that they fuse with their users.
_VIEWS = ("constant", "iota", "literal", "broadcast", "reshape", "transpose", "slice")


@dataclass(frozen=True, eq=False)
class Segment:
    """What a chip runs without hearing from another."""

    region: Region
    tick: Tick | None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.region.parameters

    @property
    def results(self) -> tuple[Value, ...]:
        return self.region.results


Step = Segment | Op


def steps_of(program: Region, ticks: Mapping[Op, Tick]) -> list[Step]:
    ops = _ordered(_live(program))
    exported = {*program.results, *(op.operands[0] for op in ops if op.name in COLLECTIVES)}
    parts = _parts(ops, exported, ticks)
    inputs = [() if isinstance(part, Op) else inputs_of(*part[0]) for part in parts]
    wanted = exported.union(*inputs)
    steps: list[Step] = []
    for part, parameters in zip(parts, inputs, strict=True):
        if isinstance(part, Op):
            steps.append(part)
            continue
        results = tuple(value for op in part[0] for value in op.results if value in wanted)
        wanted.difference_update(results)
        steps.append(Segment(Region(parameters, part[0], results), part[1]))
    return steps


def _live(program: Region) -> list[Op]:
    needed, kept = set(program.results), []
    for op in reversed(program.ops):
        checks = any(each.name == "expect" for each in Region((), [op]).walk())
        if checks or needed.intersection(op.results):
            needed.update(op.reads)
            kept.append(op)
    return kept[::-1]


def _ordered(ops: Sequence[Op]) -> list[Op]:
    """The program's own order, but for three moves that let links and chips work together.

    A weight is gathered one gather ahead of its use. Any other collective starts as soon as its
    operand is made. What only finishes off a collective's result, like an update, comes last.
    """
    makers = {value: op for op in ops for value in op.results}
    sources = {op: [makers[value] for value in op.reads if value in makers] for op in ops}
    places: dict[Op, float] = {op: number for number, op in enumerate(ops)}

    early, waiting, last_gather = set[Op](), set[Op](), -1.0
    for op in ops:
        if op.name not in HEAVY and early.issuperset(sources[op]):
            early.add(op)
        if op.name in COLLECTIVES or (op.name not in HEAVY and waiting.intersection(sources[op])):
            waiting.add(op)
        if op.name == "all_gather" and op in early:
            places[op], last_gather = last_gather, places[op]

    urgent = {op for op in ops if op.name in HEAVY or op.name in COLLECTIVES}
    for op in reversed(ops):
        if op in urgent:
            urgent.update(sources[op])
        elif op in waiting:
            places[op] = math.inf
        for source in sources[op]:
            places[source] = min(places[source], places[op])

    for op in ops:
        if op.name in COLLECTIVES and op not in early:
            places[op] = places[sources[op][0]]
    return sorted(ops, key=places.__getitem__)


def _parts(
    ops: list[Op], exported: set[Value], ticks: Mapping[Op, Tick]
) -> list[Op | tuple[list[Op], Tick | None]]:
    """A segment ends where a collective starts or is waited for, and where a tick ends."""
    views: dict[Value, Op] = {}
    order = {op: number for number, op in enumerate(ops)}
    parts: list[Op | tuple[set[Op], Tick | None]] = []
    flying = set[Value]()
    for op in ops:
        if op.name in COLLECTIVES:
            parts.append(op)
            flying.add(op.result)
            continue
        if op.name in _VIEWS or (op.name == "convert" and op.operands[0].constant is not None):
            views[op.result] = op
            if op.result not in exported:
                continue
        needed, reads = [op], set[Value]()
        for each in needed:
            needed += [views[value] for value in {*each.reads} - reads if value in views]
            reads.update(each.reads)
        last = parts[-1] if parts else None
        if not isinstance(last, tuple) or last[1] != ticks.get(op) or reads & flying:
            parts.append(last := (set(), ticks.get(op)))
        last[0].update(needed)
        flying -= reads
    return [
        part if isinstance(part, Op) else (sorted(part[0], key=order.__getitem__), part[1])
        for part in parts
    ]


def inputs_of(*ops: Op) -> tuple[Value, ...]:
    """What the ops read and do not make."""
    nested = list(Region((), list(ops)).walk())
    made = {value for op in nested for value in op.results}
    made |= {value for op in nested for region in op.regions for value in region.parameters}
    return tuple(dict.fromkeys(value for op in ops for value in op.reads if value not in made))
