"""Which arrays may be fetched ahead of their kernels, and the room that there is for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.graph.cross_program_prefetch import WholeArgument
from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.compiler.graph.memory_plan import MemoryPlan, spare_bytes
from tpusim.ir import Op, Region, Space, Value, ops


class PrefetchPlan(NamedTuple):
    space: Space  # where the blocks wait
    inputs: Mapping[Op, tuple[int, ...]]  # of each launch's kernel, those that may be prefetched
    room_bytes: Mapping[Op, int]  # that the memory plan leaves in `space` during each launch
    whole: WholeArgument | None

    def placed(self, op: Op, values: Sequence[Value], plan: MemoryPlan) -> tuple[Space, ...]:
        """The memory in which a launch finds each of its arrays."""
        whole, spaces = self.whole, plan.spaces(values)
        if not whole or whole.reader is not op:
            return spaces
        pairs = zip(values, spaces, strict=True)
        return tuple(Space.VMEM if value is whole.value else space for value, space in pairs)


def prefetch_room(region: Region, chip: Chip, cores: int) -> dict[Space, int]:
    """A block is for one core, so unlike an array it can wait in that core's own VMEM."""
    spare = spare_bytes(region, chip, 1)
    return spare | {Space.VMEM: spare[Space.VMEM] * cores}


def plan_prefetches(
    region: Region,
    launches: Mapping[Op, Launch],
    plan: MemoryPlan,
    spare: Mapping[Space, int],
    whole: WholeArgument | None = None,
) -> PrefetchPlan:
    space = max(spare, key=spare.__getitem__, default=Space.VMEM)
    ordered = list(_in_order(region))
    held = np.zeros(len(ordered) + 1, np.int64)
    for live in {place.live for place in plan.places.values() if place.space is space}:
        held[live.first : live.last + 1] += live.size_bytes
    if whole and space is Space.VMEM:
        first, last = (1 + ordered.index(op) for op in (whole.first_dot, whole.reader))
        held[first : last + 1] += whole.size_bytes
    room = (spare.get(space, 0) - held[1:]).clip(0).tolist()
    inputs = dict(_prefetchable(region, launches))
    return PrefetchPlan(space, inputs, dict(zip(ordered, room, strict=True)), whole)


def _in_order(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.open_regions:
            yield from _in_order(inner)


def _prefetchable(
    region: Region, launches: Mapping[Op, Launch]
) -> Iterator[tuple[Op, tuple[int, ...]]]:
    """A fusion's blocks of arrays that exist before the region starts, if their places do too."""
    computed: set[Value] = set()
    for op in region.ops:
        for inner in op.open_regions:
            yield from _prefetchable(inner, launches)
        if isinstance(op, ops.Fusion):
            launch = launches[op]
            exists = [op.operands[at] not in computed for at in launch.operands]
            spaces = [operand.block.space for operand in launch.kernel.inputs]
            if all(known for known, at in zip(exists, spaces, strict=True) if at is Space.SMEM):
                yield op, tuple(n for n, at in enumerate(spaces) if at is Space.VMEM and exists[n])
        is_offloaded = isinstance(op, ops.BagOp | ops.Collective)
        is_view = op not in launches and not op.regions and not is_offloaded
        if not is_view or not computed.isdisjoint(op.operands):
            computed.update(op.results)
