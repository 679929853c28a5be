"""Pipeline parallelism as one program for all its stages, on GPipe's schedule.

In each tick every stage applies its layers, and passes the result on. While the pipeline fills and
drains, some stages have no microbatch and work on a stale one: that is the bubble.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.ir.ops import Permute
from tpusim.numerics.formats import BOOL
from tpusim.spmd.annotations import Pipeline
from tpusim.spmd.partition_specs import with_dim, without
from tpusim.spmd.reshard import Resharder, Sharded
from tpusim.trace.data_movement import concatenate, getitem
from tpusim.trace.numpy.manipulation import split
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


class Tick(NamedTuple):
    number: int
    stages: int
    microbatches: int

    def microbatch(self, stage: int) -> int | None:
        """The one that a stage works on, if any."""
        return self.number - stage if 0 <= self.number - stage < self.microbatches else None

    @property
    def busy_share(self) -> float:
        return self.microbatches / (self.microbatches + self.stages - 1)


def partition_pipeline(
    op: Pipeline,
    operands: Sequence[Sharded],
    resharder: Resharder,
    layer: Callable[[list[Sharded]], Sharded],
    during: Callable[[list[Tick]], Iterator[Tick]],
) -> Sharded:
    """`layer` traces one layer, and `during` tags the ops that are traced in each tick.

    Within the ticks no spec names the pipeline's axis, though values differ along it.
    """
    axis, count = op.axes, op.microbatches
    stages, stage = resharder.mesh.size(axis), resharder.axis_index(axis)
    x = resharder.reshard(operands[0], without(operands[0].spec, axis))
    if (rows := x.value.type.shape[0]) % count:
        raise Error(f"a chip has {rows} rows of the batch; choose microbatches that divide them")
    parts = split(Array(x.value), count)
    stacks = [resharder.reshard(w, with_dim(without(w.spec, axis), 0, axis)) for w in operands[1:]]
    layers = [
        [Sharded(getitem(Array(w.value), depth).value, w.spec[1:]) for w in stacks]
        for depth in range(stacks[0].value.type.shape[0])
    ]

    onward = tuple((at, at + 1) for at in range(stages - 1))
    state, done = Sharded(parts[0].value, x.spec), []
    for tick in during([Tick(number, stages, count) for number in range(count + stages - 1)]):
        if tick.number:
            passed = Array(resharder.emit(Permute, state, x.spec, axis, pairs=onward).value)
            entering = np.where(stage == 0, parts[min(tick.number, count - 1)], passed)
            state = Sharded(as_array(entering).value, x.spec)
        for weights in layers:
            state = layer([state, *weights])
        state = resharder.reshard(state, x.spec)
        if tick.microbatch(stages - 1) is not None:
            done.append(Array(state.value))

    # Only the last stage has the result, and a sum with the others' zeros will share it.
    batch = concatenate(done)
    last = as_array(np.where(stage == stages - 1, batch, np.zeros((), batch.dtype)))
    return Sharded(last.value, x.spec, axis, "maximum" if last.type.format is BOOL else "add")
