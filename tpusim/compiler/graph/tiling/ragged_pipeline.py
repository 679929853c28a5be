"""A pipeline whose steps depend on data, so that a grid cannot describe them.

A *cursor* is a few scalars that say where a step is. One runs ahead and starts DMAs, and another
follows it, waits for them and computes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tpusim import lang as tl
from tpusim.compiler.graph.tiling.ragged_tiles import BUFFERS, OUT_BUFFERS, Tiles
from tpusim.ir import Shape, ops
from tpusim.lang.slices import Slice
from tpusim.trace.tracer import Array

Int = Any  # a traced scalar, or a Python number
Copy = tuple[tl.Ref, tl.Ref]  # from, to


class Cursor(NamedTuple):
    group: Int
    start: Int  # the first row that is left of the group
    end: Int  # of the group
    block: Int  # of the result
    step: Int  # along the sum


class RaggedPipeline(ABC):
    """Each core takes every `cores`-th block of each group's result."""

    def __init__(self, op: ops.RaggedContraction, tiles: Tiles, cores: int, blocks: int) -> None:
        self.op, self.tiles, self.cores, self.blocks = op, tiles, min(cores, blocks), blocks

    @abstractmethod
    def buffer_shapes(self) -> list[tuple[int, ...]]:
        """Of a block of each input but the sizes, and then of a block of the result."""

    @abstractmethod
    def first(self) -> Cursor: ...
    @abstractmethod
    def after(self, at: Cursor) -> Cursor: ...
    @abstractmethod
    def is_step(self, at: Cursor) -> Int:
        """Whether it has yet to pass the last step."""

    @abstractmethod
    def has_inputs(self, at: Cursor) -> Int:
        """A step that has none gives a block of zeros."""

    @abstractmethod
    def ends_sum(self, at: Cursor) -> Int: ...
    @abstractmethod
    def fetches(self, at: Cursor, blocks: list[tl.Ref]) -> Iterator[Copy]: ...
    @abstractmethod
    def compute(self, at: Cursor, blocks: list[tl.Ref], out: tl.Ref) -> None: ...
    @abstractmethod
    def write_back(self, at: Cursor, out: tl.Ref) -> Copy: ...

    def group_end(self, group: Int, start: Int) -> Int:
        size = self.sizes[np.minimum(group, self.op.groups - 1)]
        return start + np.clip(size, 0, self.op.rows - start)

    def call(self, a: Array, b: Array, sizes: Array, *scales: Array, has_sums: bool) -> object:
        arrays, result = (a, b, *scales), self.op.result.type
        *shapes, out_shape = self.buffer_shapes()
        pairs = zip(shapes, arrays, strict=True)
        scratch = [tl.VMEM((BUFFERS, *shape), x.dtype) for shape, x in pairs]
        scratch += [tl.VMEM((OUT_BUFFERS, *out_shape), result.dtype)]
        scratch += [tl.SemaphoreType.DMA((BUFFERS,)), tl.SemaphoreType.DMA((OUT_BUFFERS,))]
        sums = Shape(out_shape, result.format.wide)
        scratch += [tl.VMEM(sums.shape, sums.dtype)] * has_sums
        in_hbm = tl.BlockSpec(memory_space=tl.HBM)

        def body(a: tl.Ref, b: tl.Ref, sizes: tl.Ref, *refs: tl.Ref) -> None:
            self.core, self.sizes = tl.program_id(0), sizes
            self.inputs, self.result = [a, b, *refs[: len(scales)]], refs[len(scales)]
            own = refs[len(scales) + 1 :]
            self.sums = own[-1]
            self._run(list(own[: len(arrays)]), *own[len(arrays) :][:3])

        return tl.kernel(
            body,
            result,
            grid=(self.cores,),
            in_specs=[in_hbm, in_hbm, tl.BlockSpec(memory_space=tl.SMEM), *[in_hbm] * len(scales)],
            out_specs=in_hbm,
            scratch_shapes=scratch,
            dimension_semantics=("parallel",),
            cost_estimate=tl.CostEstimate(flops=0 if self.op.is_low_pass else self.op.flops),
            name=self.op.opcode,
        )(a, b, sizes, *scales)

    def _run(self, buffers: list[tl.Ref], outs: tl.Ref, arrived: tl.Ref, left: tl.Ref) -> None:
        def copies(at: Cursor, slot: Int) -> Iterator[Any]:
            for source, target in self.fetches(at, [x.at[slot] for x in buffers]):
                yield tl.make_async_copy(source, target, arrived.at[slot])

        def fetch(at: Cursor, slot: Int) -> Cursor:
            @tl.when(self.is_step(at) & self.has_inputs(at))
            def _() -> None:
                for copy in copies(at, slot):
                    copy.start()

            return self.after(at)

        def leaving(at: Cursor, slot: Int) -> Any:
            return tl.make_async_copy(*self.write_back(at, outs.at[slot]), left.at[slot])

        def await_write(at: Cursor, slot: Int, is_due: Int = True) -> None:
            tl.when((at.group >= 0) & is_due)(lambda: leaving(at, slot).wait())

        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            at, ahead, slot, out_slot, older, newer = state  # the last two are being written back
            ahead = fetch(ahead, np.where(slot == 0, BUFFERS, slot) - 1)
            await_write(older, out_slot, at.step == 0)

            def compute() -> None:
                for copy in copies(at, slot):
                    copy.wait()
                self.compute(at, [x.at[slot] for x in buffers], outs.at[out_slot])

            def clear() -> None:
                outs[out_slot] = np.zeros_like(outs.at[out_slot])

            def finish() -> tuple[Int, Cursor, Cursor]:
                leaving(at, out_slot).start()
                return 1 - out_slot, newer, at

            tl.cond(self.has_inputs(at), compute, clear)
            writes = tl.cond(self.ends_sum(at), finish, lambda: (out_slot, older, newer))
            return self.after(at), ahead, np.where(slot == BUFFERS - 1, 0, slot + 1), *writes

        first, none = self.first(), Cursor(-1, 0, 0, 0, 0)
        ahead = tl.fori_loop(0, BUFFERS - 1, lambda slot, at: fetch(at, slot), first)
        state = tl.while_loop(lambda x: self.is_step(x[0]), step, (first, ahead, 0, 0, none, none))
        *_, out_slot, older, newer = state
        await_write(older, out_slot)
        await_write(newer, 1 - out_slot)


def span(index: Int, size: int, length: int) -> tuple[Slice, Slice]:
    """Where a block lies along an axis of its array, and of its buffer. The last may be short."""
    if size >= length:
        return tl.ds(0, length), tl.ds(0, length)
    start = index * size
    count = np.minimum(size, length - start) if length % size else size
    return tl.ds(start, count), tl.ds(0, count)


def boxes(array: tl.Ref, buffer: tl.Ref, *spans: tuple[Slice, Slice]) -> Copy:
    far, near = zip(*spans, strict=True)
    return array.at[far], buffer.at[near]
