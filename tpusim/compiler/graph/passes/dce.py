"""Drops what no result and no effect depends on: ops, a branch's results, and what loops carry."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.memory_effects import spans_chips

Node = Op | Value | Region  # the outermost region needs its results, and every effect


def eliminate_dead_code(region: Region) -> Region:
    needs: defaultdict[Node, list[Node]] = defaultdict(list)
    needs[region] += region.results
    _link(region, region, region, needs)
    live: set[Node] = set()
    waiting: list[Node] = [region]
    while waiting:
        if (node := waiting.pop()) not in live:
            live.add(node)
            waiting += needs.get(node, ())
    return Region(region.parameters, _live_ops(region, live), region.results)


def _link(region: Region, owner: Node, root: Region, needs: dict[Node, list[Node]]) -> None:
    for op in region.ops:
        needs[op].append(owner)
        for result in op.results:
            needs[result].append(op)
        if _has_effect(op):
            needs[root].append(op)
        if isinstance(op, ops.Cond):
            needs[op] += op.operands
            for place, result in enumerate(op.results):
                needs[result] += [side.results[place] for side in op.regions]
        elif isinstance(op, ops.Loop):
            (body,) = op.regions
            needs[op] += op.operands[0], body.results[0]
            carries = op.results, body.parameters, op.operands[1:], body.results[1:]
            for last, current, first, following in zip(*carries, strict=True):
                needs[last].append(current)
                needs[current] += first, following
        else:
            needs[op] += [*op.operands, *(value for body in op.regions for value in body.results)]
        for inner in op.regions:
            _link(inner, op, root, needs)


def _has_effect(op: Op) -> bool:
    """Of its own, apart from the ops in its regions."""
    if isinstance(op, ops.KernelCall):
        prints = any(isinstance(inner, ops.Print) for inner in op.kernel.body.walk())
        return prints or spans_chips(op.kernel)
    return op.has(Trait.SIDE_EFFECT) and not op.regions


def _live_ops(region: Region, live: set[Node]) -> list[Op]:
    return [_pruned(op, live) if op.regions else op for op in region.ops if op in live]


def _pruned(op: Op, live: set[Node]) -> Op:
    def kept(values: Sequence[Value], like: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(compress(values, map(live.__contains__, like)))

    operands, results = op.operands, op.results
    regions = tuple(Region(r.parameters, _live_ops(r, live), r.results) for r in op.regions)
    if isinstance(op, ops.Cond):
        results = kept(results, op.results)
        for side in regions:
            side.results = kept(side.results, op.results)
    elif isinstance(op, ops.Loop):
        (body,), carried = regions, regions[0].parameters
        operands, results = (operands[0], *kept(operands[1:], carried)), kept(results, carried)
        body.parameters = kept(carried, carried)
        body.results = (body.results[0], *kept(body.results[1:], carried))
    return replace(op, operands=operands, results=results, regions=regions)
