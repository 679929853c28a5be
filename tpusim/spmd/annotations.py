"""The ops that say how a program is sharded. The partitioner replaces them with collectives."""

from tpusim.ir import Op
from tpusim.spmd.partition_specs import Axes, Spec


class Annotation(Op):
    """Each is made by its namesake in `constraints`."""


class Constrain(Annotation):
    opcode = "constrain"
    spec: Spec


class PerChip(Annotation):
    opcode, variadic, region_titles = "per_chip", True, ("body",)
    in_specs: list[Spec]
    out_specs: list[Spec]
    partial: Axes


class Pipeline(Annotation):
    opcode, variadic, region_titles = "pipeline", True, ("layer",)
    axis: str
    microbatches: int
