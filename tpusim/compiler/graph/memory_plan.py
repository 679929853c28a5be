"""Gives each array of a graph a memory and an offset in it, before the program runs.

Time is an op's position, with the ops of branches and loops counted where they stand. Arrays whose
live ranges do not overlap may share their bytes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.chips import Chip
from tpusim.ir import Op, Region, Space, Value, ops
from tpusim.memory.layout import hbm_bytes


@dataclass(eq=False)
class LiveRange:
    """The positions between which an array is live. Its views share the range."""

    value: Value
    size_bytes: int
    first: int
    last: int
    only_fusions: bool  # only fusions write and read it, so it may be placed in any memory


class Place(NamedTuple):
    space: Space
    offset: int
    live: LiveRange


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[Value, Place]
    used_bytes: Mapping[Space, int]

    def spaces(self, values: Iterable[Value]) -> tuple[Space, ...]:
        return tuple(self.places[x].space if x in self.places else Space.HBM for x in values)


def spare_bytes(region: Region, chip: Chip, cores: int) -> dict[Space, int]:
    """What the kernels leave free on the chip, fastest first. Each core has its own VMEM."""
    kernels = [op.kernel for op in region.walk() if isinstance(op, ops.KernelCall)]
    taken = max([chip.vmem_limit_bytes, *(kernel.vmem_limit_bytes or 0 for kernel in kernels)])
    uses_cmem = any(buffer.space is Space.CMEM for kernel in kernels for buffer in kernel.scratch)
    return {
        Space.VMEM: chip.vmem_bytes - taken if cores == 1 else 0,
        Space.CMEM: 0 if uses_cmem else chip.cmem_bytes,
    }


def plan_memory(region: Region, spare: Mapping[Space, int]) -> MemoryPlan:
    """The shortest live ranges go on the chip, while there is room. The rest go in HBM."""
    ranges = live_ranges(region)
    waiting = sorted(dict.fromkeys(ranges.values()), key=lambda live: live.last - live.first)
    found: dict[LiveRange, Place] = {}
    for space, capacity in spare.items():
        movable = [live for live in waiting if live.only_fusions and live not in found]
        found |= _packed(movable, space, capacity)
    rest = [live for live in waiting if live not in found]
    rest.sort(key=lambda live: (-live.size_bytes, live.first))
    # A program's inputs stay throughout, so they go first, in a row.
    inputs, offset = {ranges[value] for value in region.parameters}, 0
    for live in (live for live in rest if live in inputs):
        found[live] = Place(Space.HBM, offset, live)
        offset += live.size_bytes
    found |= _packed([live for live in rest if live not in inputs], Space.HBM, 1 << 62, offset)
    used = dict.fromkeys((Space.HBM, Space.CMEM, Space.VMEM), 0)
    for space, offset, live in found.values():
        used[space] = max(used[space], offset + live.size_bytes)
    return MemoryPlan({value: found[live] for value, live in ranges.items()}, used)


def live_ranges(region: Region) -> dict[Value, LiveRange]:
    walk = _Walk()
    walk.region(region)
    for value in region.parameters:
        walk.read(value, is_fusion=False)
    return walk.ranges


def peak(ranges: Iterable[LiveRange], sizes: Iterable[int]) -> tuple[int, int]:
    """The most bytes that are held at once, and when that first is."""
    spans = [(live.first, live.last + 1, size) for live, size in zip(ranges, sizes, strict=True)]
    firsts, ends, amounts = np.array(spans or [(0, 1, 0)], np.int64).T
    changes = np.zeros(ends.max() + 1, np.int64)
    np.add.at(changes, firsts, amounts)
    np.add.at(changes, ends, -amounts)
    held = changes.cumsum()
    return int(held.max()), int(held.argmax())


def position_count(op: Op) -> int:
    """How many positions an op takes, with those inside it."""
    return 1 + sum(position_count(inner) for region in op.open_regions for inner in region.ops)


def _packed(
    ranges: list[LiveRange], space: Space, capacity: int, base: int = 0
) -> dict[LiveRange, Place]:
    """First fit: each takes the lowest gap that is free throughout its range, if there is one."""
    taken = np.zeros((4, len(ranges)), np.int64)  # first, last, offset and end
    found: dict[LiveRange, Place] = {}
    for live in (live for live in ranges if live.size_bytes <= capacity):
        firsts, lasts, offsets, ends = taken[:, : len(found)]
        meeting = np.flatnonzero((firsts <= live.last) & (lasts >= live.first))
        meeting = meeting[np.argsort(offsets[meeting])]
        lows = np.maximum.accumulate(np.append(base, ends[meeting]))
        fits = np.append(offsets[meeting], capacity) - lows >= live.size_bytes
        if fits.any():
            offset = int(lows[fits.argmax()])
            taken[:, len(found)] = live.first, live.last, offset, offset + live.size_bytes
            found[live] = Place(space, offset, live)
    return found


class _Walk:
    def __init__(self) -> None:
        self.ranges: dict[Value, LiveRange] = {}
        self.now = 0
        self.reads: list[LiveRange] = []

    def region(self, region: Region) -> None:
        for value in region.parameters:
            self.make(value, is_fusion=False)
        for op in region.ops:
            self.op(op)
        for value in region.results:
            self.read(value, is_fusion=False)

    def op(self, op: Op) -> None:
        self.now += 1
        start, earlier_reads = self.now, len(self.reads)
        if isinstance(op, ops.Reshape) and op.operands[0] in self.ranges:
            self.ranges[op.result] = self.ranges[op.operands[0]]
            return
        for inner in op.open_regions:
            self.region(inner)
        if isinstance(op, ops.Loop):  # the next iteration reads it again
            for live in (live for live in self.reads[earlier_reads:] if live.first < start):
                live.last = self.now
        for value in op.operands:
            self.read(value, isinstance(op, ops.Fusion))
        for value in op.results if not isinstance(op, ops.Constant) else ():
            self.make(value, isinstance(op, ops.Fusion))
        if isinstance(op, ops.Literal):
            self.ranges[op.result].first = 0

    def make(self, value: Value, is_fusion: bool) -> None:
        size = hbm_bytes(value.type.shape or (1,), value.type.format)
        self.ranges[value] = LiveRange(value, size, self.now, self.now, is_fusion)

    def read(self, value: Value, is_fusion: bool) -> None:
        if live := self.ranges.get(value):
            live.last, live.only_fusions = self.now, live.only_fusions and is_fusion
            self.reads.append(live)
