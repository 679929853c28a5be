"""Ranks the tiles of ragged dots, for groups of an even size.

How K is cut sets the order of the sums, so the ranking depends on the op and the chip alone.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tpusim.chips import Chip
from tpusim.compiler.graph.tiling.tiles import even_size
from tpusim.ir import ops
from tpusim.memory.layout import LANES, SUBLANES, TILE_BYTES, ceil_div, tile_rows, vmem_tiles
from tpusim.numerics.formats import BF16, F32, Format

BUFFERS, OUT_BUFFERS = 3, 2

_MAX_BAND, _MAX_ROWS = 256, 2048
_MAX_BAND_VREGS = 1 << 13  # pushed into the MXUs by one band; more would compile slowly
_STEP_CYCLES = 200  # of scalar code
_SHRINK = 0.7  # of the VMEM that the next choice may use, if one does not fit


class Tiles(NamedTuple):
    m: int  # the most rows of a group that a step takes
    k: int
    n: int
    band: int  # the rows that go through the MXUs together; a step skips bands past its last row


def choices(op: ops.RaggedContraction, chip: Chip) -> Iterator[Tiles]:
    """The fastest that looks as if it fits in VMEM, and then ever smaller ones."""
    estimate, room = _Estimate(op, chip), float(chip.vmem_limit_bytes)
    sizes = {tiles: estimate.vmem_bytes(tiles) for tiles in estimate.candidates()}
    for tiles in sorted(sizes, key=estimate.cycles):
        if sizes[tiles] <= room:
            yield tiles
            room = _SHRINK * sizes[tiles]
    yield min(sizes, key=sizes.__getitem__)


class _Estimate:
    def __init__(self, op: ops.RaggedContraction, chip: Chip) -> None:
        self.op, self.chip = op, chip
        self.k, self.n = op.operands[0].type.shape[1], op.result.type.shape[-1]
        self.left, self.right = (x.format for x in op.operand_types[:2])
        self.sums_rows = isinstance(op, ops.RaggedTransposedDot)
        self.busy = min(op.groups, op.rows)
        self.rows = ceil_div(op.rows, self.busy)
        self.block = op.block if isinstance(op, ops.RaggedDot) and op.blocks > 1 else None

    def candidates(self) -> Iterator[Tiles]:
        least = max(map(tile_rows, (self.left, self.op.format)))
        band = min(max(1 << (self.rows - 1).bit_length(), least), _MAX_BAND)
        # Real groups are uneven, so there is room for one of twice the average.
        most = min(2 * self.rows, self.op.rows, _MAX_ROWS)
        heights = {band * min(2**i, ceil_div(most, band)) for i in range(4)}
        unit = math.lcm(LANES, self.chip.mxu_size) if self.chip.mxu_size % LANES == 0 else LANES
        depths = _ladder(self.k, math.lcm(unit, self.block or 1))
        for m, k, n in product(sorted(heights), depths, _ladder(self.n, unit)):
            yield Tiles(m, k, n, m if self.sums_rows else band)

    def vmem_bytes(self, tiles: Tiles) -> int:
        m, k, n, band = tiles
        right, out = ((m, n), (k, n)) if self.sums_rows else ((k, n), (m, n))
        used = BUFFERS * (vmem_tiles((m, k), self.left) + vmem_tiles(right, self.right))
        used += OUT_BUFFERS * vmem_tiles(out, self.op.format)
        used += vmem_tiles(out, F32) * (self.sums_rows or k < self.k)
        used += BUFFERS * vmem_tiles((ceil_div(k, self.block or k), n), F32)
        spills = vmem_tiles((out[0] if self.sums_rows else band, 2 * self.chip.mxu_size), F32)
        if self.sums_rows or not self.left is self.right is BF16:  # operands are prepared first
            spills += vmem_tiles((band, k), F32) + vmem_tiles((right[0], self.chip.mxu_size), F32)
        return (used + spills) * TILE_BYTES

    def cycles(self, tiles: Tiles) -> float:
        (m, k, n, band), chip = tiles, self.chip
        bandwidth = chip.hbm_bandwidth * chip.hbm_efficiency / chip.clock_hz / chip.cores
        across, down = ceil_div(self.n, n), ceil_div(self.k, k)
        visits = math.ceil((self.rows + self.rows // 4) / m) if self.busy > 1 else 0
        visits = visits or ceil_div(self.rows, m)
        rows = ceil_div(self.rows, visits)
        if self.sums_rows:
            steps = ceil_div(across * down, chip.cores) * visits
            moved = self._bytes(rows, n, self.n, self.right) + self._bytes(k, n, self.n) / visits
            work, pushed = self._pass_cycles(k, m, n) + k * n / TILE_BYTES * 4, k * m * n
        else:
            steps = ceil_div(across, chip.cores) * down * visits
            is_turned = isinstance(self.op, ops.RaggedDot) and self.op.contracting == 2
            stored = (n, k, self.k) if is_turned else (k, n, self.n)
            moved = self._bytes(*stored, self.right) + self._bytes(rows, n, self.n) / down
            work = self.rows / visits / min(band, self.rows) * self._pass_cycles(band, k, n)
            pushed = max(band, chip.mxu_size) * k * n
        moved = (moved + self._bytes(rows, k, self.k, self.left)) / bandwidth
        work = work * (1.2 if self.k % k else 1) + _STEP_CYCLES  # masks cost time
        latency = chip.dma_latency_seconds * chip.clock_hz
        step = max(moved, work, (moved + work + latency) / BUFFERS)
        excess = pushed / (SUBLANES * chip.mxu_size**2 * _MAX_BAND_VREGS)
        return (self.busy * steps * step + min(moved, work)) * max(excess, 1)

    def _pass_cycles(self, rows: int, k: int, n: int) -> float:
        chip, size = self.chip, self.chip.mxu_size
        each = max(rows / chip.mxu_rows_per_cycle, size * size / chip.mxu_weights_per_cycle)
        return ceil_div(ceil_div(k, size) * ceil_div(n, size), chip.mxus) * each + 3 * size

    def _bytes(self, rows: int, columns: int, width: int, fmt: Format | None = None) -> float:
        """In HBM each band of 8 rows is a run, unless it is of whole rows."""
        bands = ceil_div(rows, SUBLANES)
        runs = bands if columns < width else 1
        size_bytes = (fmt or self.op.format).nbytes(bands * SUBLANES * columns)
        return size_bytes + runs * self.chip.hbm_run_bytes


def _ladder(length: int, unit: int) -> list[int]:
    units = ceil_div(length, unit)
    counts = {2**i for i in range(units.bit_length() + 1)}
    counts |= {count for count in range(1, units) if units % count == 0}
    return sorted({min(even_size(length, count * unit, unit), length) for count in counts})
