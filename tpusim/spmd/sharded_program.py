"""Partitions a program for a slice, on the mesh that its own annotations name."""

from tpusim.errors import Error
from tpusim.ici.topology import Slice
from tpusim.ir import Region, Value
from tpusim.ir.source_locations import located
from tpusim.spmd.annotations import Annotation, Constrain, PerChip
from tpusim.spmd.partition_specs import Mesh, Spec, replicated
from tpusim.spmd.partitioner import Partition, partition


def shard(graph: Region, slice_: Slice) -> Partition:
    """Each input is placed as the program wants it, so placing costs nothing."""
    annotations = [op for op in graph.walk() if isinstance(op, Annotation)]
    for op in annotations:
        try:
            op.mesh.require_slice(slice_)
        except Error as error:
            raise located(error, op.source) from None
    mesh = annotations[0].mesh if annotations else Mesh.of_slice(slice_)
    first: dict[Value, Spec] = {}
    for op in reversed(annotations):
        if isinstance(op, Constrain):
            first[op.operands[0]] = op.spec
        elif isinstance(op, PerChip):
            first.update(zip(op.operands, op.in_specs, strict=True))
    specs = [first.get(x, replicated(x.type.ndim)) for x in graph.parameters]
    return partition(graph, mesh, specs, [None] * len(graph.results))
