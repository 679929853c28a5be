"""A chip's part of an array, and the collectives that turn one sharding of it into another."""

from collections.abc import Container, Hashable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from tpusim.ir.builder import active
from tpusim.ir.graph import Value
from tpusim.ir.types import Shape
from tpusim.numerics.formats import INT32
from tpusim.pod.spmd.partition_specs import Axes, Mesh, Spec, used, with_dim
from tpusim.pod.spmd.spmd_ops import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from tpusim.trace import hlo
from tpusim.trace.tracer import Array


@dataclass(frozen=True)
class Sharded:
    value: Value  # in the program of one chip
    spec: Spec
    partial: Axes = ()  # the chips along these hold parts that `fold` has yet to combine
    fold: str = "add"


class Resharder:
    """Adds to the chip's program that is being traced."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.positions: dict[Axes, Value] = {}  # more inputs: where the chip is along some axes
        self._sent: dict[Hashable, Value] = {}

    def position(self, axes: Axes) -> Array:
        return Array(self.positions.setdefault(axes, Value(Shape((), INT32))))

    def reshard(self, x: Sharded, target: Spec) -> Sharded:
        """Steps that shrink a shard come first, so that the others have less to move."""
        while x.partial or x.spec != target:
            missing = {
                dim: wanted[len(have) :]
                for dim, (have, wanted) in enumerate(zip(x.spec, target, strict=True))
                if have == wanted[: len(have)]
            }
            x = (
                self._sliced(x, missing)
                or self._scattered(x, missing)
                or self._reduced(x)
                or self._swapped(x, missing)
                or self._gathered(x, target, missing)
            )
        return x

    def send(self, op: Collective, x: Sharded, spec: Spec) -> Sharded:
        """Add a collective that takes `x`, and gives shards that are cut by `spec`."""
        key = (type(op), x.value, *op.attributes.items())
        if key not in self._sent:
            kind = self.mesh.shard_type(self.mesh.whole_type(x.value.type, x.spec), spec)
            op.operands, op.results = (x.value,), (Value(kind),)
            op.source, self._sent[key] = active().pinned[-1], op.result
            active().region.ops.append(op)
        left = tuple(axis for axis in x.partial if axis not in op.axes)
        return Sharded(self._sent[key], spec, left, x.fold)

    def _sliced(self, x: Sharded, missing: dict[int, Axes]) -> Sharded | None:
        free = self.mesh.sizes.keys() - {*used(x.spec), *x.partial}
        for dim, wanted in missing.items():
            if axes := _leading(wanted, free):
                shape = list(x.value.type.shape)
                shape[dim] //= self.mesh.size(axes)
                starts: list[Any] = [0] * len(shape)
                starts[dim] = self.position(axes) * shape[dim]
                value = hlo.dynamic_slice(Array(x.value), starts, shape).value
                return replace(x, value=value, spec=with_dim(x.spec, dim, x.spec[dim] + axes))
        return None

    def _scattered(self, x: Sharded, missing: dict[int, Axes]) -> Sharded | None:
        for dim, wanted in missing.items():
            if axes := _leading(wanted, x.partial):
                spec = with_dim(x.spec, dim, x.spec[dim] + axes)
                return self.send(ReduceScatter(axes=axes, fold=x.fold, split=dim), x, spec)
        return None

    def _reduced(self, x: Sharded) -> Sharded | None:
        return self.send(AllReduce(axes=x.partial, fold=x.fold), x, x.spec) if x.partial else None

    def _swapped(self, x: Sharded, missing: dict[int, Axes]) -> Sharded | None:
        """Axes leave the end of one dimension's cuts for the end of another's."""
        for dim, wanted in missing.items():
            for other, have in enumerate(x.spec):
                if wanted and wanted[0] in have:
                    staying, axes = have[: have.index(wanted[0])], have[have.index(wanted[0]) :]
                    if axes == wanted[: len(axes)]:
                        spec = with_dim(with_dim(x.spec, other, staying), dim, x.spec[dim] + axes)
                        return self.send(AllToAll(axes=axes, join=other, split=dim), x, spec)
        return None

    def _gathered(self, x: Sharded, target: Spec, missing: dict[int, Axes]) -> Sharded:
        dim = next(dim for dim in range(len(target)) if dim not in missing)
        have = staying = x.spec[dim]
        while staying != target[dim][: len(staying)]:
            staying = staying[:-1]
        spec = with_dim(x.spec, dim, staying)
        return self.send(AllGather(axes=have[len(staying) :], join=dim), x, spec)


def _leading(axes: Axes, among: Container[str]) -> Axes:
    return tuple(takewhile(among.__contains__, axes))
