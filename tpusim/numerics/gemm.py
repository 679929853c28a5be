"""A matrix product with the bits of the systolic array, at the speed of BLAS.

A pass is `pass_rows` consecutive values of k. Its sum starts at +0 and takes its products by fused
multiply-add, in k order. The result starts at +0 and adds the passes, in k order. A subnormal is
flushed when it enters a pass or leaves one, and after each of those additions.

A *block* of `b`, a whole number of passes deep, is packed into *panels* as wide as a tile, and
stays in the L2 cache. A *strip* of `a`, as tall as a tile, stays in L1 and meets each panel.
"""

from tpusim.jit import jitable, wide
from tpusim.numerics import microkernel
from tpusim.numerics.microkernel import LINE_WORDS, SHORT_TILE_ROWS, TILE_COLUMNS, TILE_ROWS
from tpusim.numerics.words import Words, address_of

_BLOCK_WORDS = 65 * 1024  # 512 columns at the usual depth, and their padding
_BLOCK_DEPTH = 128  # shorter passes share a block
_PANEL_ROW_BYTES = 4 * TILE_COLUMNS

_Layout = tuple[int, int, int]  # of packed floats: an address, a row's stride and a chunk's


def workspace_words(m: int, k: int, n: int, pass_rows: int) -> int:
    """The scratch that `gemm` needs: under 300 KiB, and enough for any smaller matmul too."""
    depth = min(k, max(pass_rows, _BLOCK_DEPTH))
    block_words = min(_BLOCK_WORDS, (depth + 1) * (n + TILE_COLUMNS))
    return LINE_WORDS + block_words + TILE_ROWS * (depth + TILE_COLUMNS)


@jitable
def gemm(
    out: Words,
    a: Words,
    b: Words,
    m: int,
    k: int,
    n: int,
    pass_rows: int,
    integer: bool,
    workspace: Words,
) -> None:
    """Overwrite `out` (m×n) with `a` (m×k) times `b` (k×n), all row-major words.

    With `integer`, the passes add in wrapping int32. The compiler keeps the sums of a pass within
    2**24, so that they are exact in float32.
    """
    block_depth = min(k, max(_BLOCK_DEPTH // pass_rows, 1) * pass_rows)
    # The extra row keeps the panels from competing for the same cache sets while they are packed.
    panel_bytes = (block_depth + 1) * _PANEL_ROW_BYTES
    panels = min(-(-n // TILE_COLUMNS), 4 * _BLOCK_WORDS // panel_bytes)
    strip_stride = -(-block_depth // TILE_COLUMNS) * _PANEL_ROW_BYTES
    block = address_of(workspace, LINE_WORDS - 1) & -4 * LINE_WORDS  # aligned to a cache line
    strip = block + panels * panel_bytes
    into_block = block, wide(_PANEL_ROW_BYTES), panel_bytes
    into_strip = strip, strip_stride, wide(_PANEL_ROW_BYTES)
    out_address, a_address, b_address = address_of(out, 0), address_of(a, 0), address_of(b, 0)

    for left in range(0, n, panels * TILE_COLUMNS):
        width = min(panels * TILE_COLUMNS, n - left)
        for front in range(0, k, block_depth):
            depth = min(block_depth, k - front)
            source = b_address + 4 * (front * n + left)
            _pack(into_block, source, 4 * n, depth, depth, width, integer)
            top = 0
            while top < m:
                # Two short tiles waste less than a tall one and a nearly empty short one.
                is_short = m - top <= SHORT_TILE_ROWS or TILE_ROWS < m - top <= 2 * SHORT_TILE_ROWS
                rows = SHORT_TILE_ROWS if is_short else TILE_ROWS
                height = min(rows, m - top)
                source = a_address + 4 * (top * k + front)
                _pack(into_strip, source, 4 * k, rows, height, depth, integer)
                panel = block
                for column in range(0, width, TILE_COLUMNS):
                    tile = out_address + 4 * (top * n + left + column)
                    microkernel.prefetch_tile(tile, 4 * n)
                    if column < depth:  # a part of the next strip
                        microkernel.prefetch_tile(source + 4 * (height * k + column), 4 * k)
                    start = 0
                    while start < depth:
                        microkernel.multiply_tile(
                            tile,
                            4 * n,
                            strip + 4 * start,
                            strip_stride,
                            panel + start * _PANEL_ROW_BYTES,
                            height,
                            min(pass_rows, depth - start),
                            width - column,
                            front + start == 0,
                            integer,
                        )
                        start += pass_rows
                    panel += panel_bytes
                top += height


@jitable
def _pack(
    layout: _Layout, source: int, stride: int, rows: int, height: int, width: int, integer: bool
) -> None:
    """Copy `height` × `width` words as floats, in chunks a tile wide, and zeros up to `rows`."""
    target, row_stride, chunk_stride = layout
    for row in range(rows):
        count = width if row < height else 0
        for chunk in range(-(-width // TILE_COLUMNS)):
            microkernel.pack_row(
                target + row * row_stride + chunk * chunk_stride,
                source + row * stride + chunk * _PANEL_ROW_BYTES,
                count - chunk * TILE_COLUMNS,
                integer,
            )
