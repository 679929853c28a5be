"""Rematerialisation: where a graph does not fit in HBM, arrays are dropped and made again."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from tpusim.compiler.graph.liveness import reads_of
from tpusim.compiler.graph.memory_plan import Life, find_lives, peak, plan_memory, position_count
from tpusim.compiler.graph.tiling.emitter import AGAIN
from tpusim.ir import ops
from tpusim.ir.graph import Op, Region, Space, Value

_MOST_REPEATED_OPS = 64  # to make one array again
_FLOPS_PER_BYTE = 256  # roughly a TPU's ridge, to weigh arithmetic against traffic
_ATTEMPTS = 4


def rematerialize(region: Region, limit_bytes: int, spare: Mapping[Space, int]) -> Region:
    """The same graph if it fits, and otherwise one that comes as near to fitting as it can."""
    budget = limit_bytes
    for _ in range(_ATTEMPTS):
        plan = plan_memory(region, spare)
        if (excess := plan.used_bytes[Space.HBM] - limit_bytes) <= 0:
            break
        on_chip = {value for value, place in plan.places.items() if place.space is not Space.HBM}
        for _ in range(2 * len(region.ops)):
            held, smaller = _Moment(region, on_chip).lightened(budget)
            if smaller is None:
                break
            region = smaller
        if held > budget:
            break
        budget = held - excess // _ATTEMPTS - 1  # gaps between arrays waste some
    return region


class _Moment:
    """The position at which a graph holds the most."""

    def __init__(self, region: Region, on_chip: set[Value]) -> None:
        self.region, self.lives = region, find_lives(region)
        self.counted = [x for x in dict.fromkeys(self.lives.values()) if x.value not in on_chip]
        self.held, self.at = peak(self.counted, (life.size_bytes for life in self.counted))
        self.positions = list(accumulate(map(position_count, region.ops)))
        self.makers = {value: op for op in region.ops for value in op.results}
        self.readers: dict[Life, list[int]] = defaultdict(list)  # as places in the list of ops
        for place, op in enumerate(region.ops):
            for value in reads_of(op) if not isinstance(op, ops.Reshape) else ():
                if value in self.lives:
                    self.readers[self.lives[value]].append(place)

    def lightened(self, budget: int) -> tuple[int, Region | None]:
        """What it holds, and the graph that drops the array which is cheapest for its size."""
        if self.held <= budget:
            return self.held, None
        results = {self.lives.get(value) for value in self.region.results}
        choices = []
        for life in (x for x in self.counted if x.first < self.at < x.last and x not in results):
            readers = self.readers[life]
            later = readers[bisect_right([self.positions[x] for x in readers], self.at - 1) :]
            is_plain = not any(self.region.ops[x].open_regions for x in later)
            if later and is_plain and self.positions[later[0]] > self.at:
                recipe = self._recipe(life, later)
                if recipe:
                    choices.append((life.size_bytes / self._cost(recipe), later, recipe, life))
        if not choices:
            return self.held, None
        _, later, recipe, life = max(choices, key=lambda choice: choice[0])
        return self.held, self._repeated(life, later, recipe)

    def _recipe(self, life: Life, later: list[int]) -> list[Op] | None:
        """The ops that make it from what is still there when it is next read."""
        needed_at, recipe = self.positions[later[0]], dict[Op, None]()
        operands = (x for place in later for x in self.region.ops[place].operands)
        waiting = [x for x in operands if self.lives.get(x) is life]
        while waiting:
            value = waiting.pop()
            own = self.lives.get(value)
            if own is None or (own is not life and own.last >= needed_at):
                continue
            maker = self.makers.get(value)
            if maker is None or not isinstance(maker, ops.Fusion | ops.Reshape):
                return None
            if maker not in recipe:
                recipe[maker] = None
                waiting += maker.operands
            if len(recipe) > _MOST_REPEATED_OPS:
                return None
        return [op for op in self.region.ops if op in recipe]

    def _cost(self, recipe: list[Op]) -> float:
        fusions = [op for op in recipe if isinstance(op, ops.Fusion)]
        arrays = [self.lives.get(x) for op in fusions for x in (*op.operands, *op.results)]
        flops = sum(
            x.flops for op in fusions for x in op.body.ops if isinstance(x, ops.Contraction)
        )
        return sum(life.size_bytes for life in arrays if life) + flops / _FLOPS_PER_BYTE

    def _repeated(self, life: Life, later: list[int], recipe: list[Op]) -> Region:
        fresh = {value: Value(value.type) for op in recipe for value in op.results}
        copies = [op.on(*(fresh.get(x, x) for x in op.operands)) for op in recipe]
        for copy in copies:
            copy.results = tuple(fresh[x] for x in copy.results)
            if isinstance(copy, ops.Fusion):
                copy.name = copy.name.removesuffix(AGAIN) + AGAIN
        own = {old: new for old, new in fresh.items() if self.lives.get(old) is life}
        body = list(self.region.ops)
        for place in later:
            body[place] = replace(body[place])
            body[place].rename(own)
        body[later[0] : later[0]] = copies
        read = {*self.region.results, *(x for op in body for x in reads_of(op))}
        kept = [op for op in body if op not in recipe or not read.isdisjoint(op.results)]
        return Region(self.region.parameters, kept, self.region.results)
