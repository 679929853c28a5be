"""Orders a chip's program so that collectives overlap with compute."""

import math
from collections.abc import Sequence

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.ops import AllGather, Collective


def is_costly(op: Op) -> bool:
    """Whether it is likely to take long enough to hide a collective behind."""
    if isinstance(op, ops.Fusion):
        return any(map(is_costly, op.body.ops))
    kinds = ops.Contraction | ops.KernelCall | ops.BagOp | ops.Loop | ops.Cond
    return isinstance(op, kinds) or op.has(Trait.INDIRECT)


def live_ops(program: Region) -> list[Op]:
    needed, kept = set(program.results), []
    for op in reversed(program.ops):
        checks = any(isinstance(each, ops.Expect) for each in Region((), [op]).walk())
        if checks or needed.intersection(op.results):
            needed.update(op.reads)
            kept.append(op)
    return kept[::-1]


def scheduled(body: Sequence[Op]) -> list[Op]:
    """The program's own order, but for three changes that overlap communication with compute.

    A weight is gathered one gather ahead of its use. Any other collective starts as soon as its
    operand is ready. Cheap ops that only finish off a collective's result, like an update, come
    last.
    """
    producers = {value: op for op in body for value in op.results}
    sources = {op: [producers[value] for value in op.reads if value in producers] for op in body}
    priority: dict[Op, float] = {op: number for number, op in enumerate(body)}

    early, waiting, last_gather = set[Op](), set[Op](), -1.0
    for op in body:
        if not is_costly(op) and early.issuperset(sources[op]):
            early.add(op)
        if isinstance(op, Collective) or (not is_costly(op) and waiting.intersection(sources[op])):
            waiting.add(op)
        if isinstance(op, AllGather) and op in early:
            priority[op], last_gather = last_gather, priority[op]
        elif isinstance(op, Collective) and op in early and waiting.isdisjoint(sources[op]):
            priority[op] = -1

    critical = {op for op in body if is_costly(op) or isinstance(op, Collective)}
    for op in reversed(body):
        if op in critical:
            critical.update(sources[op])
        elif op in waiting:
            priority[op] = math.inf
        for source in sources[op]:
            priority[source] = min(priority[source], priority[op])

    for op in body:
        if isinstance(op, Collective) and op not in early:
            priority[op] = priority[sources[op][0]]
    return sorted(body, key=priority.__getitem__)


def inputs_of(*body: Op) -> tuple[Value, ...]:
    """The values that the ops use and do not define."""
    nested = list(Region((), list(body)).walk())
    defined = {value for op in nested for value in op.results}
    defined |= {value for op in nested for region in op.regions for value in region.parameters}
    return tuple(dict.fromkeys(value for op in body for value in op.reads if value not in defined))
