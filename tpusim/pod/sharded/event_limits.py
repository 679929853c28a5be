"""What `pod.run` refuses, because only chips on one clock can run it."""

from collections.abc import Iterator

from tpusim.errors import Error
from tpusim.ir import Op, Region, ops
from tpusim.ir.memory_effects import spans_chips
from tpusim.ir.source_locations import located
from tpusim.spmd.annotations import Annotation
from tpusim.spmd.partition_specs import Mesh

_FIX = "use tpusim.run(..., topology=), which runs the chips on one clock"


def require_own_mesh(graph: Region, mesh: Mesh) -> None:
    for op in graph.walk():
        if isinstance(op, Annotation) and op.mesh != mesh:
            problem = f"this {op.opcode} is for the mesh {op.mesh}, and pod.run was given {mesh}"
            raise located(Error(f"{problem}; pass the same one, or {_FIX}"), op.source)


def require_segments(program: Region) -> None:
    """A chip's program must fall into collectives, and segments that each chip runs alone."""
    for op, what in _obstacles(program):
        raise located(Error(f"pod.run cannot run {what}; {_FIX}"), op.source)


def _obstacles(region: Region, around: Op | None = None) -> Iterator[tuple[Op, str]]:
    for op in region.ops:
        if isinstance(op, ops.Collective) and around:
            yield op, f"{op.opcode} inside a {around.opcode}"
        elif isinstance(op, ops.Collective) and op.groups:
            yield op, f"{op.opcode} among a part of a mesh axis"
        elif isinstance(op, ops.KernelCall) and spans_chips(op.kernel):
            yield op, f"the kernel {op.kernel.name}, which reaches other chips"
        elif isinstance(op, ops.KernelCall):
            parts = op.kernel.body, *(x.index_map for x in op.kernel.operands)
            if any(isinstance(inner, ops.ChipIndex) for part in parts for inner in part.walk()):
                yield op, f"the kernel {op.kernel.name}, which asks which chip it is on"
        for inner in op.regions:
            yield from _obstacles(inner, op)
