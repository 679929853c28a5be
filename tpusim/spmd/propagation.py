"""Spreads a program's annotations through it, forwards and backwards, in the way of XLA's Shardy.

A value's sharding only gains axes, so this ends. The result is advice to the partitioner, and no
value depends on it.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.spmd.annotations import Constrain, PerChip, Pipeline
from tpusim.spmd.index_rules import Producers, rule_for
from tpusim.spmd.partition_specs import Mesh, Spec, extended, replicated, with_dim
from tpusim.spmd.sharding_rules import SHARDING_RULES, Rule, passthrough, propagate, spec_of


def propagated(graph: Region, mesh: Mesh) -> dict[Value, Spec]:
    """The sharding that suits each array that is not to be replicated."""
    specs, closed = _annotated(graph, free := _made_anywhere(graph))
    producers = {value: op for op in graph.walk() for value in op.results}
    links = sorted(_links(graph, producers), key=lambda link: _turn(link[0]))
    touching = defaultdict(list)
    for number, (op, _) in enumerate(links):
        for value in (*op.operands, op.result):
            touching[value].append(number)
    queue = sorted(queued := {number for value in specs for number in touching[value]})
    while queue:
        queued.remove(number := heapq.heappop(queue))
        op, rule = links[number]
        values = (*op.operands, op.result)
        *given, wanted = had = [specs.get(x) or replicated(x.type.ndim) for x in values]
        sizes = [0 if x in free else x.type.format.nbytes(x.type.size) for x in op.operands]
        candidates = rule._replace(fixed=()).candidates(given, sizes, wanted)
        sharding = propagate(op, rule, candidates, mesh)
        for value, old, factors in zip(values, had, (*rule.operands, rule.result), strict=True):
            offered = spec_of(factors, sharding)
            for dim in closed.get(value, ()):
                offered = with_dim(offered, dim, ())
            if value not in free and (new := extended(specs.get(value, old), offered)) != old:
                specs[value] = new
                for other in set(touching[value]) - queued:
                    queued.add(other)
                    heapq.heappush(queue, other)
    return specs


def _turn(op: Op) -> int:
    """Ops that keep their dimensions go first. A broadcast is last, or else a sharded bias would
    decide how the activations are sharded."""
    if isinstance(op, ops.Broadcast):
        return 2
    return int(isinstance(op, ops.Contraction | ops.BagOp) or op.has(Trait.INDIRECT))


def _annotated(graph: Region, free: set[Value]) -> tuple[dict[Value, Spec], dict[Value, list[int]]]:
    """What the annotations say, and the dimensions that may gain no more axes.

    An input is placed for the first annotation that takes it.
    """
    specs: dict[Value, Spec] = {}
    closed: dict[Value, list[int]] = {}
    inputs = set(graph.parameters)

    def state(value: Value, spec: Spec, open_dims: Sequence[int]) -> None:
        if value not in specs and value not in free:
            specs[value] = spec
            closed[value] = [dim for dim in range(len(spec)) if dim not in open_dims]

    for op in graph.walk():
        if isinstance(op, Constrain):
            (x,) = op.operands
            state(x, op.spec, op.open_dims if x in inputs else range(x.type.ndim))
            state(op.result, op.spec, op.open_dims)
        elif isinstance(op, PerChip):
            for x, spec in zip(op.operands, op.in_specs, strict=True):
                state(x, spec, () if x in inputs and not op.auto else range(len(spec)))
            for x, spec in zip(op.results, op.out_specs, strict=True):
                state(x, spec, range(len(spec)) if op.auto else ())
        elif isinstance(op, Pipeline):
            for x in op.operands[1:]:
                state(x, with_dim(replicated(x.type.ndim), 0, op.axes), range(1, x.type.ndim))
    return specs, closed


def _made_anywhere(graph: Region) -> set[Value]:
    """Constants, which each user gets in its own sharding. They must not tie their users' up."""
    found = set[Value]()
    for op in graph.walk():
        is_view = op.has(Trait.STRIDED) and all(x in found or x.is_scalar for x in op.operands)
        if is_view or isinstance(op, ops.Nullary):
            found.add(op.result)
    return found


def _links(region: Region, producers: Producers) -> Iterator[tuple[Op, Rule]]:
    """Each op that has a rule, and a stand-in for each value that passes on unchanged."""
    for op in region.ops:
        if type(op) in SHARDING_RULES:
            yield op, rule_for(op, producers)
        for *sources, target in _passed_on(op):
            link = Op(tuple(sources), results=(target,))
            yield link, passthrough(link)
        if not isinstance(op, PerChip) or op.auto:
            for inner in op.regions:
                yield from _links(inner, producers)


def _passed_on(op: Op) -> Iterator[tuple[Value, ...]]:
    match op:
        case Constrain() | Pipeline():
            yield op.operands[0], op.result
        case ops.Adagrad():
            yield op.tables[1], op.results[1]
        case ops.Cond():
            yield from zip(*(side.results for side in op.regions), op.results, strict=True)
        case ops.Loop():
            yield from zip(op.operands[1:], op.body.results[1:], op.body.parameters, strict=True)
            yield from zip(op.body.parameters, op.results, strict=True)
        case ops.Outlined():
            yield from zip(op.operands, op.body.parameters, strict=True)
            yield from zip(op.body.results, op.results, strict=True)
