"""The kernels of ragged dots. A DMA takes a group's rows exactly, so no two groups share a step,
and an empty group's matrix is never read."""

from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np

from tpusim import lang as tl
from tpusim.compiler.graph.tiling.ragged_pipeline import (
    Copy,
    Cursor,
    Int,
    RaggedPipeline,
    boxes,
    span,
)
from tpusim.compiler.graph.tiling.ragged_tiles import Tiles
from tpusim.ir import ops
from tpusim.lang.slices import Slice
from tpusim.memory.layout import ceil_div
from tpusim.numerics.formats import F32
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def ragged_dot(op: ops.RaggedContraction, tiles: Tiles, cores: int, *operands: Array) -> object:
    if isinstance(op, ops.RaggedDot):
        return _Rows(op, tiles, cores).call(*operands, has_sums=tiles.k < op.depth)
    return _Matrices(op, tiles, cores).call(*operands, has_sums=True)


class _Rows(RaggedPipeline):
    """For each group, its rows `tiles.m` at a time, by blocks of columns, along K.

    The rows that are left over are one more group, with no inputs.
    """

    op: ops.RaggedDot

    def __init__(self, op: ops.RaggedDot, tiles: Tiles, cores: int) -> None:
        self.k, self.n = op.depth, op.result.type.shape[1]
        self.steps = ceil_div(self.k, tiles.k)
        self.per_step = ceil_div(tiles.k, op.block) if op.block and op.blocks > 1 else 1  # scales
        super().__init__(op, tiles, cores, ceil_div(self.n, tiles.n))

    def buffer_shapes(self) -> list[tuple[int, ...]]:
        m, k, n, _ = self.tiles
        scales = [(self.per_step, n), (m, self.op.blocks)][: len(self.op.operands) - 3]
        return [(m, k), (k, n) if self.op.contracting == 1 else (n, k), *scales, (m, n)]

    def first(self) -> Cursor:
        return self._with_rows(Cursor(-1, 0, 0, self.core, 0))

    def after(self, at: Cursor) -> Cursor:
        ends_sum = self.ends_sum(at)
        ends_rows = ends_sum & (at.block + self.cores >= self.blocks)
        block = np.where(ends_rows, self.core, at.block + np.where(ends_sum, self.cores, 0))
        start = at.start + np.where(ends_rows, self._count(at), 0)
        step = np.where(ends_sum, 0, at.step + 1)
        return self._with_rows(at._replace(start=start, block=block, step=step))

    def _with_rows(self, at: Cursor) -> Cursor:
        def next_group(state: tuple[Int, Int]) -> tuple[Int, Int]:
            group, is_last = state[0] + 1, state[0] + 1 == self.op.groups
            return group, np.where(is_last, self.op.rows, self.group_end(group, at.start))

        def is_spent(state: tuple[Int, Int]) -> Int:
            return (state[1] == at.start) & (at.start < self.op.rows)

        group, end = tl.while_loop(is_spent, next_group, (at.group, at.end))
        return at._replace(group=group, end=end)

    def _count(self, at: Cursor) -> Int:
        return np.minimum(at.end - at.start, self.tiles.m)

    def _rows(self, at: Cursor) -> tuple[Slice, Slice]:
        count = self._count(at)
        return tl.ds(at.start, count), tl.ds(0, count)

    def is_step(self, at: Cursor) -> Int:
        return at.start < self.op.rows

    def has_inputs(self, at: Cursor) -> Int:
        return at.group < self.op.groups

    def ends_sum(self, at: Cursor) -> Int:
        return (at.step == self.steps - 1) | (at.group == self.op.groups)

    def fetches(self, at: Cursor, blocks: list[tl.Ref]) -> Iterator[Copy]:
        (x, w, *scales), rows = self.inputs, self._rows(at)
        inner, columns = span(at.step, self.tiles.k, self.k), span(at.block, self.tiles.n, self.n)
        order = 1 if self.op.contracting == 1 else -1
        yield boxes(x, blocks[0], rows, inner)
        yield boxes(w.at[at.group], blocks[1], *(inner, columns)[::order])
        if scales:
            own = span(at.step, self.per_step, self.op.blocks)
            yield boxes(scales[0].at[at.group], blocks[2], own, columns)
        if scales[1:]:
            yield boxes(scales[1], blocks[3], rows)

    def write_back(self, at: Cursor, out: tl.Ref) -> Copy:
        return boxes(self.result, out, self._rows(at), span(at.block, self.tiles.n, self.n))[::-1]

    def compute(self, at: Cursor, blocks: list[tl.Ref], out: tl.Ref) -> None:
        band = self.tiles.band

        def multiply(number: Int, _: None) -> None:
            rows = tl.ds(tl.multiple_of(number * band, band), band)
            total = reduce(add, (self._term(at, blocks, rows, i) for i in range(self.per_step)))
            if self.steps > 1:
                total += np.where(at.step == 0, 0, self.sums[rows])
                self.sums[rows] = total
            out[rows] = total.astype(out.dtype)

        tl.fori_loop(0, tl.cdiv(self._count(at), band), multiply)

    def _term(self, at: Cursor, blocks: list[tl.Ref], rows: Slice, number: int) -> Array:
        """The product over one block of K that has its own scales."""
        (x_ref, w_ref, *scales), depth = blocks, self.tiles.k
        size = depth if self.per_step == 1 else self.op.block or depth
        inner, axis = slice(number * size, min((number + 1) * size, depth)), self.op.contracting - 1
        x, w = x_ref[rows, inner], w_ref[:, inner] if axis else w_ref[inner]
        left = self.k - at.step * depth - inner.start
        may_overhang = inner.stop > (self.k % depth or depth)
        if may_overhang:  # past the end of K both hold garbage, and 0 × NaN is NaN
            x, w = _first(left, x, 1), _first(left, w, axis)
        product = as_array(x @ (w.T if axis else w))
        if not scales:
            return product
        product = product.astype(F32) * scales[0][number : number + 1].astype(F32)
        if scales[1:]:
            product = product * self._row_scales(scales[1][rows].astype(F32), at, number)
        return as_array(np.where(left > 0, product, 0)) if may_overhang else product

    def _row_scales(self, scales: Array, at: Cursor, number: int) -> Array:
        """A lane cannot be chosen by a traced index, so the others are masked and summed away."""
        if self.steps == 1 or self.op.blocks == 1:
            return as_array(scales[:, number : number + 1])
        is_own = tl.iota((1, self.op.blocks), 1) == at.step * self.per_step + number
        return as_array(np.where(is_own, scales, 0).sum(axis=1, keepdims=True))


