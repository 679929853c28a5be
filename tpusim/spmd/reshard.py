"""A partitioned value, and the collectives that take it from one sharding to another."""

from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from tpusim.ir import Shape, Value
from tpusim.ir.builder import emit
from tpusim.ir.ops import AllGather, AllReduce, AllToAll, Collective, Permute, ReduceScatter
from tpusim.numerics.formats import INT32
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, axes_of, with_dim
from tpusim.trace import hlo
from tpusim.trace.tracer import Array


@dataclass(frozen=True)
class Sharded:
    value: Value  # in the program of one chip
    spec: Spec
    partial: Axes = ()  # the chips along these hold partial results, for `reducer` to combine
    reducer: str = "add"


class Resharder:
    """Adds slices and collectives to the per-chip program that is being traced."""

    def __init__(self, mesh: Mesh, permutes: bool = False) -> None:
        self.mesh, self._permutes = mesh, permutes  # whether any chip may send to any other
        self.axis_indices: dict[Axes, Value] = {}  # extra inputs: the chip's index along axes

    def axis_index(self, axes: Axes) -> Array:
        return Array(self.axis_indices.setdefault(axes, Value(Shape((), INT32))))

    def reshard(self, x: Sharded, target: Spec) -> Sharded:
        """Steps that shrink a shard come first, so that the others have less to move."""
        while x.partial or x.spec != target:
            missing = {  # the minor axes to add, for each dimension that needs no other change
                dim: wanted[len(have) :]
                for dim, (have, wanted) in enumerate(zip(x.spec, target, strict=True))
                if have == wanted[: len(have)]
            }
            x = (
                self._slice(x, missing)
                or self._reduce_scatter(x, missing)
                or (x.partial and self.emit(AllReduce, x, x.spec, x.partial, fold=x.reducer))
                or self._permute(x, target)
                or self._all_to_all(x, missing)
                or self._all_gather(x, target, missing)
            )
        return x

    def emit(
        self, collective: type[Collective], x: Sharded, spec: Spec, axes: Axes, **attributes: Any
    ) -> Sharded:
        """Add a collective that takes `x` and gives a result sharded by `spec`, or reuse one."""
        op = collective((x.value,), axes=axes, members=self.mesh.size(axes), **attributes)
        left = tuple(axis for axis in x.partial if axis not in op.axes)
        return Sharded(emit(op), spec, left, x.reducer)

    def _slice(self, x: Sharded, missing: dict[int, Axes]) -> Sharded | None:
        free = self.mesh.sizes.keys() - {*axes_of(x.spec), *x.partial}
        for dim, wanted in missing.items():
            if axes := _leading(wanted, free):
                shape = list(x.value.type.shape)
                shape[dim] //= self.mesh.size(axes)
                starts: list[int | Array] = [0] * len(shape)
                starts[dim] = self.axis_index(axes) * shape[dim]
                value = hlo.dynamic_slice(Array(x.value), starts, shape).value
                return replace(x, value=value, spec=with_dim(x.spec, dim, x.spec[dim] + axes))
        return None

    def _reduce_scatter(self, x: Sharded, missing: dict[int, Axes]) -> Sharded | None:
        for dim, wanted in missing.items():
            if axes := _leading(wanted, x.partial):
                spec = with_dim(x.spec, dim, x.spec[dim] + axes)
                return self.emit(ReduceScatter, x, spec, axes, fold=x.reducer, split=dim)
        return None

    def _permute(self, x: Sharded, target: Spec) -> Sharded | None:
        """If the shards keep their shape, they only change chips."""
        size = self.mesh.size
        if not self._permutes or [*map(size, x.spec)] != [*map(size, target)]:
            return None
        changed = [pair for pair in zip(x.spec, target, strict=True) if pair[0] != pair[1]]
        before, after = map(axes_of, zip(*changed, strict=True))
        among = Mesh({name: n for name, n in self.mesh.sizes.items() if name in before + after})
        holders = (np.argsort(among.axis_indices(axes), kind="stable") for axes in (before, after))
        pairs = tuple(sorted(zip(*(each.tolist() for each in holders), strict=True)))
        return self.emit(Permute, x, target, tuple(among.sizes), pairs=pairs)

    def _all_to_all(self, x: Sharded, missing: dict[int, Axes]) -> Sharded | None:
        """Move the minor axes of one dimension's sharding to the end of another's."""
        for dim, wanted in missing.items():
            for other, have in enumerate(x.spec):
                if wanted and wanted[0] in have:
                    staying, axes = have[: have.index(wanted[0])], have[have.index(wanted[0]) :]
                    if axes == wanted[: len(axes)]:
                        spec = with_dim(with_dim(x.spec, other, staying), dim, x.spec[dim] + axes)
                        return self.emit(AllToAll, x, spec, axes, join=other, split=dim)
        return None

    def _all_gather(self, x: Sharded, target: Spec, missing: dict[int, Axes]) -> Sharded:
        dim = next(dim for dim in range(len(target)) if dim not in missing)
        have = staying = x.spec[dim]
        while staying != target[dim][: len(staying)]:
            staying = staying[:-1]
        spec = with_dim(x.spec, dim, staying)
        return self.emit(AllGather, x, spec, have[len(staying) :], join=dim)


def _leading(axes: Axes, among: Container[str]) -> Axes:
    return tuple(takewhile(among.__contains__, axes))
