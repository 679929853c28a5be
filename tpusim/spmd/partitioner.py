"""Turns a whole program into the one that each chip runs, in one forward pass.

Here are the ops with regions, and the annotations. `shard_emitter` has the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tpusim.errors import Error
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import active, inline, recording, sourced_from
from tpusim.ir.source_locations import located
from tpusim.spmd.annotations import Annotation, Constrain, PerChip, Pipeline
from tpusim.spmd.collective_order import inputs_of
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, axes_of, extended, replicated, without
from tpusim.spmd.pipeline_parallel import Tick, partition_pipeline
from tpusim.spmd.reshard import Resharder, Sharded
from tpusim.spmd.shard_emitter import ShardEmitter
from tpusim.spmd.sharding_rules import SHARDING_RULES

MAX_OPS = 200_000
MAX_UNROLLED = 1024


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
    graph: Region,
    mesh: Mesh,
    specs: Sequence[Spec],
    out_specs: Sequence[Spec | None],
    advice: Mapping[Value, Spec] | None = None,
) -> Partition:
    """A result with no spec keeps the sharding that reaches it.

    With the `advice` of `propagation`, the program is for a slice's runtime: it may have `weights`,
    and collectives in its loops and branches. Without, it has neither, so that it can be cut into
    segments at its collectives.
    """
    types = list(map(mesh.shard_type, (value.type for value in graph.parameters), specs))
    with recording(types, in_kernel=False) as region, sourced_from(None):
        output, resharder = (
            Partition(region, mesh, list(specs)),
            Resharder(mesh, advice is not None),
        )
        partitioner = _Partitioner(graph, output, resharder, advice)
        found = partitioner.region(graph, list(map(Sharded, region.parameters, specs)))
        pairs = zip(found, out_specs, strict=True)
        wanted = [x.spec if spec is None else spec for x, spec in pairs]
        results = list(map(partitioner.final, graph.results, wanted))
    region.parameters += (*resharder.axis_indices.values(), *partitioner.weights.values())
    region.results = tuple(x.value for x in results)
    output.axis_indices, output.out_specs = list(resharder.axis_indices), [x.spec for x in results]
    output.weights, output.useful = list(partitioner.weights), partitioner.useful
    return output


class _Partitioner(ShardEmitter):
    def __init__(
        self,
        graph: Region,
        output: Partition,
        resharder: Resharder,
        advice: Mapping[Value, Spec] | None,
    ) -> None:
        super().__init__(graph, resharder, advice)
        self.output = output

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
            return self.resharded(value, spec)

    def _op(self, op: Op) -> list[Sharded]:
        if isinstance(op, ops.TableUpdate):
            return self.table_update(op)
        if type(op) in SHARDING_RULES:
            return [self.by_rule(op)]
        operands = [self.values[value] for value in op.operands]
        match op:
            case ops.Outlined():
                return self.region(op.regions[0], operands)
            case Constrain():
                spec = self.wanted(op.result) if op.open_dims else op.spec
                return [self.resharded(op.operands[0], spec)]
            case PerChip():
                return self._partly_manual(op) if op.auto else self._per_chip(op)
            case Pipeline():
                return [self._pipeline(op, operands)]
            case ops.Loop():
                return self._unrolled(op, operands) if self.advice is None else self._loop(op)
            case ops.Cond() if self.advice is not None:
                return self._cond(op)
            case ops.Expect() if op.operands[0] is op.operands[1]:  # it only keeps a value alive
                shard = self.resharded(op.operands[0], operands[0].spec).value
                active().add(op.on(shard, shard))
                return []
            case ops.Weight() | ops.Literal() if self.advice is not None:
                self.remat_depth[op.result] = 0
        return self._replicate(op)

    def _replicate(self, op: Op) -> list[Sharded]:
        """The safe fallback: gather the operands, and run all of the op on every chip."""
        if self._reads_shards(op) and not isinstance(op, ops.Expect):
            self.output.unsharded.append(op)
        captured, first = self._gathered_inputs(op), len(active().region.ops)
        results = inline(Region((), [op], op.results), (), self._on_one_chip, captured)
        self.record_useful(first, ())
        return [Sharded(value, replicated(value.type.ndim)) for value in results]

    def _reads_shards(self, op: Op) -> bool:
        return any(axes_of(self.values[value].spec) for value in inputs_of(op))

    def _gathered_inputs(self, op: Op) -> dict[Value, Value]:
        return {x: self.resharded(x, replicated(x.type.ndim)).value for x in inputs_of(op)}

    def _unrolled(self, op: Op, state: list[Sharded]) -> list[Sharded]:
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

    def _loop(self, op: ops.Loop) -> list[Sharded]:
        """What it carries has one sharding, before and after each iteration."""
        self._combine_inputs(op)
        pairs = zip(op.body.parameters, op.operands[1:], strict=True)
        specs = [extended(self.wanted(inner), self.values[outer].spec) for inner, outer in pairs]
        first = [x.value for x in map(self.resharded, op.operands, [(), *specs])]
        with recording([value.type for value in first[1:]], nested=True) as body:
            self.region(op.body, list(map(Sharded, body.parameters, specs)))
            body.results = tuple(x.value for x in map(self.final, op.body.results, [(), *specs]))
        return list(map(Sharded, active().add(ops.Loop(tuple(first), regions=(body,))), specs))

    def _cond(self, op: ops.Cond) -> list[Sharded]:
        self._combine_inputs(op)
        specs, sides = list(map(self.wanted, op.results)), list[Region]()
        for side in op.regions:
            with recording(nested=True) as copy:
                found = self.region(side, ())
                specs = specs if sides else list(map(extended, specs, (x.spec for x in found)))
                copy.results = tuple(x.value for x in map(self.final, side.results, specs))
            sides.append(copy)
        flag = self.values[op.operands[0]].value
        return list(map(Sharded, active().add(ops.Cond((flag,), regions=tuple(sides))), specs))

    def _combine_inputs(self, op: Op) -> None:
        """Partial results are combined once, and so not inside a region."""
        for value in inputs_of(op):
            if (x := self.values[value]).partial:
                self.resharded(value, extended(x.spec, self.wanted(value)))

    def _per_chip(self, op: PerChip) -> list[Sharded]:
        shards = [x.value for x in map(self.resharded, op.operands, op.in_specs)]
        captured = self._gathered_inputs(replace(op, operands=()))
        first = len(active().region.ops)
        results = inline(op.regions[0], shards, self._on_one_chip, captured)
        self.record_useful(first, tuple({axis for spec in op.in_specs for axis in axes_of(spec)}))
        return list(map(Sharded, results, op.out_specs, op.partial))

    def _partly_manual(self, op: PerChip) -> list[Sharded]:
        """The other axes shard each dimension within the manual ones, and pass through the body."""
        manual, body = tuple(axis for axis in self.mesh.sizes if axis not in op.auto), op.regions[0]
        arguments = []
        for outer, inner, spec in zip(op.operands, body.parameters, op.in_specs, strict=True):
            own = self.mesh.dividing(without(self.values[outer].spec, manual), inner.type)
            arguments.append(Sharded(self.resharded(outer, _within(spec, own)).value, own))
        with self._manual_along(op, manual):
            found = self.region(body, arguments)
            found = list(map(self.final, body.results, [x.spec for x in found]))
        specs = map(_within, op.out_specs, (x.spec for x in found))
        return list(map(Sharded, (x.value for x in found), specs, op.partial))

    @contextmanager
    def _manual_along(self, op: Op, axes: Axes) -> Iterator[None]:
        """Within the op's region no spec names these axes, nor does that of a value it captures."""
        self._combine_inputs(closure := replace(op, operands=()))
        before, outside = self.manual, {x: self.values[x] for x in inputs_of(closure)}
        self.values |= {v: self.resharded(v, without(x.spec, axes)) for v, x in outside.items()}
        self.manual += axes
        yield
        self.manual = before
        self.values |= outside

    def _on_one_chip(self, op: Op) -> Sequence[Value] | None:
        """Rewrites an op in code that is copied as it is."""
        if isinstance(op, PerChip | Pipeline):
            problem = "is under a branch or a loop that depends on data; move it outside"
            raise Error(f"{op.opcode} {problem}")
        if isinstance(op, ops.AxisIndex):
            return [self.resharder.axis_index(op.axes).value]
        return op.operands if isinstance(op, Constrain) else None

    def _pipeline(self, op: Pipeline, operands: list[Sharded]) -> Sharded:
        def layer(arguments: list[Sharded]) -> Sharded:
            return self.region(op.regions[0], arguments)[0]

        with self._manual_along(op, op.axes):
            return partition_pipeline(op, operands, self.resharder, layer, self._during)

    def _during(self, ticks: list[Tick]) -> Iterator[Tick]:
        for tick in ticks:
            first = len(active().region.ops)
            yield tick
            for op in active().region.ops[first:]:
                self.output.ticks[op] = tick
                if op in self.useful:
                    self.useful[op] *= tick.stages * tick.busy_share


def _within(major: Spec, minor: Spec) -> Spec:
    return tuple(a + b for a, b in zip(major, minor, strict=True))
