"""From a whole program to the one that each chip runs, an op at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active, inline, recording, sourced_from
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.source_locations import cite
from tpusim.ir.traits import Trait
from tpusim.numerics.formats import BF16, F32
from tpusim.pod.spmd.collective_order import inputs_of
from tpusim.pod.spmd.partition_specs import Axes, Mesh, Spec, used, whole, without
from tpusim.pod.spmd.reshard import Resharder, Sharded
from tpusim.pod.spmd.sharding_rules import SHARDING_RULES, Cuts, Rule, accept, offers, spec_of
from tpusim.pod.spmd.shards import on_shards
from tpusim.pod.spmd.spmd_ops import Annotation, Constrain, PerChip, Pipeline
from tpusim.pod.spmd.stages import Tick, pipelined

MOST_OPS = 200_000
MOST_UNROLLED = 1024

_DEEPEST_REMADE = 16


@dataclass
class Partition:
    region: Region  # takes the inputs' shards and then the `positions`, and holds collectives
    positions: list[Axes] = field(default_factory=list)
    out_specs: list[Spec] = field(default_factory=list)
    useful: dict[Op, float] = field(default_factory=dict)  # below 1 where chips repeat an op
    ticks: dict[Op, Tick] = field(default_factory=dict)
    unsharded: list[Op] = field(default_factory=list)  # ops whose operands had to be gathered


def partition(
    graph: Region, mesh: Mesh, specs: Sequence[Spec], out_specs: Sequence[Spec | None]
) -> Partition:
    """A result with no spec keeps the sharding that reaches it."""
    types = list(map(mesh.shard_type, (value.type for value in graph.parameters), specs))
    with recording(types, in_kernel=False) as region, sourced_from(None):
        made, chip = Partition(region), Resharder(mesh)
        walker = _Partitioner(graph, made, chip)
        results = walker.region(graph, list(map(Sharded, region.parameters, specs)))
        pairs = zip(graph.results, results, out_specs, strict=True)
        results = [
            walker.final(value, x.spec if spec is None else spec) for value, x, spec in pairs
        ]
    region.parameters += tuple(chip.positions.values())
    region.results = tuple(x.value for x in results)
    made.positions, made.out_specs = list(chip.positions), [x.spec for x in results]
    return made


class _Partitioner:
    def __init__(self, graph: Region, made: Partition, chip: Resharder) -> None:
        self.made, self.chip, self.mesh = made, chip, chip.mesh
        self.known: dict[Value, Sharded] = {}
        self.uses = Counter([*graph.results, *(value for op in graph.ops for value in op.reads)])
        self.makers = {value: op for op in graph.walk() for value in op.results}
        # Broadcasts, iotas and what little is computed from them alone are made again in any
        # sharding that is wanted. This holds how many ops deep each is.
        self.remade: dict[Value, int] = {}

    def region(self, region: Region, arguments: Sequence[Sharded]) -> list[Sharded]:
        self.known.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            try:
                with sourced_from(op.source):
                    self.known.update(zip(op.results, self._op(op), strict=True))
            except Error as error:
                raise cite(error, op.source) from None
            if len(self.made.region.ops) > MOST_OPS:
                raise Error(f"a chip's program has over {MOST_OPS:,} ops; shard a part of it")
        return [self.known[value] for value in region.results]

    def final(self, value: Value, spec: Spec) -> Sharded:
        maker = self.makers.get(value)
        with sourced_from(maker.source if maker else None):
            return self._get(value, spec)

    def _get(self, value: Value, spec: Spec) -> Sharded:
        x = self.known[value]
        if value in self.remade and spec != x.spec:
            op = self.makers[value]
            rule = SHARDING_RULES[type(op)](op)
            x = self._cut(
                op, rule, accept(op, rule, zip(rule.result, spec, strict=True), self.mesh)
            )
        resharded = self.chip.reshard(x, spec)
        if x.partial:
            self.known[value] = resharded  # so that it is combined only once
        return resharded

    def _op(self, op: Op) -> list[Sharded]:
        operands = [self.known[value] for value in op.operands]
        match op:
            case ops.Outlined():
                return self.region(op.regions[0], operands)
            case Constrain():
                return [self._get(op.operands[0], op.spec)]
            case PerChip():
                return self._per_chip(op)
            case Pipeline():
                return [self._pipeline(op, operands)]
            case ops.Loop():
                return self._loop(op, operands)
            case _ if type(op) in SHARDING_RULES:
                return [self._ruled(op, SHARDING_RULES[type(op)](op), operands)]
        return self._whole(op)

    def _ruled(self, op: Op, rule: Rule, operands: list[Sharded]) -> Sharded:
        sizes = [v.type.size * v.type.format.itemsize * (v not in self.remade) for v in op.operands]
        offered = offers(rule, [x.spec for x in operands], sizes)
        cuts = accept(op, rule, offered, self.mesh)
        if (linear := self._stays_partial(op, rule, operands, cuts)) is not None:
            return self._cut(op, rule, cuts, linear)
        result = self._cut(op, rule, cuts)
        depths = [self.remade.get(value, _DEEPEST_REMADE) for value in op.operands]
        is_cheap = op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Reshape | ops.Transpose)
        if isinstance(op, ops.Broadcast | ops.Iota):
            self.remade[op.result] = 0
        elif is_cheap and max(depths) < _DEEPEST_REMADE:
            self.remade[op.result] = max(depths) + 1
        if rule.fixed:  # a table took these axes from the ids, and the rows go back to their chips
            kept = [(label, axes) for label, axes in offered if label in rule.result]
            result = self.chip.reshard(
                result, spec_of(rule.result, accept(op, rule, kept, self.mesh))
            )
        return result

    def _cut(self, op: Op, rule: Rule, cuts: Cuts, partial: Sharded | None = None) -> Sharded:
        """The op on shards. Operands that are partial as `partial` is stay so."""
        operands = [
            x
            if partial and (x := self.known[value]).partial
            else self._get(value, spec_of(labels, cuts))
            for value, labels in zip(op.operands, rule.operands, strict=True)
        ]
        spec, first = spec_of(rule.result, cuts), len(self.made.region.ops)
        value = on_shards(op, operands, spec, self.chip)
        self._note_useful(first, used(tuple(cuts.values())))
        folded = tuple(axis for axis in used(tuple(cuts.values())) if axis not in used(spec))
        if partial:
            return Sharded(value, spec, partial.partial + folded, partial.fold)
        return Sharded(value, spec, folded, rule.fold)

    def _stays_partial(
        self, op: Op, rule: Rule, operands: list[Sharded], cuts: Cuts
    ) -> Sharded | None:
        """A partial operand that the op can be applied to, to be combined later for less."""
        sides = zip(op.operands, operands, rule.operands, strict=True)
        partials = [(value, x, labels) for value, x, labels in sides if x.partial]
        if not partials or any(
            self.uses[value] > 1 or x.spec != spec_of(labels, cuts) for value, x, labels in partials
        ):
            return None
        x = partials[0][1]
        alike = all((each.partial, each.fold) == (x.partial, x.fold) for each in operands)
        match op:
            case ops.Reshape() | ops.Transpose():
                commutes = True
            case ops.Reduce():
                commutes = rule.fold == x.fold
            case ops.Convert():  # as on a real TPU, a sum that ends in bf16 is sent in bf16
                commutes = (x.value.type.format, op.result.type.format) == (F32, BF16)
            case ops.Add() | ops.Subtract():
                commutes = alike and x.fold == "add"
            case ops.Multiply() | ops.Divide():
                others = [value for value in op.operands if value is not partials[0][0]]
                in_place = isinstance(op, ops.Multiply) or operands[0] is x
                commutes = x.fold == "add" and in_place and all(map(self._is_constant, others))
            case _:
                commutes = False
        return x if commutes else None

    def _is_constant(self, value: Value) -> bool:
        while (op := self.makers.get(value)) and isinstance(op, ops.Broadcast | ops.Convert):
            value = op.operands[0]
        return value.constant is not None

    def _whole(self, op: Op) -> list[Sharded]:
        """The safe fallback: every chip runs all of the op."""
        reads = inputs_of(op)
        if any(used(self.known[value].spec) for value in reads) and not isinstance(op, ops.Expect):
            self.made.unsharded.append(op)
        values = {value: self._get(value, whole(value.type.ndim)).value for value in reads}
        first = len(self.made.region.ops)
        results = inline(Region((), [op], op.results), (), _unmarked, values)
        self._note_useful(first, ())
        return [Sharded(value, whole(value.type.ndim)) for value in results]

    def _loop(self, op: Op, state: list[Sharded]) -> list[Sharded]:
        """A loop that counts to a constant is unrolled, if anything in it is sharded."""
        sharded = any(used(self.known[value].spec) for value in inputs_of(op))
        marked = any(isinstance(inner, Annotation) for inner in op.regions[0].walk())
        for _ in range(MOST_UNROLLED if sharded or marked else 0):
            if not state[0].value.constant:
                break
            state = self.region(op.regions[0], state[1:])
        if state[0].value.constant == 0:
            return state[1:]
        rest = replace(op, operands=tuple(Value(value.type) for value in op.operands))
        self.known.update(zip(rest.operands, state, strict=True))
        return self._whole(rest)

    def _per_chip(self, op: PerChip) -> list[Sharded]:
        cuts, joins, partial = op.in_specs, op.out_specs, op.partial
        shards = [x.value for x in map(self._get, op.operands, cuts)]
        captured = inputs_of(replace(op, operands=()))
        values = {value: self._get(value, whole(value.type.ndim)).value for value in captured}
        first = len(self.made.region.ops)
        results = inline(op.regions[0], shards, values=values)
        self._note_useful(first, tuple({axis for spec in cuts for axis in used(spec)}))
        return [Sharded(value, spec, partial) for value, spec in zip(results, joins, strict=True)]

    def _pipeline(self, op: Pipeline, operands: list[Sharded]) -> Sharded:
        for value in inputs_of(replace(op, operands=())):
            spec = without(self.known[value].spec, (op.axis,))
            self.known[value] = self._get(value, spec)
        return pipelined(
            op, operands, self.chip, lambda xs: self.region(op.regions[0], xs)[0], self._during
        )

    def _during(self, ticks: list[Tick]) -> Iterator[Tick]:
        for tick in ticks:
            first = len(self.made.region.ops)
            yield tick
            for op in self.made.region.ops[first:]:
                self.made.ticks[op] = tick
                if op in self.made.useful:
                    self.made.useful[op] *= tick.stages * tick.busy_share

    def _note_useful(self, first: int, distinct: Axes) -> None:
        share = self.mesh.size(distinct) / self.mesh.chips
        self.made.useful.update(dict.fromkeys(active().region.ops[first:], share))


def _unmarked(op: Op) -> Sequence[Value] | None:
    if isinstance(op, PerChip | Pipeline):
        raise Error(
            f"{op.opcode} is under a branch or a loop that depends on data; move it outside"
        )
    return op.operands if isinstance(op, Constrain) else None
