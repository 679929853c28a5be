"""Partitions a program for a slice, on the mesh that its own annotations name."""

from collections.abc import Iterator

from tpusim.errors import Error
from tpusim.ici.topology import Slice
from tpusim.ir import Op, Region, ops
from tpusim.ir.source_locations import located, located_errors
from tpusim.spmd.annotations import Annotation, PerChip
from tpusim.spmd.common_mesh import common_mesh, on_mesh
from tpusim.spmd.partition_specs import Mesh, replicated
from tpusim.spmd.partitioner import Partition, partition
from tpusim.spmd.propagation import propagated


def shard(graph: Region, slice_: Slice) -> Partition:
    """Each input is placed as the program wants it, so placing costs nothing."""
    for op in _outside_per_chip(graph):
        if isinstance(op, ops.Collective | ops.AxisIndex):
            problem = f"{op.opcode} is for one chip's code; put it in pod.per_chip or a shard_map"
            raise located(Error(problem), op.source)
    annotations = [op for op in graph.walk() if isinstance(op, Annotation)]
    # Per-chip code names its neighbours, so its mesh decides where the devices lie.
    annotations.sort(key=lambda op: not isinstance(op, PerChip))
    meshes = list(dict.fromkeys(op.mesh for op in annotations)) or [Mesh.of_slice(slice_)]
    with located_errors(annotations[-1].source if annotations else None):
        for each in meshes:
            each.require_slice(slice_)
        mesh = common_mesh(meshes)
    graph = on_mesh(graph, mesh) if meshes[1:] else graph
    wanted = propagated(graph, mesh)
    specs = [wanted.get(x) or replicated(x.type.ndim) for x in graph.parameters]
    return partition(graph, mesh, specs, [None] * len(graph.results), wanted)


def _outside_per_chip(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in () if isinstance(op, PerChip) else op.regions:
            yield from _outside_per_chip(inner)
