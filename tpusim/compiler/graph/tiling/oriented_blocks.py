"""A tile in vregs, with its dimensions in whichever order they were produced.

A transpose or a broadcast only relabels a block. Its elements move when an op needs them in some
order, so that a chain of such ops moves them once, or never.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tpusim.compiler.graph.tiling.affine_indices import Index
from tpusim.ir import Op, ops
from tpusim.ir.builder import emit
from tpusim.lang.primitives import iota
from tpusim.trace.data_movement import along, broadcast_to, reshape, transpose
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array, ArrayLike

Axes = Sequence[int | None]
Ranges = Sequence[tuple[Index, int]]


class Block:
    """`axes` names the tile's dimension that runs along each of the array's; `None` if its size
    is 1. Along a dimension that is not named, the tile is the same throughout."""

    def __init__(self, array: Array, axes: Axes = ()) -> None:
        self.array = array
        self.axes = tuple(a if n > 1 else None for a, n in zip(axes, array.shape, strict=True))

    def renamed(self, rename: Callable[[int], int]) -> Block:
        return Block(self.array, [a if a is None else rename(a) for a in self.axes])

    def laid(self, axes: Axes) -> Array:
        """The array, with its dimensions in the order of `axes`. A scalar stays a scalar."""
        if not self.axes:
            return self.array
        rank = max(len(axes), len(self.axes))
        have, want = ([*[None] * (rank - len(some)), *some] for some in (self.axes, axes))
        want = [axis if axis in have else None for axis in want]
        x = self.array
        if have[-1] != want[-1] or _named(have) != _named(want):
            places = [
                at if have[at] == axis else None if axis is None else have.index(axis)
                for at, axis in enumerate(want)
            ]
            spare = [at for at in range(rank) if at not in places]
            order = [spare.pop(0) if at is None else at for at in places]
            x = transpose(reshape(x, (1,) * (rank - x.ndim) + x.shape), order)
        sizes = dict(zip(self.axes, self.array.shape, strict=True))
        return reshape(x, [sizes.get(axis, 1) for axis in axes])

    def spread(self, axes: Axes, tile: Ranges) -> Array:
        """As `laid`, and broadcast to the tile's full size along `axes`."""
        return broadcast_to(self.laid(axes), [1 if a is None else tile[a][1] for a in axes])

    def holding(self, axis: int, tile: Ranges) -> tuple[Array, list[int | None]]:
        """Its array and axes, with `axis` among them."""
        axes = list(self.axes)
        if axis not in axes:
            axes = _joined(axes, _natural(axis, len(tile)))
        return self.spread(axes, tile), axes

    def sliced(self, axis: int, part: slice) -> Block:
        if axis not in self.axes:
            return self
        return Block(along(self.array, self.axes.index(axis), part), self.axes)


def common_axes(blocks: Sequence[Block]) -> list[int | None]:
    """An order that suits them all, in which the largest stays as it is."""
    axes: list[int | None] = []
    for block in sorted(blocks, key=lambda block: -block.array.size):
        axes = _joined(axes, block.axes)
    return axes


def combined(op: Op, *blocks: Block) -> Block:
    """Apply an elementwise op to `blocks`, in place of its own operands."""
    axes = common_axes(blocks)
    arrays = [block.laid(axes) for block in blocks]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return Block(Array(emit(op.on(*(as_value(x, shape=shape) for x in arrays)))), axes)


def positions(axis: int, tile: Ranges, like: Axes = ()) -> Block:
    """Each element's index in its array, along `axis`."""
    start, size = tile[axis]
    if size == 1:
        return Block(Array(as_value(start.traced())))
    axes = _natural(axis, len(tile))
    if axis in like:
        axes = [axis, *[None] * (len(like) - 1 - like.index(axis))]
    counted = iota([size, *[1] * (len(axes) - 1)], 0)
    return Block(counted + start.traced() if start.multiple else counted, axes)


def inside(block: Block, tile: Ranges, lengths: dict[int, int], fill: Block | ArrayLike) -> Block:
    """`block`, but `fill` where the tile overhangs its array along the axes in `lengths`."""
    keep = None
    for axis, length in lengths.items():
        low, high = tile[axis][0].bounds
        tests = [(np.greater_equal, 0)] * (low < 0)
        tests += [(np.less, length)] * (high + tile[axis][1] > length)  # type: ignore[list-item]
        for compare, edge in tests:
            at = positions(axis, tile, block.axes)
            test = Block(compare(at.array, edge), at.axes)  # type: ignore[arg-type]
            keep = test if keep is None else combined(ops.BitwiseAnd(), keep, test)
    if keep is None:
        return block
    if not isinstance(fill, Block):
        fill = Block(Array(as_value(fill, block.array.type.format)))
    return combined(ops.Select(), keep, block, fill)


def _named(axes: Axes) -> list[int]:
    return [axis for axis in axes if axis is not None]


def _natural(axis: int, ndim: int) -> list[int | None]:
    return [axis, *[None] * min(ndim - 1 - axis, 2)]


def _joined(axes: Axes, others: Axes) -> list[int | None]:
    """Each of `others` that is new takes its own place if that is free, and else the front."""
    joined = [*[None] * (len(others) - len(axes)), *axes]
    for place in range(-1, -1 - len(others), -1):
        if others[place] is not None and others[place] not in joined:
            if joined[place] is None:
                joined[place] = others[place]
            else:
                joined.insert(0, others[place])
    return joined
