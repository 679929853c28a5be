"""Which of a graph's values decide what it does, and so how long it takes."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import compress

from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.ir import Kernel, Op, Region, Space, Value, ops


def control_dependent_values(region: Region, launches: Mapping[Op, Launch]) -> set[Value]:
    """The values that a branch or an address may depend on. A run on shapes computes no others."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    waiting: list[Value] = []
    for op in region.walk():
        if isinstance(op, ops.KernelCall):
            waiting += compress(op.operands, _controlling_inputs(op.kernel))
        elif isinstance(op, ops.BagOp):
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


def _controlling_inputs(kernel: Kernel) -> list[bool]:
    """Those that reach SMEM unchanged. If any other scalar comes of an array, all of them may."""
    body = list(kernel.body.walk())
    copies = (op.windows for op in body if isinstance(op, ops.DmaStart))
    in_smem = {source.buffer for source, target, *_ in copies if target.buffer.space is Space.SMEM}
    in_smem |= {x.array for x in kernel.inputs if x.block.space is Space.SMEM}
    in_smem |= {x.array for x in kernel.outputs if x.block.space is Space.SMEM and x.reloads}
    fixed = {x.array for at, x in enumerate(kernel.inputs) if at not in dict(kernel.aliases)}
    computes = not in_smem <= fixed or any(map(_takes_a_scalar_from_a_block, body))
    return [computes or x.array in in_smem for x in kernel.inputs]


def _takes_a_scalar_from_a_block(op: Op) -> bool:
    if op.regions or not any(result.is_scalar for result in op.results):
        return False
    if isinstance(op, ops.Load):
        return op.windows[0].buffer.space is not Space.SMEM
    return not all(operand.is_scalar for operand in op.operands)
