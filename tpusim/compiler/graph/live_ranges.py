"""When each array of a graph is live, and which arrays are the same memory.

Time is an op's position, with the ops of branches and loops counted where they stand.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

import numpy as np

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.memory.layout import hbm_bytes


@dataclass(frozen=True)
class Reuse:
    """The memory that passes from one array to another."""

    donated: Set[Value] = frozenset()  # the arguments that need not outlive the program
    in_place: Mapping[Value, Value] = field(default_factory=dict)  # each takes over its value's


NO_REUSE = Reuse()


@dataclass(eq=False)
class LiveRange:
    """The positions between which an array is live. Its views and its updates share the range."""

    value: Value
    size_bytes: int
    first: int
    last: int
    only_fusions: bool  # only fusions write and read it, so it may be placed in any memory
    is_overwritten: bool = False  # so it does not hold the same elements throughout


def live_ranges(region: Region, reuse: Reuse = NO_REUSE) -> dict[Value, LiveRange]:
    walk = _Walk(reuse)
    walk.region(region)
    for value in region.results:
        walk.read(value, is_fusion=False)
    for value in region.parameters:
        if value not in reuse.donated:
            walk.read(value, is_fusion=False)
    for op in region.walk():
        if isinstance(op, ops.Weight):  # the next run needs it too
            walk.read(op.result, is_fusion=False)
    merged: dict[LiveRange, LiveRange] = {}
    for donor in (walk.ranges[x] for x in region.parameters if x in reuse.donated):
        heir: LiveRange | None = donor
        while heir:
            merged[heir], donor.last = donor, max(donor.last, heir.last)
            donor.is_overwritten |= heir is not donor
            heirs = (walk.ranges[x] for x in walk.heirs.get(heir, ()))
            # One that can stay on the chip is better off there.
            fitting = (x for x in heirs if x.size_bytes <= donor.size_bytes and not x.only_fusions)
            heir = next((x for x in fitting if x not in merged), None)
    return {value: merged.get(live, live) for value, live in walk.ranges.items()}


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


class _Walk:
    def __init__(self, reuse: Reuse) -> None:
        self.reuse = reuse
        self.ranges: dict[Value, LiveRange] = {}
        self.now = 0
        self.reads: list[LiveRange] = []
        # What a range's last reader so far could write over it, should it be donated memory.
        self.heirs: dict[LiveRange, list[Value]] = {}
        self.sent: dict[LiveRange, Value] = {}  # for each collective's result that is in flight

    def region(self, region: Region) -> None:
        for value in region.parameters:
            self.make(value, is_fusion=False)
        for op in region.ops:
            self.op(op)

    def op(self, op: Op) -> None:
        self.now += 1
        if isinstance(op, ops.Reshape | ops.Relayout) and op.operands[0] in self.ranges:
            live = self.ranges[op.result] = self.ranges[op.operands[0]]
            if isinstance(op, ops.ToLayout):  # an argument takes only the room of its layout
                live.size_bytes = hbm_bytes(op.result.type.shape, op.result.type.format)
        elif isinstance(op, ops.Loop):
            self.loop(op)
        else:
            self.other(op)

    def other(self, op: Op) -> None:
        for inner in op.open_regions:
            self.region(inner)
            for value in inner.results:
                self.read(value, is_fusion=False)
        for value in op.operands:
            self.read(value, isinstance(op, ops.Fusion))
        for place, value in enumerate(op.results if not isinstance(op, ops.Constant) else ()):
            given = {self.ranges.get(side.results[place]) for side in op.open_regions}
            if len(given) == 1 and (same := given.pop()):  # whichever side is taken
                self.ranges[value] = same
            else:
                self.make(value, isinstance(op, ops.Fusion))
        if isinstance(op, ops.Collective):
            self.sent[self.ranges[op.result]] = op.operands[0]
        if isinstance(op, ops.Preloaded):
            self.ranges[op.result].first = 0
        if isinstance(op, ops.Fusion) and self.reuse.donated:
            self.bequeath(op)

    def loop(self, op: ops.Loop) -> None:
        start, earlier_reads = self.now, len(self.reads)
        self.region(op.body)
        for value in op.body.results:
            self.read(value, is_fusion=False)
        # The next iteration reads these again.
        again = {live for live in self.reads[earlier_reads:] if live.first < start}
        for value in op.operands:
            self.read(value, is_fusion=False)
        for live in again:
            live.last = self.now
            self.heirs.pop(live, None)
        for value in op.results:
            self.make(value, is_fusion=False)
        carries = op.operands[1:], op.body.parameters, op.body.results[1:], op.results
        for first, carry, following, last in zip(*carries, strict=True):
            for old, new in ((first, carry), (following, last)):
                if (held := self.ranges.get(old)) and held not in again:
                    self.heirs[held] = [new]

    def bequeath(self, fusion: ops.Fusion) -> None:
        """A result may overwrite an operand, if each step reads just the tile that it writes."""
        body, operands = fusion.body, [self.ranges.get(x) for x in fusion.operands]
        results = zip(body.results, fusion.results, strict=True)
        free = {inner: outer for inner, outer in results if outer not in self.reuse.in_place}
        for parameter, live in zip(body.parameters, operands, strict=True):
            if live and operands.count(live) == 1:
                made = (x for x in _elementwise_from(parameter, body) if x.type == parameter.type)
                self.heirs[live] = [free[x] for x in made if x in free]

    def make(self, value: Value, is_fusion: bool) -> None:
        if (old := self.reuse.in_place.get(value)) and (live := self.ranges.get(old)):
            self.ranges[value], live.is_overwritten = live, True
            self.read(value, is_fusion)
        else:
            size = hbm_bytes(value.type.shape or (1,), value.type.format)
            self.ranges[value] = LiveRange(value, size, self.now, self.now, is_fusion)

    def read(self, value: Value, is_fusion: bool) -> None:
        if live := self.ranges.get(value):
            live.last, live.only_fusions = self.now, live.only_fusions and is_fusion
            self.reads.append(live)
            self.heirs.pop(live, None)
            if sent := self.sent.pop(live, None):  # the links may read it until now
                self.read(sent, is_fusion=False)


def _elementwise_from(parameter: Value, body: Region) -> dict[Value, None]:
    """All that is computed from a parameter, if only elementwise ops compute it."""
    made = dict.fromkeys([parameter])
    for op in (op for op in body.ops if not made.keys().isdisjoint(op.operands)):
        if not op.has(Trait.ELEMENTWISE):
            return {}
        made[op.result] = None
    return made
