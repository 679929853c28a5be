"""The fusion pass. Going from last to first, each op joins its users or starts a fusion."""

import math
from collections import defaultdict
from collections.abc import Set
from dataclasses import replace

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion import xla_rules
from tpusim.compiler.graph.fusion.chains import Chains
from tpusim.compiler.graph.fusion.columns import with_columns_as_rows
from tpusim.compiler.graph.fusion.epilogues import (
    find_dequantization,
    find_epilogues,
    is_cheap,
    weigh_prologues,
)
from tpusim.compiler.graph.fusion.groups import Group
from tpusim.compiler.graph.fusion.interleaved_batches import has_room_for_batches
from tpusim.compiler.graph.fusion.outlining import outlined, tiled_operands
from tpusim.compiler.graph.fusion.policy import Policy
from tpusim.compiler.graph.tiling.tile_rules import TILE_RULES
from tpusim.ir import Op, Region, Shape, Source, Trait, Value, ops
from tpusim.memory.layout import SUBLANES, as_matrices, hbm_bytes
from tpusim.numerics.formats import INT32

_MAX_PROLOGUE_OPS = 8  # the vector unit can hide about this many behind a dot
_NEGLIGIBLE_BYTES = 1 << 17
_NEAREST = 2  # of an array's other readers, how many an op tries to join

Reasons = dict[Op, str]  # for a fusion, why it was not merged with the one that reads it


def fuse(region: Region, chip: Chip, policy: Policy = Policy.FULL) -> tuple[Region, Reasons]:
    """Afterwards all arithmetic is in `fusion` ops."""
    reasons: Reasons = {}
    return _FusionPass(region, chip, policy, reasons, find_dequantization(region)).fused(), reasons


def stored_copy(region: Region) -> Region:
    """For a graph that would run no kernel: the same, with one that copies its first array."""
    if sent := {op.result: op for op in region.ops if isinstance(op, ops.Collective)}:
        waits = (at for at, op in enumerate(region.ops) if not sent.keys().isdisjoint(op.reads))
        return _with_idle_kernel(region, next(iter(sent.values())).source, next(waits, None))
    if offloaded := [op for op in region.walk() if isinstance(op, ops.BagOp)]:
        return _with_idle_kernel(region, offloaded[-1].source)
    if not (region.results or any(isinstance(op, ops.Expect) for op in region.ops)):
        return _with_idle_kernel(region, None)
    first = next(iter(region.results or region.ops[-1].operands))
    copy = ops.Reshape((first,), results=(Value(first.type),), shape=first.type.shape)
    results = (copy.result, *region.results[1:]) if region.results else ()
    fusion = replace(outlined([copy], [copy.result], None), name="copy")
    return Region(region.parameters, [*region.ops, fusion], results)


def _with_idle_kernel(region: Region, source: Source | None, place: int | None = None) -> Region:
    """The SparseCores or the links do all the work, if any, so the kernel only writes a word."""
    word = Value(Shape((), INT32), 0)
    write = ops.Broadcast((word,), results=(Value(Shape(1, INT32)),), shape=(1,), source=source)
    fusion = replace(outlined([write], [write.result], None), name="idle")
    before = region.ops[:place]
    return Region(region.parameters, [*before, fusion, *region.ops[len(before) :]], region.results)


def is_view(op: Op) -> bool:
    """Whether it is a reshape that leaves every element where it is in HBM."""
    if not isinstance(op, ops.Reshape):
        return False
    (_, old, old_columns), (_, new, columns) = (
        as_matrices(x.type.shape) for x in (*op.operands, op.result)
    )
    return columns == old_columns and (new == old or new % SUBLANES == old % SUBLANES == 0)


def _sheds_padding(view: Op) -> bool:
    """Whether it makes a long row a vector. Its producer writes less if it writes the vector."""
    kinds = view.operands[0].type, view.result.type
    old, new = (hbm_bytes(kind.shape or (1,), kind.format) for kind in kinds)
    return old >= 2 * new + _NEGLIGIBLE_BYTES


def _shapes(reduction: Op) -> tuple[tuple[int, ...], ...]:
    return reduction.operands[0].type.shape, reduction.result.type.shape


