"""Gives each array of a graph a memory and an offset in it, before the program runs.

Time is an op's position, with the ops of branches and loops counted where they stand. Arrays whose
times do not meet may share their bytes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.chips import Chip
from tpusim.ir import ops
from tpusim.ir.graph import Op, Region, Space, Value
from tpusim.memory.layout import hbm_bytes


@dataclass(eq=False)
class Life:
    """Of an array, which its views share."""

    value: Value
    size_bytes: int
    first: int
    last: int
    only_fusions: bool  # make it and read it, so the compiler may put it where it likes


class Place(NamedTuple):
    space: Space
    offset: int
    life: Life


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
    """The shortest lives go on the chip, while there is room. The rest go in HBM."""
    lives = find_lives(region)
    waiting = sorted(dict.fromkeys(lives.values()), key=lambda life: life.last - life.first)
    found: dict[Life, Place] = {}
    for space, capacity in spare.items():
        movable = [life for life in waiting if life.only_fusions and life not in found]
        found |= _packed(movable, space, capacity)
    rest = [life for life in waiting if life not in found]
    rest.sort(key=lambda life: (-life.size_bytes, life.first))
    # A program's inputs stay throughout, so they go first, in a row.
    inputs, offset = {lives[value] for value in region.parameters}, 0
    for life in (life for life in rest if life in inputs):
        found[life] = Place(Space.HBM, offset, life)
        offset += life.size_bytes
    found |= _packed([life for life in rest if life not in inputs], Space.HBM, 1 << 62, offset)
    used = dict.fromkeys((Space.HBM, Space.CMEM, Space.VMEM), 0)
    for space, offset, life in found.values():
        used[space] = max(used[space], offset + life.size_bytes)
    return MemoryPlan({value: found[life] for value, life in lives.items()}, used)


def find_lives(region: Region) -> dict[Value, Life]:
    walk = _Walk()
    walk.region(region)
    for value in region.parameters:
        walk.read(value, is_fusion=False)
    return walk.lives


def peak(lives: Iterable[Life], sizes: Iterable[int]) -> tuple[int, int]:
    """The most bytes that are held at once, and when that first is."""
    spans = [(life.first, life.last + 1, size) for life, size in zip(lives, sizes, strict=True)]
    firsts, ends, amounts = np.array(spans or [(0, 1, 0)], np.int64).T
    changes = np.zeros(ends.max() + 1, np.int64)
    np.add.at(changes, firsts, amounts)
    np.add.at(changes, ends, -amounts)
    held = changes.cumsum()
    return int(held.max()), int(held.argmax())


def position_count(op: Op) -> int:
    """How many positions an op takes, with those inside it."""
    return 1 + sum(position_count(inner) for region in op.open_regions for inner in region.ops)


def _packed(lives: list[Life], space: Space, capacity: int, base: int = 0) -> dict[Life, Place]:
    """Each in turn takes the lowest gap that is free throughout its life, if there is one."""
    taken = np.zeros((4, len(lives)), np.int64)  # first, last, offset and end
    found: dict[Life, Place] = {}
    for life in (life for life in lives if life.size_bytes <= capacity):
        firsts, lasts, offsets, ends = taken[:, : len(found)]
        meeting = np.flatnonzero((firsts <= life.last) & (lasts >= life.first))
        meeting = meeting[np.argsort(offsets[meeting])]
        lows = np.maximum.accumulate(np.append(base, ends[meeting]))
        fits = np.append(offsets[meeting], capacity) - lows >= life.size_bytes
        if fits.any():
            offset = int(lows[fits.argmax()])
            taken[:, len(found)] = life.first, life.last, offset, offset + life.size_bytes
            found[life] = Place(space, offset, life)
    return found


class _Walk:
    def __init__(self) -> None:
        self.lives: dict[Value, Life] = {}
        self.now = 0
        self.reads: list[Life] = []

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
        if isinstance(op, ops.Reshape) and op.operands[0] in self.lives:
            self.lives[op.result] = self.lives[op.operands[0]]
            return
        for inner in op.open_regions:
            self.region(inner)
        if isinstance(op, ops.Loop):  # the next turn reads it again
            for life in (life for life in self.reads[earlier_reads:] if life.first < start):
                life.last = self.now
        for value in op.operands:
            self.read(value, isinstance(op, ops.Fusion))
        for value in op.results if not isinstance(op, ops.Constant) else ():
            self.make(value, isinstance(op, ops.Fusion))
        if isinstance(op, ops.Literal):
            self.lives[op.result].first = 0

    def make(self, value: Value, is_fusion: bool) -> None:
        size = hbm_bytes(value.type.shape or (1,), value.type.format)
        self.lives[value] = Life(value, size, self.now, self.now, is_fusion)

    def read(self, value: Value, is_fusion: bool) -> None:
        if life := self.lives.get(value):
            life.last, life.only_fusions = self.now, life.only_fusions and is_fusion
            self.reads.append(life)
