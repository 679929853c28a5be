"""When a graph's arrays are needed, and which of them decide what it does."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.ir import Op, Region, Space, Value, ops


def reads_of(op: Op) -> Iterator[Value]:
    """Its operands, and all that its branches or its loop's body read."""
    yield from op.operands
    for region in op.open_regions:
        yield from region.results
        for inner in region.ops:
            yield from reads_of(inner)


def control_dependent_values(region: Region, launches: Mapping[Op, Launch]) -> set[Value]:
    """The values that a branch or an address may depend on. A run on shapes computes no others."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    waiting: list[Value] = []
    for op in region.walk():
        if isinstance(op, ops.KernelCall):
            waiting += op.operands
        elif isinstance(op, ops.Lookup):
            waiting += op.operands[1:3]
        elif isinstance(op, ops.Fusion):
            inputs = zip(launches[op].kernel.inputs, launches[op].operands, strict=True)
            waiting += (op.operands[at] for x, at in inputs if x.block.space is Space.SMEM)
        elif isinstance(op, ops.Cond | ops.Loop):
            waiting += op.operands[0], *op.regions[0].results[: isinstance(op, ops.Loop)]
            for inner in op.regions:
                given = inner.results[isinstance(op, ops.Loop) :]
                for target, value in zip(inner.parameters, op.operands[1:], strict=False):
                    sources[target].append(value)
                for target, value in zip(inner.parameters or op.results, given, strict=True):
                    sources[target].append(value)
                for target, value in zip(op.results, inner.parameters, strict=False):
                    sources[target].append(value)
            continue
        for result in op.results:
            sources[result] += op.operands
    found: set[Value] = set()
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += sources[value]
    return found
