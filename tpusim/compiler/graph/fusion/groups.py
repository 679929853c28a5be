"""A fusion as it grows, from its result towards its inputs.

An op may join if its tiles can be made cheaply for at least one of the group's *probes*: plans
for the smallest tiles of the result. So the rules that write kernels also decide what fuses.
"""

import math
from collections import Counter
from collections.abc import Set

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion.epilogues import is_cheap
from tpusim.compiler.graph.tiling.step_plan import Plan, least_plans, least_sizes
from tpusim.compiler.graph.tiling.tile_rules import TILE_RULES
from tpusim.compiler.graph.tiling.tiles import (
    Range,
    Step,
    Tile,
    Untileable,
    fits_vmem,
    max_vregs,
    operand_bytes,
    vregs_of,
)
from tpusim.ir import Op, Value, ops
from tpusim.memory.layout import LANES, SUBLANES

MAX_OPS, MAX_WINDOWS = 256, 48
_MAX_REPEATS = 2.1
_MAX_DOT_REPEATS = 1.1
_DWARFS = 8  # in size
_SQUARE = 6  # a side at which the halo of a 3 × 3 window is well within `_MAX_REPEATS`


class Group:
    def __init__(
        self, root: Op, position: int, dot: Op | None, chip: Chip, dequantized: Set[Value]
    ) -> None:
        self.dequantized = dequantized
        self.position, self.chip, shape = position, chip, root.result.type.shape
        self.ops: list[Op] = []  # last first
        self.work = 0  # how many of them are not cheap
        self.outputs: list[Value] = []
        self.hero: Op | None = None  # its one dot or convolution, or its first long reduction
        self.prologue: set[Value] = set()  # what only the hero's operands are made from
        self.broadcast: set[Value] = set()  # what the operands of its broadcasts are made from
        self.probes = [Plan(shape, sizes, chip) for sizes in least_sizes(shape, chip)]
        if len(shape) == 4:  # a pool's windows may overlap along both of the leading axes
            square = *(min(n, _SQUARE) for n in shape[:2]), *self.probes[0].sizes[2:]
            self.probes += [Plan(shape, square, chip)] * (square != self.probes[0].sizes)
        self.reason = ""  # why its root did not join a user
        if refusal := self.join(root, is_output=True, dot=dot):
            plan = next(least_plans(root, chip), None)  # the smallest tile is likeliest to fit
            if plan is None:
                raise Untileable(refusal)
            self.probes = [plan]
            self._note(root, True, dot or (root if self.probes[0].chunks > 1 else None))

    def join(self, op: Op, *, is_output: bool, dot: Op | None = None) -> str:
        """Add `op`, leaving room for the `dot` whose epilogue it ends. Returns why not, or ""."""
        if self.work >= MAX_OPS and not (op is self.hero or is_cheap(op)):
            return f"its user's fusion has {MAX_OPS} ops already"
        taken, reasons, hero = [], Counter[str](), dot
        for probe in self.probes:
            try:
                steps = probe.steps_for(op, is_output)
                if op is not self.hero:
                    hero = op if any(step.chunks > 1 for step in steps.values()) else hero
                    self._require_cheap(probe, op, steps, hero)
                taken.append((probe, steps))
            except Untileable as refusal:
                reasons[str(refusal)] += 1
        if not taken:
            return reasons.most_common(1)[0][0]
        for probe, steps in taken:
            probe.add(op, steps, is_output)
        self.probes = [probe for probe, _ in taken]
        self._note(op, is_output, hero)
        return ""

    def wants_turned(self, transpose: Op, is_computed: bool) -> bool:
        """Whether to store a transpose: it is dear to read through, and cheap to write."""
        return (is_computed or self._dwarfs(transpose)) and self._reads_sparsely(transpose)

    def _reads_sparsely(self, op: Op) -> bool:
        """Whether, with `op` taken, it would use one row of each tile that it fetches."""
        if all(isinstance(member, ops.Reshape) for member in self.ops):
            return False  # a mere copy is free to take any tile
        try:
            steps = self.probes[0].steps_for(op, False).values()
        except Untileable:
            return False
        needs = [need for step in steps for need in step.needs if len(need[1]) > 1]
        return any(tile[-2].size == 1 < value.type.shape[-2] for value, tile in needs)

    def _dwarfs(self, op: Op) -> bool:
        """Whether `op` feeds a dot that reads or writes a far larger array."""
        if not isinstance(self.hero, ops.DotGeneral) or op.result not in self.prologue:
            return False
        largest = max(x.type.size for x in (*self.hero.operands, self.hero.result))
        return largest >= _DWARFS * op.result.type.size

    def _note(self, op: Op, is_output: bool, hero: Op | None) -> None:
        self.ops.append(op)
        self.work += not is_cheap(op)
        self.outputs += [op.result] * is_output
        self.hero = self.hero or hero
        if op is self.hero or op.result in self.prologue:
            self.prologue.update(op.operands)
        if isinstance(op, ops.Broadcast) or op.result in self.broadcast:
            self.broadcast.update(op.operands)

    def _require_cheap(self, probe: Plan, op: Op, steps: dict[Tile, Step], hero: Op | None) -> None:
        if hero and self.hero and not self._runs_beside_hero(probe, hero, steps):
            raise Untileable(f"its user's fusion has a {self.hero.opcode} already")
        needs = {need for step in steps.values() for need in step.needs}
        fresh = [(x, tile) for x, tile in needs if tile not in probe.wanted.get(x, ())]
        windows = sum(len(tiles) for x, tiles in probe.wanted.items() if x.constant is None)
        if len(fresh) > len(steps) and windows + len(fresh) > MAX_WINDOWS:
            raise Untileable("the fusion would read too many blocks at each step")
        feeds_dot = op.result in self.prologue and isinstance(self.hero, ops.Contraction)
        if isinstance(hero, ops.Contraction):
            self._require_full_mxu(probe, hero, list(steps))
        elif not all(fits_vmem(t, self.chip) or self._is_for_dot(op, steps, t) for _, t in needs):
            raise Untileable("the least tile of the fusion would not fit in VMEM")
        elif not is_cheap(op) and (hero or not feeds_dot):
            self._require_little_repeated(probe, op, steps, hero)

    def _runs_beside_hero(self, probe: Plan, op: Op, steps: dict[Tile, Step]) -> bool:
        """Whether both are long reductions, of as many chunks, and neither needs the other."""
        return (
            isinstance(self.hero, ops.Reduce)
            and isinstance(op, ops.Reduce)
            and all(step.chunks == probe.chunks for step in steps.values())
            and probe.streamed.isdisjoint((op.result, tile) for tile in steps)
        )

    def _is_for_dot(self, op: Op, steps: dict[Tile, Step], tile: Tile) -> bool:
        """Whether `op` is in the prologue and needs no larger a tile than the dot would accept."""
        feeds_dot = op.result in self.prologue and isinstance(self.hero, ops.DotGeneral)
        most = max(map(vregs_of, steps))
        if isinstance(op, ops.Transpose) and self._dot_accepts(op.operands[0], tile):
            most *= 2  # its operand may be half padding, as keys 64 wide are
        if op.result in self.dequantized and op.result in self.prologue:
            return vregs_of(tile) <= 2 * most  # a tile may start and end within a block of scales
        return feeds_dot and vregs_of(tile) <= most

    def _require_little_repeated(
        self, probe: Plan, op: Op, steps: dict[Tile, Step], hero: Op | None
    ) -> None:
        repeats = probe.repeats(op.result, list(steps))
        tiles = [tile for step in steps.values() for _, tile in step.needs]
        work = max(math.prod(size for _, size in tile) for tile in (*steps, *tiles, ()))
        is_slight = work * len(steps) <= max(math.prod(probe.sizes) // 4, 1) and not hero
        if (repeats > _MAX_REPEATS and not is_slight) or (hero and len(steps) > 1):
            raise Untileable("its user would compute each element of it several times")

    def _require_full_mxu(self, probe: Plan, dot: Op, tiles: list[Tile]) -> None:
        (tile, *others), shape = tiles, dot.result.type.shape
        if others or probe.repeats(dot.result, tiles) > _MAX_DOT_REPEATS:
            raise Untileable(f"its user would repeat the {dot.opcode}")
        if tile[-1].size < min(shape[-1], LANES) or tile[-2].size < min(shape[-2], SUBLANES):
            raise Untileable("its user's tiles are too narrow for the MXU")
        for value, needed in TILE_RULES[type(dot)](dot, tile, self.chip).needs:
            if not self._dot_accepts(value, needed):
                raise Untileable(f"its user needs whole rows, too long for the {dot.opcode}")

    def _dot_accepts(self, value: Value, tile: Tile) -> bool:
        """A whole matrix is fetched only once, and a whole array has only one buffer."""
        wholes = list(map(Range.is_whole, tile, value.type.shape))
        most = (24 if all(wholes) else 16 if all(wholes[-2:]) else 8) * max_vregs(self.chip)
        return vregs_of(tile) * operand_bytes(value) <= most