class _FusionPass:
    def __init__(
        self, region: Region, chip: Chip, policy: Policy, reasons: Reasons, dequantized: Set[Value]
    ) -> None:
        self.dequantized = dequantized
        self.region, self.chip, self.policy, self.reasons = region, chip, policy, reasons
        self.merge, self.as_xla = policy is not Policy.NONE, policy is Policy.XLA
        self.epilogues = find_epilogues(region, self.as_xla) if self.merge else {}
        self.chains = Chains(region, self.epilogues)
        self.weights = weigh_prologues(region, self.epilogues)
        if self.as_xla:
            self.weights |= self.chains.weights
        self.producers = {value: op for op in region.ops for value in op.results}
        self.readers: dict[Value, dict[Group, None]] = defaultdict(dict)  # that read its tiles
        self.needed_at = dict.fromkeys(region.results, math.inf)  # first use from memory
        self.reductions: dict[tuple[Value, object], list[Group]] = defaultdict(list)  # by array
        self.placed: list[Group | Op] = []  # last first

    def fused(self) -> Region:
        for position, op in reversed(list(enumerate(self.region.ops))):
            if isinstance(op, ops.Constant):
                self.placed += [op] * (op.result in self.needed_at)
            elif type(op) not in TILE_RULES:
                self._keep(op, position)
            elif (is_cheap(op) and op not in self.epilogues) or self._is_worth_repeating(op):
                self._duplicate(op, position)
            elif self.readers[op.result] or op.result in self.needed_at:
                self._place(op, position)
        fused: list[Op] = []
        for item in reversed(self.placed):
            if isinstance(item, Group):
                fused.append(outlined(item.ops[::-1], item.outputs, item.hero))
                self.reasons.update({fused[-1]: item.reason} if item.reason else {})
            else:
                fused.append(item)
        region = Region(self.region.parameters, fused, self.region.results)
        changed = with_columns_as_rows(region, self.chip) if self.merge else {}
        self.reasons |= {new: self.reasons[op] for op, new in changed.items() if op in self.reasons}
        return replace(region, ops=[changed.get(op, op) for op in fused])

    def _keep(self, op: Op, position: int) -> None:
        if op.has(Trait.INDIRECT):
            op = outlined([op], [op.result], op)
            if self.readers[op.result]:
                self.reasons[op] = "its addresses come from data, so it is a kernel of its own"
        elif not isinstance(op, ops.Fusion):
            settings = self.chip, self.policy, self.reasons, self.dequantized
            passes = (_FusionPass(r, *settings) for r in op.regions)
            op = replace(op, regions=tuple(inner.fused() for inner in passes))
        self.placed.append(op)
        for value in op.reads:
            self._store(value, position)

    def _is_worth_repeating(self, op: Op) -> bool:
        if self.merge and op.result in self.dequantized:
            return True
        readers = self.readers[op.result]
        is_stored = op.result in self.needed_at or op.has(Trait.REDUCTION)
        if not self.merge or is_stored or len(readers) < 2:
            return False
        # We would sooner fuse the readers, but a long reduction must finish before its users start.
        if not (self.as_xla or any(isinstance(group.hero, ops.Reduce) for group in readers)):
            return False
        refusals = (self._join_refusal(group, op, False) for group in readers)
        return self.chains.is_worth_repeating(op.result) and not any(refusals)

    def _duplicate(self, op: Op, position: int) -> None:
        """A cheap op goes into every fusion that reads it."""
        reason = ""
        self.chains.repeat(op)
        # Unfused, an op still broadcasts its own operands.
        is_free = isinstance(op, ops.Broadcast | ops.Iota) or (is_view(op) and self.merge)
        producer = self.producers.get(op.operands[0]) if op.operands else None
        is_computed = bool(producer and type(producer) in TILE_RULES and not is_cheap(producer))
        is_free |= isinstance(op, ops.Convert) and op.operands[0].constant is not None
        for group in self.readers[op.result]:
            if not (self.merge or is_free):
                refusal = "fusion is off"
            elif isinstance(op, ops.Transpose) and group.wants_turned(op, is_computed):
                refusal = "its user would fetch a whole tile for each row of it"
            else:
                refusal = self._join(group, op, is_output=False)
            if refusal:
                reason = refusal
                self._store(op.result, group.position)
        if op.result not in self.needed_at:
            return
        if is_view(op) and not (self.merge and is_computed and _sheds_padding(op)):
            self.placed.append(op)
            self._store(op.operands[0], position)
        else:
            self._start(op, position, reason)

    def _place(self, op: Op, position: int) -> None:
        readers = sorted(self.readers[op.result], key=lambda group: group.position)
        first, others = next(iter(readers), None), readers[1:]
        due = self.needed_at.get(op.result)
        if first is None:
            reason = ""
        elif not self.merge:
            reason = "fusion is off"
        elif due is not None and due <= first.position:
            reason = "it is needed in memory before its user runs"
        else:
            is_output = bool(others) or due is not None
            reason = self._join_refusal(first, op, is_output) or self._join(first, op, is_output)
            if not reason:
                return
        if not (self.merge and self._join_sibling(op, first)):
            self._start(op, position, reason)

    def _join_refusal(self, group: Group, op: Op, is_output: bool) -> str:
        hero = group.hero
        if self.as_xla and (refusal := xla_rules.reduction_refusal(op, group)):
            return refusal
        if isinstance(hero, ops.Contraction) and op.result in group.prologue:
            if op in self.epilogues:
                return f"it ends one {self.epilogues[op].opcode}, and its user is another product"
            visits = xla_rules.visits(op.result, hero) if self.as_xla else 1
            if is_output or self.weights[op.result] * visits > _MAX_PROLOGUE_OPS:
                return f"it costs too much to repeat for each tile of the {hero.opcode}"
        if op is not hero and self._would_refetch(group, op):
            return "its user needs whole rows, too long for all the batches in a memory tile"
        # A counter must stay apart from data, so that a run on shapes can compute it.
        kind, root = op.result.type, group.ops[0].result.type
        if is_output and kind.size == 1 and not kind.format.is_float:
            return "control flow may depend on it" if root.size > 1 or root.format.is_float else ""
        return ""

    def _would_refetch(self, group: Group, op: Op) -> bool:
        """Whether the dot that `op` ends would fetch an operand's tiles several times.

        That matters only if the operand is larger than the result, which fusing saves reading.
        """
        dot = self._dot(op)
        if not dot or dot.result.type.size >= max(x.type.size for x in dot.operands):
            return False
        return not any(has_room_for_batches(x, op, dot, self.producers) for x in group.probes)

    def _join_sibling(self, op: Op, reader: Group | None) -> bool:
        """Join a fusion that makes a result of the same shape from the same array."""
        kind = op.result.type
        if isinstance(op, ops.Reduce | ops.FoldedReduce):
            arrays = self.chains.arrays_behind(op.operands[0])
            near = {group for x in arrays for group in self.reductions[x, _shapes(op)][-_NEAREST:]}
            siblings = sorted(near, key=lambda group: group.position)
        elif op.has(Trait.ELEMENTWISE) and op not in self.epilogues and kind.size > 1:
            shared = (x for x in op.operands if x.type.size == kind.size)
            siblings = [group for x in shared for group in list(self.readers[x])[-_NEAREST:]]
        else:
            return False
        due = min(self.needed_at.get(op.result, math.inf), reader.position if reader else math.inf)
        for group in siblings:
            is_free = not group.hero or type(group.hero) is type(op)
            alike = is_free and group.ops[0].result.type.shape == kind.shape
            if alike and group.position < due and not self._join(group, op, is_output=True):
                return True
        return False

    def _join(self, group: Group, op: Op, is_output: bool) -> str:
        dot = None if op is group.hero else self._dot(op)
        refusal = group.join(op, is_output=is_output, dot=dot)
        if not refusal:
            self._reads(group, op)
        return refusal

    def _start(self, op: Op, position: int, reason: str) -> None:
        group = Group(op, position, self._dot(op), self.chip, self.dequantized)
        group.reason = reason
        self.placed.append(group)
        self._reads(group, op)

    def _dot(self, op: Op) -> Op | None:
        return self.epilogues.get(op, op if isinstance(op, ops.Contraction) else None)

    def _reads(self, group: Group, op: Op) -> None:
        if isinstance(op, ops.Reduce | ops.FoldedReduce):
            for array in self.chains.arrays_behind(op.operands[0]):
                self.reductions[array, _shapes(op)].append(group)
        tiled = tiled_operands(op)
        for value in op.operands[:tiled]:
            self.readers[value][group] = None
        for start in op.operands[tiled:]:
            if start.constant is None:
                self._store(start, group.position)

    def _store(self, value: Value, position: int) -> None:
        self.needed_at[value] = min(self.needed_at.get(value, math.inf), position)
