"""Tiles of reductions. The order of each one's sum depends on the op, never on the tile."""

import functools

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.graph.tiling import tiles
from tpusim.compiler.graph.tiling.oriented_blocks import Block, inside
from tpusim.compiler.graph.tiling.tiles import Range, Step, Tile, replaced, whole
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.numerics import alu
from tpusim.numerics.formats import Format
from tpusim.numerics.reduction import accumulator_count, identity_word
from tpusim.trace.data_movement import along
from tpusim.trace.tracer import Array

_MAX_SERIAL_TAPS = 4  # a longer window is built by doubling


def identity(function: str, fmt: Format) -> np.generic:
    """The machine's identity for a reducer. For a sum it is −0, where `ops.identity` has +0."""
    word = np.int32(identity_word(alu.function_on(function, fmt)))
    number: np.generic = word.view(fmt.wide.dtype)
    return number


def chunk_length(op: ops.Reduce, chip: Chip) -> int:
    """How much of its axis a reduction takes at a time."""
    kind, axis = op.operands[0].type, op.axis
    width, length = accumulator_count(axis, kind.ndim), kind.shape[axis]
    most = tiles.max_vregs(chip) * width // 2
    return length if length <= most else tiles.even_size(length, most // 2, width)


def reduce(op: ops.Reduce, tile: Tile, chip: Chip) -> Step:
    (x,), axis, function = op.operands, op.axis, op.function
    length, after = x.type.shape[axis], x.type.ndim - 1 - axis
    (chunk,), chunks = tiles.streamed([length], [chunk_length(op, chip)])
    own = replaced(tile, axis, chunk)

    def finish(block: Block) -> Block:
        block = inside(block, own, {axis: length}, identity(function.name, x.type.format))
        # Lanes, sublanes and the other axes are each reduced in their own order.
        behind = min(after, 2)
        axes = list(block.axes)
        if axis in axes and min(len(axes) - 1 - axes.index(axis), 2) == behind:
            place = axes.index(axis)
        else:
            axes = [*[None] * (behind + (axis in axes) - len(axes)), *axes]
            axes = [other for other in axes if other != axis]
            axes.insert(place := len(axes) - behind, axis)
        reduced = emit(ops.Reduce((block.spread(axes, own).value,), function=function, axis=place))
        return Block(Array(reduced), axes)

    return Step([(x, own)], finish, chunks, function.name)


def input_range(outputs: Range, taps: Range, stride: int, before: int, gap: int) -> Range:
    """The range of inputs that `taps` of a sliding window read, for a range of its outputs."""
    start = outputs.start * stride + taps.start * gap + -before
    return Range(start, (outputs.size - 1) * stride + (taps.size - 1) * gap + 1)


def reduce_window(op: ops.ReduceWindow, tile: Tile, _: Chip) -> Step:
    (x,), function = op.operands, op.function
    slides = list(zip(op.window, op.strides, op.padding, op.dilations, strict=True))
    own = tuple(
        input_range(outputs, whole(taps), stride, before, gap)
        for outputs, (taps, stride, (before, _), gap) in zip(tile, slides, strict=True)
    )
    padded = {axis: x.type.shape[axis] for axis, slide in enumerate(slides) if any(slide[2])}

    def finish(block: Block) -> Block:
        block = inside(block, own, padded, identity(function, x.type.format))
        ranges = own
        for axis, (taps, stride, _, gap) in enumerate(slides):
            if own[axis].size > tile[axis].size:
                array, axes = block.holding(axis, ranges)
                slid = _slid(array, axes.index(axis), function, tile[axis].size, taps, stride, gap)
                block, ranges = Block(slid, axes), replaced(ranges, axis, tile[axis])
        return block

    return Step([(x, own)], finish, passes=sum(2 * (taps - 1).bit_length() for taps, *_ in slides))


def _slid(x: Array, at: int, function: str, places: int, taps: int, stride: int, gap: int) -> Array:
    def cut(array: Array, first: int) -> Array:
        return along(array, at, slice(first, first + (places - 1) * stride + 1, stride))

    combine = getattr(np, function)
    if taps <= _MAX_SERIAL_TAPS:
        return functools.reduce(combine, (cut(x, tap * gap) for tap in range(taps)))
    parts, done = [], 0
    for bit in range(taps.bit_length()):
        if bit:  # each element becomes the reduction of 2**bit taps from it
            reach = gap << (bit - 1)
            x = combine(along(x, at, slice(-reach)), along(x, at, slice(reach, None)))
        if taps >> bit & 1:
            parts.append(cut(x, done * gap))
            done += 1 << bit
    return functools.reduce(combine, parts)