class _Matrices(RaggedPipeline):
    """For each group, each block of its matrix, summed over its rows `tiles.m` at a time."""

    def __init__(self, op: ops.RaggedContraction, tiles: Tiles, cores: int) -> None:
        _, self.k, self.n = op.result.type.shape
        self.across = ceil_div(self.n, tiles.n)
        super().__init__(op, tiles, cores, ceil_div(self.k, tiles.k) * self.across)

    def buffer_shapes(self) -> list[tuple[int, ...]]:
        m, k, n, _ = self.tiles
        return [(m, k), (m, n), (k, n)]

    def first(self) -> Cursor:
        return Cursor(0, 0, self.group_end(0, 0), self.core, 0)

    def after(self, at: Cursor) -> Cursor:
        ends_sum = self.ends_sum(at)
        ends_group = ends_sum & (at.block + self.cores >= self.blocks)
        return Cursor(
            np.where(ends_group, at.group + 1, at.group),
            np.where(ends_group, at.end, at.start),
            np.where(ends_group, self.group_end(at.group + 1, at.end), at.end),
            np.where(ends_group, self.core, at.block + np.where(ends_sum, self.cores, 0)),
            np.where(ends_sum, 0, at.step + 1),
        )

    def _left(self, at: Cursor) -> Int:
        return at.end - at.start - at.step * self.tiles.m

    def _box(self, at: Cursor) -> list[tuple[Slice, Slice]]:
        down, across = at.block // self.across, at.block % self.across
        return [span(down, self.tiles.k, self.k), span(across, self.tiles.n, self.n)]

    def is_step(self, at: Cursor) -> Int:
        return at.group < self.op.groups

    def has_inputs(self, at: Cursor) -> Int:
        return at.start < at.end

    def ends_sum(self, at: Cursor) -> Int:
        return self._left(at) <= self.tiles.m

    def fetches(self, at: Cursor, blocks: list[tl.Ref]) -> Iterator[Copy]:
        count = np.minimum(self._left(at), self.tiles.m)
        rows = tl.ds(at.end - self._left(at), count), tl.ds(0, count)
        for array, buffer, columns in zip(self.inputs, blocks, self._box(at), strict=True):
            yield boxes(array, buffer, rows, columns)

    def write_back(self, at: Cursor, out: tl.Ref) -> Copy:
        return boxes(self.result.at[at.group], out, *self._box(at))[::-1]

    def compute(self, at: Cursor, blocks: list[tl.Ref], out: tl.Ref) -> None:
        a, b = (_first(self._left(at), block[...], 0) for block in blocks)
        total = self.sums[...] = np.where(at.step == 0, 0, self.sums[...]) + a.T @ b
        out[...] = total.astype(out.dtype)


def _first(count: Int, block: Array, axis: int) -> Array:
    """`block`, with zeros for all but its first `count` elements along `axis`."""
    places = tl.iota([size if i == axis else 1 for i, size in enumerate(block.shape)], axis)
    return as_array(np.where(places < count, block, np.zeros((), block.dtype)))
