"""How arrays lie in memory: in tiles of 8 sublanes by 128 lanes.

A VMEM tile is a vreg's worth of 32-bit words. Narrow formats pack 16 or 32 rows into it: row `r`
is in sublane `r % 8`, in the field number `r // 8` of each word. An array is cut into strips of
128 lanes, and a strip's tiles follow one another, so one number addresses a row of a strip.

An HBM tile is 8 by 128 elements of any format, and a DMA moves whole tiles.
"""

import math

from tpusim.numerics.formats import Format

HBM, VMEM, SMEM, CMEM, SEMAPHORE, DMA_SEMAPHORE = range(6)  # the spaces, as jitted code has them

SUBLANES = 8
LANES = 128
TILE_BYTES = SUBLANES * LANES * 4
MAX_RANK = 7  # one more than an array may have: the pipeline stacks its buffers


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Any shape as (matrices, rows, columns). A vector is one row."""
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading), rows, columns


def tile_rows(fmt: Format) -> int:
    return SUBLANES * fmt.packing


def tile_grid(shape: tuple[int, ...], fmt: Format) -> tuple[int, int, int]:
    """The vregs or VMEM tiles that an array takes: (matrices, down, across)."""
    matrices, rows, columns = as_matrices(shape)
    return matrices, ceil_div(rows, tile_rows(fmt)), ceil_div(columns, LANES)


def row_strides(shape: tuple[int, ...], fmt: Format) -> tuple[int, ...]:
    """How a VMEM row address grows with each index. The last is for a step of 128 lanes."""
    _, down, across = tile_grid(shape, fmt)
    strip = down * tile_rows(fmt)
    leading = [across * strip * math.prod(shape[axis + 1 : -2]) for axis in range(len(shape) - 2)]
    return (*leading, 1, strip)[-len(shape) :]


def hbm_bytes(shape: tuple[int, ...], fmt: Format) -> int:
    matrices, rows, columns = as_matrices(shape)
    tiles = matrices * ceil_div(rows, SUBLANES) * ceil_div(columns, LANES)
    return tiles * SUBLANES * LANES * fmt.itemsize
