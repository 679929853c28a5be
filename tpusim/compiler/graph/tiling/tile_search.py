"""Chooses a fusion's tiles: an estimate draws up a short list, and simulation picks from it."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import combinations

from tpusim.chips import Chip
from tpusim.compiler.graph.tiling.cost_estimate import estimate
from tpusim.compiler.graph.tiling.emitter import Tiling
from tpusim.compiler.graph.tiling.step_plan import Plan, Sizes, grid_shape, least_sizes, units_of
from tpusim.compiler.graph.tiling.tiles import Untileable, even_size
from tpusim.errors import Error
from tpusim.ir import Region, Value, ops

_CLIMBS = 2  # hill climbs, each from one of the best of the `least_sizes`
_MAX_TRIED = 10
# The estimate is roughest for a short kernel, where the ends of the pipeline matter.
_TIMED_IF_SHORT, _TIMED_IF_LONG, _SHORT_CYCLES = 8, 3, 40  # the last in DMA latencies
_NEAR = 1.15  # a tiling that is estimated this much slower than the best is not simulated
_TRUSTED = 0.12  # the error of an estimate that counts as borne out
_SMALL_CYCLES = 3  # in DMA latencies; a kernel this short has nothing to gain

Score = tuple[float, float]  # how far it is over the limit of VMEM, and its cycles


def choose_tiling(
    body: Region,
    chip: Chip,
    cores: int,
    cycles: Callable[[Tiling], int],
    in_vmem: Container[Value],
    searches: bool,
) -> Tiling:
    """`cycles` simulates a tiling, and raises `Error` if it does not fit.

    Unless it `searches`, the first that fits is taken.
    """
    space = _Space(body, chip, cores, in_vmem)
    seeds = sorted(least_sizes(space.shape, chip), key=space.score)
    for seed in seeds[:_CLIMBS]:
        space.climb(seed)
    ranked = sorted(space.scores, key=space.scores.__getitem__)
    timed: dict[Tiling, int] = {}
    problem: Error = space.problem
    room, first = math.inf, 0.0
    latency = chip.dma_latency_seconds * chip.clock_hz
    failures = 0
    for tiling in ranked:
        guess, vmem_bytes = space.scores[tiling][1], space.vmem_bytes[tiling]
        most = _TIMED_IF_SHORT if first < _SHORT_CYCLES * latency else _TIMED_IF_LONG
        enough = len(timed) == most or guess > first * _NEAR or not searches
        if failures == _MAX_TRIED or (timed and (enough or first < _SMALL_CYCLES * latency)):
            break
        if vmem_bytes <= room and not (most == _TIMED_IF_LONG and space.is_beaten(tiling, timed)):
            try:
                timed[tiling], first = cycles(tiling), first or guess
            except Error as error:
                problem, room, failures = error, vmem_bytes * 0.8, failures + 1
    if not timed:
        raise problem
    return min(timed, key=timed.__getitem__)


class _Space:
    def __init__(self, body: Region, chip: Chip, cores: int, in_vmem: Container[Value]) -> None:
        self.body, self.chip, self.cores, self.in_vmem = body, chip, cores, in_vmem
        self.shape = grid_shape(body)
        reshapes = (op for op in body.ops if isinstance(op, ops.Reshape))
        reshaped = {n for op in reshapes for n in op.operands[0].type.shape}
        axes = zip(self.shape, units_of(self.shape), strict=True)
        self.ladders = [_ladder(length, unit, reshaped) for length, unit in axes]
        self.scores: dict[Tiling, Score] = {}
        self.vmem_bytes: dict[Tiling, float] = {}
        self.best: dict[Sizes, Score] = {}
        self.problem = Error("no tile suits every op of the fusion")

    def score(self, sizes: Sizes) -> Score:
        if sizes not in self.best:
            try:
                self.best[sizes] = min(self._variants(Plan.of(self.body, sizes, self.chip)))
            except Untileable as problem:
                self.best[sizes], self.problem = (math.inf, math.inf), problem
        return self.best[sizes]

    def is_beaten(self, tiling: Tiling, timed: Mapping[Tiling, int]) -> bool:
        """Whether a dot's tiling that ranks higher, with as many buffers, bore out its estimate.

        A dot's steps are the slowest to compile, and the estimate ranks them well.
        """
        rivals = (other for other in timed if other.depth == tiling.depth)
        is_dot = any(isinstance(op, ops.DotGeneral) for op in self.body.ops)
        return is_dot and any(abs(timed[x] / self.scores[x][1] - 1) < _TRUSTED for x in rivals)

    def climb(self, sizes: Sizes) -> None:
        while True:
            for moves in (self._steps, self._trades):
                near = min(moves(sizes), key=self.score, default=sizes)
                if self.score(near) < self.score(sizes):
                    sizes = near
                    break
            else:
                return

    def _variants(self, plan: Plan) -> Iterator[Score]:
        may_turn = plan.chunks == 1 and max(plan.counts[:-1], default=1) > 1 < plan.counts[-1]
        for depth in (2, 3)[: 1 + (math.prod(plan.counts) * plan.chunks > 2)]:
            tilings = [Tiling(plan.sizes, turn, depth) for turn in (False, True)[: 1 + may_turn]]
            (cycles, vmem_bytes), tiling = min(
                (estimate(plan, t, self.cores, self.in_vmem), t) for t in tilings
            )
            self.vmem_bytes[tiling] = vmem_bytes
            self.scores[tiling] = max(vmem_bytes / self.chip.vmem_limit_bytes, 1), cycles
            yield self.scores[tiling]

    def _moved(self, sizes: Sizes, axis: int, rungs: int) -> Sizes:
        ladder = self.ladders[axis]
        rung = min(max(ladder.index(sizes[axis]) + rungs, 0), len(ladder) - 1)
        return (*sizes[:axis], ladder[rung], *sizes[axis + 1 :])

    def _steps(self, sizes: Sizes) -> Iterator[Sizes]:
        for axis in range(len(sizes)):
            yield from (self._moved(sizes, axis, rungs) for rungs in (3, 1, -1, -2))

    def _trades(self, sizes: Sizes) -> Iterator[Sizes]:
        for first, second in combinations(range(len(sizes)), 2):
            for up, down in ((1, -1), (-1, 1), (2, -2), (-2, 2)):
                yield self._moved(self._moved(sizes, first, up), second, down)


def _ladder(length: int, unit: int, reshaped: set[int]) -> list[int]:
    """The sizes worth trying along a dimension, in order."""
    doubles = [unit << power for power in range((length // unit).bit_length())]
    sizes = {even_size(length, most, unit) for most in doubles}
    sizes |= {even_size(length, -(-length // 3), unit)}
    sizes |= {
        math.lcm(unit, inner) << power
        for inner in reshaped
        if length % inner == 0 and inner & (inner - 1)
        for power in range(0, length.bit_length(), 2)
    }
    return sorted({min(size, length) for size in (unit, *sizes, length)})
