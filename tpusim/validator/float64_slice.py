"""The chips of a slice for the float64 interpreter. Each is a coroutine that yields as it waits."""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Op, ops
from tpusim.numerics.formats import HostArray
from tpusim.runtime.slices.collective_queue import replica_groups
from tpusim.spmd.partitioner import Partition

Arithmetic = Callable[[Op, Sequence[HostArray]], HostArray]
Coroutine = Generator[None, None, list[HostArray]]  # yields to the other cores while it waits

_Shared = TypeVar("_Shared")


class Chips:
    def __init__(self, partition: Partition, arithmetic: Arithmetic) -> None:
        self.partition, self.mesh, self.arithmetic = partition, partition.mesh, arithmetic
        self.events = 0  # which stop only in a deadlock
        self._visits = Counter[tuple[Hashable, int]]()
        self._meetings: dict[Hashable, tuple[Any, list[int]]] = {}

    def run(
        self, start: Callable[[int, Sequence[HostArray]], Coroutine], args: Sequence[HostArray]
    ) -> list[HostArray]:
        """The whole results, from the whole arguments. `start` takes a chip and its shards."""
        partition, mesh = self.partition, self.mesh
        columns = list(map(mesh.shard_array, args, partition.in_specs))
        for axes in partition.axis_indices:
            columns.append([np.array(at, np.int32) for at in mesh.axis_indices(axes)])
        for op, spec in partition.weights:
            columns.append(mesh.shard_array(self.arithmetic(op, []), spec))
        running = {chip: start(chip, [x[chip] for x in columns]) for chip in range(mesh.chips)}
        results: dict[int, list[HostArray]] = {}
        while running:
            before = self.events
            for chip, coroutine in list(running.items()):
                try:
                    next(coroutine)
                except StopIteration as stop:
                    results[chip] = stop.value
                    del running[chip]
            if running and self.events == before:
                raise Error(
                    "with no rounding, the chips take different branches and wait for one another; "
                    "there is no exact run to validate this one against"
                )
        return [
            self._assembled([results[chip][at] for chip in range(mesh.chips)], at)
            for at in range(len(partition.out_specs))
        ]

    def _assembled(self, shards: Sequence[HostArray], place: int) -> HostArray:
        """Unlike the mesh's own assembly, it keeps float64."""
        spec = self.partition.out_specs[place]
        kind = self.mesh.global_type(self.partition.region.results[place].type, spec)
        whole = np.empty(kind.shape, np.result_type(*shards))
        for part, shard in zip(self.mesh.shard_array(whole, spec)[::-1], shards[::-1], strict=True):
            part[...] = shard
        return whole

    def shared(self, key: Hashable, chip: int, members: int, first: _Shared) -> _Shared:
        """What the members have in common on a chip's next visit. The first to come supplies it."""
        self.events += 1
        visit = key, self._visits[key, chip]
        self._visits[key, chip] += 1
        common, visitors = self._meetings.setdefault(visit, (first, []))
        visitors.append(chip)
        if len(visitors) == members:
            del self._meetings[visit]
        return common  # type: ignore[no-any-return]

    def exchange(self, op: ops.Collective, chip: int, array: HostArray) -> Coroutine:
        groups = replica_groups(op, self.mesh)
        group = tuple(groups[(groups == chip).any(axis=1)][0].tolist())
        empty = dict[int, HostArray](), dict[int, HostArray]()
        sent, received = self.shared((op, group), chip, len(group), empty)
        sent[chip] = array
        if len(sent) == len(group):
            received.update(zip(group, self._combined(op, [sent[x] for x in group]), strict=True))
        while not received:
            yield
        self.events += 1
        return [received[chip]]

    def _combined(self, op: ops.Collective, sent: list[HostArray]) -> list[HostArray]:
        """The links may round after each term."""
        if not op.fold:
            return op.exchange(sent)
        step = ops.UFUNCS[op.fold](op.operands * 2, results=op.results)
        total = reduce(lambda x, y: self.arithmetic(step, [x, y]), sent)
        return [total] * len(sent) if op.split is None else np.split(total, len(sent), op.split)
