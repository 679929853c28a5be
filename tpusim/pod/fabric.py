"""A logical mesh, laid out on a slice: it turns a collective over named axes into a task."""

import math
from collections.abc import Iterable, Mapping, Sequence

from tpusim.ici.collectives import simulate
from tpusim.ici.logical_mesh import factor_name, lay_mesh
from tpusim.ici.topology import Slice
from tpusim.pod.task_timeline import Task


class Fabric:
    def __init__(self, slice_: Slice, mesh: Mapping[str, int]) -> None:
        self.slice, self.mesh = slice_, dict(mesh)
        self._factors = lay_mesh(slice_, mesh)

    def chips(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def placement(self) -> dict[str, str]:
        """The physical axes of each mesh axis, as `collective` takes them."""
        return {
            axis: ",".join(factor_name(self.slice, factor) for factor in factors)
            for axis, factors in self._factors.items()
            if factors
        }

    def task(
        self,
        op: str,
        nbytes: float,
        axes: Sequence[str],
        pairs: Iterable[tuple[int, int]] | None = None,
    ) -> Task:
        """`nbytes` is the whole array of a group. A permute follows `pairs` of its members."""
        factors = [factor for axis in axes for factor in self._factors[axis]]
        done = simulate(op, nbytes, self.slice, factors, pairs)
        track = "+".join(axis for axis in axes if self.mesh[axis] > 1)
        return Task(op, f"links: {track}", done.seconds, loads=done.axis_loads)
