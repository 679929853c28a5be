"""Checks the tile sizes that a caller asks for, and chooses the others to fit the chip."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tpusim import Error
from tpusim import lang as tl

from ._checks import whole_number

SUBLANES, LANES = 8, 128


class Axis(NamedTuple):
    """A dimension to cut into tiles."""

    asked: Any  # the caller's size, or None
    whole: int
    unit: int  # a tile is a multiple of this, or the whole
    most: int  # that is worth choosing
    parallel: bool = False


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def choose(vmem_bytes: Callable[..., int], batch: int, /, **axes: Axis) -> tuple[int, ...]:
    """The sizes asked for, and for the others the largest that fit and keep each core busy.

    `vmem_bytes` estimates what sizes need. `batch` counts the parallel steps of other axes.
    """
    chip, cores = tl.target()
    tiles = {name: _first_size(name, axis) for name, axis in axes.items()}
    parallel = [name for name, axis in axes.items() if axis.parallel]
    while True:
        free = [
            name for name, axis in axes.items() if axis.asked is None and tiles[name] > axis.unit
        ]
        if vmem_bytes(**tiles) <= chip.vmem_limit_bytes:
            blocks = batch * math.prod(tl.cdiv(axes[name].whole, tiles[name]) for name in parallel)
            free = [
                n for n in free if blocks < cores and n in parallel and _splits(axes[n], tiles[n])
            ]
        if not free:
            return tuple(tiles.values())
        name = max(free, key=lambda name: tiles[name] / axes[name].most)
        tiles[name] = _even(axes[name], round_up(tl.cdiv(tiles[name], 2), axes[name].unit))


def _splits(axis: Axis, size: int) -> bool:
    """Whether half of a tile is still worth a core."""
    return size > LANES or axis.unit == 1


def _first_size(name: str, axis: Axis) -> int:
    if axis.asked is None:
        return _even(axis, round_up(axis.most, axis.unit))
    size = whole_number(name, axis.asked)
    if size < axis.whole and size % axis.unit:
        raise Error(f"{name}={size} must be a multiple of {axis.unit}, or all {axis.whole}")
    return min(size, axis.whole)


def _even(axis: Axis, most: int) -> int:
    """The least size that needs no more blocks than `most` does, so it pads the least."""
    mxu_size, step = tl.target().chip.mxu_size, axis.unit
    if step == LANES and mxu_size % step == 0 and most >= mxu_size:
        step = mxu_size
    return min(round_up(tl.cdiv(axis.whole, tl.cdiv(axis.whole, most)), step), axis.whole)


def block_bytes(rows: int, columns: int, itemsize: int) -> int:
    """What a block takes in VMEM, which holds whole vregs."""
    return round_up(rows * itemsize, 4 * SUBLANES) * round_up(columns, LANES)


def matmul_axes(a: Any, b: Any, sizes: tuple[int, ...], asked: tuple[Any, ...]) -> dict[str, Axis]:
    """The axes of a product of `sizes` (m, k, n), for which the caller has `asked` (bm, bk, bn)."""
    (m, k, n), (bm, bk, bn) = sizes, asked
    most = min(1024, round_up(8 * tl.target().chip.mxu_size, LANES))
    narrow = a.dtype.itemsize == b.dtype.itemsize == 1
    return {
        "bm": Axis(bm, m, SUBLANES, most, parallel=True),
        "bk": Axis(bk, k, LANES, most * (2 if narrow else 1)),
        "bn": Axis(bn, n, LANES, most, parallel=True),
    }


def matmul_bytes(a: Any, b: Any, out: Any, bm: int, bk: int, bn: int) -> int:
    """Two buffers for each block, an accumulator, and room for spills."""
    bm, bk, bn = round_up(bm, 32), round_up(bk, LANES), round_up(bn, LANES)
    blocks = 2 * (bm * bk * a.dtype.itemsize + bk * bn * b.dtype.itemsize)
    blocks += bm * bn * (2 * out.dtype.itemsize + 4)
    # Converted operands, or the vregs that mask a ragged K; and a strip of partial sums.
    spills = max(2 * bm, 4 * LANES) * bk + 4 * bm * max(tl.target().chip.mxu_size, LANES) * 2
    if 4 in (a.dtype.itemsize, b.dtype.itemsize):
        spills += 6 * (bm * bk + bk * bn) + 8 * bm * bn
    return int(blocks + spills)
