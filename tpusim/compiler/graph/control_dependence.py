"""Which of a graph's values decide what it does, and so how long it takes."""

from collections import defaultdict
from collections.abc import Mapping

from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.ir import Op, Region, Space, Value, ops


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
