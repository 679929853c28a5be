"""Turns a whole program into the one that each chip runs, in one forward pass.

Each op takes a sharding from its operands by its rule, and operands that disagree are resharded.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tpusim.errors import Error
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import active, inline, recording, sourced_from
from tpusim.ir.source_locations import located
from tpusim.numerics.formats import BF16, F32
from tpusim.spmd.annotations import Annotation, Constrain, PerChip, Pipeline
from tpusim.spmd.collective_order import inputs_of
from tpusim.spmd.op_partitioning import partition_op
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, axes_of, replicated, without
from tpusim.spmd.pipeline_parallel import Tick, partition_pipeline
from tpusim.spmd.reshard import Resharder, Sharded
from tpusim.spmd.sharding_rules import SHARDING_RULES, Rule, Sharding, propagate, spec_of

MAX_OPS = 200_000
MAX_UNROLLED = 1024

_DEEPEST_REMAT = 16


@dataclass
class Partition:
    region: Region  # takes the inputs' shards, the `axis_indices`, and the shards of the `weights`
    mesh: Mesh
    in_specs: list[Spec]
    axis_indices: list[Axes] = field(default_factory=list)
    out_specs: list[Spec] = field(default_factory=list)
    weights: list[tuple[ops.Weight | ops.Literal, Spec]] = field(default_factory=list)
    useful: dict[Op, float] = field(default_factory=dict)  # a share, below 1 if chips repeat it
    ticks: dict[Op, Tick] = field(default_factory=dict)
    unsharded: list[Op] = field(default_factory=list)  # ops whose operands had to be gathered


def partition(
    graph: Region, mesh: Mesh, specs: Sequence[Spec], out_specs: Sequence[Spec | None]
) -> Partition:
    """A result with no spec keeps the sharding that reaches it."""
    types = list(map(mesh.shard_type, (value.type for value in graph.parameters), specs))
    with recording(types, in_kernel=False) as region, sourced_from(None):
        output, resharder = Partition(region, mesh, list(specs)), Resharder(mesh)
        partitioner = _Partitioner(graph, output, resharder)
        found = partitioner.region(graph, list(map(Sharded, region.parameters, specs)))
        pairs = zip(found, out_specs, strict=True)
        wanted = [x.spec if spec is None else spec for x, spec in pairs]
        results = list(map(partitioner.final, graph.results, wanted))
    region.parameters += tuple(resharder.axis_indices.values())
    region.results = tuple(x.value for x in results)
    output.axis_indices, output.out_specs = list(resharder.axis_indices), [x.spec for x in results]
    return output


class _Partitioner:
    def __init__(self, graph: Region, output: Partition, resharder: Resharder) -> None:
        self.output, self.resharder, self.mesh = output, resharder, resharder.mesh
        self.values: dict[Value, Sharded] = {}
        self.uses = Counter([*graph.results, *(value for op in graph.ops for value in op.reads)])
        self.producers = {value: op for op in graph.walk() for value in op.results}
        # Broadcasts, iotas and cheap ops on them alone are rematerialised in any sharding that is
        # wanted, with no communication. This holds how many ops deep each is.
        self.remat_depth: dict[Value, int] = {}

    def region(self, region: Region, arguments: Sequence[Sharded]) -> list[Sharded]:
        self.values.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            try:
                with sourced_from(op.source):
                    self.values.update(zip(op.results, self._op(op), strict=True))
            except Error as error:
                raise located(error, op.source) from None
            if len(self.output.region.ops) > MAX_OPS:
                raise Error(f"a chip's program has over {MAX_OPS:,} ops; shard a part of it")
        return [self.values[value] for value in region.results]

    def final(self, value: Value, spec: Spec) -> Sharded:
        producer = self.producers.get(value)
        with sourced_from(producer.source if producer else None):
            return self._resharded(value, spec)

    def _resharded(self, value: Value, spec: Spec) -> Sharded:
        x = self.values[value]
        if value in self.remat_depth and spec != x.spec:
            op = self.producers[value]
            rule = SHARDING_RULES[type(op)](op)
            wanted = zip(rule.result, spec, strict=True)
            x = self._emit(op, rule, propagate(op, rule, wanted, self.mesh))
        resharded = self.resharder.reshard(x, spec)
        if x.partial:
            self.values[value] = resharded  # so that it is combined only once
        return resharded

    def _op(self, op: Op) -> list[Sharded]:
        operands = [self.values[value] for value in op.operands]
        match op:
            case ops.Outlined():
                return self.region(op.regions[0], operands)
            case Constrain():
                return [self._resharded(op.operands[0], op.spec)]
            case PerChip():
                return self._per_chip(op)
            case Pipeline():
                return [self._pipeline(op, operands)]
            case ops.Loop():
                return self._loop(op, operands)
            case _ if type(op) in SHARDING_RULES:
                return [self._by_rule(op, SHARDING_RULES[type(op)](op), operands)]
        return self._replicate(op)

    def _by_rule(self, op: Op, rule: Rule, operands: list[Sharded]) -> Sharded:
        sizes = [
            v.type.format.nbytes(v.type.size) * (v not in self.remat_depth) for v in op.operands
        ]
        candidates = rule.candidates([x.spec for x in operands], sizes)
        sharding = propagate(op, rule, candidates, self.mesh)
        if (linear := self._deferred_partial(op, rule, operands, sharding)) is not None:
            return self._emit(op, rule, sharding, linear)
        result = self._emit(op, rule, sharding)
        depths = [self.remat_depth.get(value, _DEEPEST_REMAT) for value in op.operands]
        is_cheap = op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Reshape | ops.Transpose)
        if isinstance(op, ops.Broadcast | ops.Iota):
            self.remat_depth[op.result] = 0
        elif is_cheap and max(depths) < _DEEPEST_REMAT:
            self.remat_depth[op.result] = max(depths) + 1
        if rule.fixed:  # a table took these axes from the ids, and the rows go back to their chips
            kept = [(factor, axes) for factor, axes in candidates if factor in rule.result]
            spec = spec_of(rule.result, propagate(op, rule, kept, self.mesh))
            result = self.resharder.reshard(result, spec)
        return result

    def _emit(
        self, op: Op, rule: Rule, sharding: Sharding, partial: Sharded | None = None
    ) -> Sharded:
        """Emit the op on shards. With `partial`, partial operands are not reduced first."""
        operands = [
            x
            if partial and (x := self.values[value]).partial
            else self._resharded(value, spec_of(factors, sharding))
            for value, factors in zip(op.operands, rule.operands, strict=True)
        ]
        spec, first = spec_of(rule.result, sharding), len(self.output.region.ops)
        value = partition_op(op, operands, spec, self.resharder)
        self._record_useful(first, axes := axes_of(tuple(sharding.values())))
        reduced = tuple(axis for axis in axes if axis not in axes_of(spec))
        if partial:
            return Sharded(value, spec, partial.partial + reduced, partial.reducer)
        return Sharded(value, spec, reduced, rule.reducer)

    def _deferred_partial(
        self, op: Op, rule: Rule, operands: list[Sharded], sharding: Sharding
    ) -> Sharded | None:
        """A partial operand whose reduction commutes with the op, and so can be put off."""
        sides = zip(op.operands, operands, rule.operands, strict=True)
        partials = [(value, x, factors) for value, x, factors in sides if x.partial]
        if not partials or any(
            self.uses[value] > 1 or x.spec != spec_of(factors, sharding)
            for value, x, factors in partials
        ):
            return None
        x = partials[0][1]
        alike = all((each.partial, each.reducer) == (x.partial, x.reducer) for each in operands)
        match op:
            case ops.Reshape() | ops.Transpose():
                commutes = True
            case ops.Reduce():
                commutes = rule.reducer == x.reducer
            case ops.Convert():  # as on a real TPU, a sum that ends in bf16 is sent in bf16
                commutes = (x.value.type.format, op.result.type.format) == (F32, BF16)
            case ops.Add() | ops.Subtract():
                commutes = alike and x.reducer == "add"
            case ops.Multiply() | ops.Divide():
                others = [value for value in op.operands if value is not partials[0][0]]
                in_place = isinstance(op, ops.Multiply) or operands[0] is x
                commutes = x.reducer == "add" and in_place and all(map(self._is_constant, others))
            case _:
                commutes = False
        return x if commutes else None

    def _is_constant(self, value: Value) -> bool:
        while (op := self.producers.get(value)) and isinstance(op, ops.Broadcast | ops.Convert):
            value = op.operands[0]
        return value.constant is not None

    def _replicate(self, op: Op) -> list[Sharded]:
        """The safe fallback: gather the operands, and run all of the op on every chip."""
        if self._reads_shards(op) and not isinstance(op, ops.Expect):
            self.output.unsharded.append(op)
        captured, first = self._gathered_inputs(op), len(self.output.region.ops)
        results = inline(Region((), [op], op.results), (), _drop_annotation, captured)
        self._record_useful(first, ())
        return [Sharded(value, replicated(value.type.ndim)) for value in results]

    def _reads_shards(self, op: Op) -> bool:
        return any(axes_of(self.values[value].spec) for value in inputs_of(op))

    def _gathered_inputs(self, op: Op) -> dict[Value, Value]:
        return {x: self._resharded(x, replicated(x.type.ndim)).value for x in inputs_of(op)}

    def _loop(self, op: Op, state: list[Sharded]) -> list[Sharded]:
        """A loop that counts to a constant is unrolled, if anything in it is sharded."""
        annotated = any(isinstance(inner, Annotation) for inner in op.regions[0].walk())
        for _ in range(MAX_UNROLLED if annotated or self._reads_shards(op) else 0):
            if not state[0].value.constant:
                break
            state = self.region(op.regions[0], state[1:])
        if state[0].value.constant == 0:
            return state[1:]
        rest = replace(op, operands=tuple(Value(value.type) for value in op.operands))
        self.values.update(zip(rest.operands, state, strict=True))
        return self._replicate(rest)

    def _per_chip(self, op: PerChip) -> list[Sharded]:
        shards = [x.value for x in map(self._resharded, op.operands, op.in_specs)]
        captured = self._gathered_inputs(replace(op, operands=()))
        first = len(self.output.region.ops)
        results = inline(op.regions[0], shards, self._with_indices, captured)
        self._record_useful(first, tuple({axis for spec in op.in_specs for axis in axes_of(spec)}))
        return list(map(Sharded, results, op.out_specs, op.partial))

    def _with_indices(self, op: Op) -> Sequence[Value] | None:
        if isinstance(op, ops.AxisIndex):
            return [self.resharder.axis_index(op.axes).value]
        return _drop_annotation(op)

    def _pipeline(self, op: Pipeline, operands: list[Sharded]) -> Sharded:
        for value in inputs_of(replace(op, operands=())):
            spec = without(self.values[value].spec, (op.axis,))
            self.values[value] = self._resharded(value, spec)
        return partition_pipeline(
            op, operands, self.resharder, lambda xs: self.region(op.regions[0], xs)[0], self._during
        )

    def _during(self, ticks: list[Tick]) -> Iterator[Tick]:
        for tick in ticks:
            first = len(self.output.region.ops)
            yield tick
            for op in self.output.region.ops[first:]:
                self.output.ticks[op] = tick
                if op in self.output.useful:
                    self.output.useful[op] *= tick.stages * tick.busy_share

    def _record_useful(self, first: int, distinct: Axes) -> None:
        share = self.mesh.size(distinct) / self.mesh.chips
        self.output.useful.update(dict.fromkeys(active().region.ops[first:], share))


def _drop_annotation(op: Op) -> Sequence[Value] | None:
    if isinstance(op, PerChip | Pipeline):
        problem = "is under a branch or a loop that depends on data; move it outside"
        raise Error(f"{op.opcode} {problem}")
    return op.operands if isinstance(op, Constrain) else None
