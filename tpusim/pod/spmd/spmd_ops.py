"""The ops that only a sharded program has. The compiler never sees them.

Annotations come from the user's program, and the partitioner replaces them with collectives.
"""

from tpusim.ir import Op
from tpusim.pod.spmd.partition_specs import Axes, Spec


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


class Collective(Op):
    """Among the chips along `axes`. It combines their shards, and may split the result."""

    axes: Axes
    fold: str | None = None  # the reducer that combines them
    join: int | None = None  # or else the dimension along which they are concatenated
    split: int | None = None  # the dimension along which the result is shared out


class AllReduce(Collective):
    opcode = "all_reduce"


class ReduceScatter(Collective):
    opcode = "reduce_scatter"


class AllGather(Collective):
    opcode = "all_gather"


class AllToAll(Collective):
    opcode = "all_to_all"


class Permute(Collective):
    """Each chip passes its shard to the next."""

    opcode = "permute"
