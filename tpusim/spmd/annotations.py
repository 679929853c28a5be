"""The ops that say how a program is sharded. The partitioner replaces them with collectives."""

from tpusim.ir import Op, Shape, Trait
from tpusim.spmd.partition_specs import Axes, Mesh, Spec


class Annotation(Op):
    """Its specs, and the collectives in its region, name the axes of its own mesh."""

    traits = frozenset({Trait.GRAPH_ONLY, Trait.SIDE_EFFECT})
    mesh: Mesh

    def result_types(self) -> list[Shape]:
        return self.operand_types[:1]


class Constrain(Annotation):
    opcode = "constrain"
    traits = frozenset({Trait.GRAPH_ONLY, Trait.DATA_MOVEMENT})
    spec: Spec
    open_dims: tuple[int, ...] = ()  # which the partitioner may shard further


class PerChip(Annotation):
    opcode, arity, variadic, region_titles = "per_chip", 0, True, ("body",)
    in_specs: list[Spec]
    out_specs: list[Spec]
    partial: list[Axes]  # for each result, the axes along which it is a partial sum
    auto: Axes = ()  # along these, the body sees whole arrays and is partitioned in its turn

    def result_types(self) -> list[Shape]:
        shards = (value.type for value in self.regions[0].results)
        return list(map(self.mesh.global_type, shards, self.out_specs))


class Pipeline(Annotation):
    opcode, variadic, region_titles = "pipeline", True, ("layer",)
    axes: Axes
    microbatches: int
