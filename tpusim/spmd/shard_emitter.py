"""Emits each op that has a sharding rule, and keeps every value's shard.

An op takes a sharding from its operands by its rule, and operands that disagree are resharded.
"""

from collections import Counter
from collections.abc import Mapping

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import active
from tpusim.numerics.formats import BF16, F32
from tpusim.spmd.index_rules import origin, rule_for
from tpusim.spmd.op_partitioning import partition_bags, partition_op
from tpusim.spmd.partition_specs import Axes, Spec, axes_of, replicated, without
from tpusim.spmd.reshard import Resharder, Sharded
from tpusim.spmd.sharding_rules import (
    SHARDING_RULES,
    Rule,
    Sharding,
    propagate,
    spec_of,
)

_DEEPEST_REMAT = 16


class ShardEmitter:
    def __init__(
        self, graph: Region, resharder: Resharder, advice: Mapping[Value, Spec] | None
    ) -> None:
        self.resharder, self.mesh, self.advice = resharder, resharder.mesh, advice
        self.values: dict[Value, Sharded] = {}
        self.uses = Counter([*graph.results, *(value for op in graph.ops for value in op.reads)])
        self.producers = {value: op for op in graph.walk() for value in op.results}
        # Broadcasts, iotas and cheap ops on them alone are rematerialised in any sharding that is
        # wanted, with no communication. This holds how many ops deep each is.
        self.remat_depth: dict[Value, int] = {}
        self.manual: Axes = ()  # values differ along these, and no spec may name them
        self.weights: dict[tuple[ops.Weight | ops.Literal, Spec], Value] = {}  # extra inputs
        self.useful: dict[Op, float] = {}

    def wanted(self, value: Value) -> Spec:
        spec = (self.advice or {}).get(value) or replicated(value.type.ndim)
        return without(spec, self.manual) if self.manual else spec

    def resharded(self, value: Value, spec: Spec) -> Sharded:
        x = self.values[value]
        if value in self.remat_depth and spec != x.spec:
            op = self.producers[value]
            if isinstance(op, ops.Weight | ops.Literal):
                shard = Value(self.mesh.shard_type(value.type, spec))
                return Sharded(self.weights.setdefault((op, spec), shard), spec)
            rule = SHARDING_RULES[type(op)](op)
            wanted = zip(rule.result, spec, strict=True)
            x = self._emit(op, rule, propagate(op, rule, wanted, self.mesh))
        resharded = self.resharder.reshard(x, spec)
        if x.partial:
            self.values[value] = resharded  # so that it is combined only once
        return resharded

    def by_rule(self, op: Op) -> Sharded:
        rule, operands = rule_for(op, self.producers), [self.values[value] for value in op.operands]
        sizes = [
            v.type.format.nbytes(v.type.size) * (v not in self.remat_depth) for v in op.operands
        ]
        specs = [x.spec for x in operands]
        candidates = rule.candidates(specs, sizes)
        sharding = propagate(op, rule, candidates, self.mesh)
        if (linear := self._deferred_partial(op, rule, operands, sharding)) is not None:
            return self._emit(op, rule, sharding, linear)
        if self.advice is not None:
            advised = rule.candidates(specs, sizes, self.wanted(op.result))
            sharding = propagate(op, rule, advised, self.mesh)
        result = self._emit(op, rule, sharding)
        arrays = (value for value in op.operands if not value.is_scalar)
        depth = max(
            (self.remat_depth.get(x, _DEEPEST_REMAT) for x in arrays), default=_DEEPEST_REMAT
        )
        is_cheap = op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Reshape | ops.Transpose)
        if isinstance(op, ops.Broadcast | ops.Iota | ops.Empty):
            self.remat_depth[op.result] = 0
        elif is_cheap and depth < _DEEPEST_REMAT:
            self.remat_depth[op.result] = depth + 1
        if rule.fixed and self.advice is None:
            # A table took these axes from the ids, and the rows go back to their chips.
            kept = [(factor, axes) for factor, axes in candidates if factor in rule.result]
            spec = spec_of(rule.result, propagate(op, rule, kept, self.mesh))
            result = self.resharder.reshard(result, spec)
        return result

    def table_update(self, op: ops.TableUpdate) -> list[Sharded]:
        """The table stays as it is sharded, and everything else comes to it."""
        rule = rule_for(op, self.producers)
        kept = zip(rule.result, self.values[op.operands[0]].spec, strict=True)
        wanted = zip(rule.result, self.wanted(op.result), strict=True)
        sharding = propagate(op, rule, [*kept, *wanted], self.mesh)
        specs = [spec_of(factors, sharding) for factors in rule.operands]
        operands = list(map(self.resharded, op.operands, specs))
        first = len(active().region.ops)
        results = partition_bags(op, operands, self.resharder)
        self.record_useful(first, axes_of(specs[0]))
        return [Sharded(value, specs[0]) for value in results]

    def record_useful(self, first: int, distinct: Axes) -> None:
        share = self.mesh.size(distinct) / self.mesh.chips
        self.useful.update(dict.fromkeys(active().region.ops[first:], share))

    def _emit(
        self, op: Op, rule: Rule, sharding: Sharding, partial: Sharded | None = None
    ) -> Sharded:
        """Emit the op on shards. With `partial`, partial operands are not reduced first."""
        operands = [
            x
            if partial and (x := self.values[value]).partial
            else self.resharded(value, spec_of(factors, sharding))
            for value, factors in zip(op.operands, rule.operands, strict=True)
        ]
        spec, first = spec_of(rule.result, sharding), len(active().region.ops)
        value = partition_op(op, operands, spec, self.resharder)
        self.record_useful(first, axes := axes_of(tuple(sharding.values())))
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
            case ops.Multiply():
                others = [value for value in op.operands if value is not partials[0][0]]
                scales = all(origin(value, self.producers).type.size == 1 for value in others)
                commutes = x.reducer == "add" and scales and len(partials) == 1
            case ops.Divide():  # by a zero, terms of both signs would make a NaN of an infinity
                divisor = origin(op.operands[1], self.producers).constant
                commutes = x.reducer == "add" and bool(divisor)
            case _:
                commutes = False
        return x if commutes else None
