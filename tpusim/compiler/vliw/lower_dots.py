"""Lowers a dot to pushes and pops.

A *job* loads one tile of weights into an MXU and streams a band of rows through it. Jobs go to
the MXUs in turn, with K innermost, so that passes running side by side are added as they come out
and partial sums seldom leave the vregs.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.vliw.instruction_stream import COLUMN, Block, Field, Ints, Stream, Vregs
from tpusim.compiler.vliw.register_allocator import Table
from tpusim.core import isa
from tpusim.ir import Shape, ops
from tpusim.memory.layout import LANES, SUBLANES, ceil_div, tile_grid, tile_rows
from tpusim.numerics import alu
from tpusim.numerics.formats import INT8, Format

_TO_INT, _TO_FLOAT = alu.function("to_int", True).code, alu.function("to_float").code
_OR = alu.function("bitwise_or").code


class _Span(NamedTuple):
    """One tile's share of a dimension, as the parts of vregs that hold it."""

    vreg: Ints
    start: Ints  # within the vreg
    length: Ints
    at: Ints  # within the MXU
    vregs: slice  # the same as `vreg`
    pattern: tuple[int, int]  # spans that share it differ only in their vregs


def _tile_spans(length: int, size: int, each: int) -> list[_Span]:
    spans = []
    for first in range(0, length, size):
        end = min(first + size, length)
        vreg = np.arange(first // each, ceil_div(end, each))
        start = np.maximum(vreg * each, first)
        parts = start % each, np.minimum((vreg + 1) * each, end) - start, start - first
        vregs = slice(first // each, ceil_div(end, each))
        spans.append(_Span(vreg, *parts, vregs, (first % each, end - first)))
    return spans


def lower_dot(stream: Stream, chip: Chip, op: ops.MxuPass, a: Block, b: Block) -> Block:
    (m, k), n, size = a.type.shape, b.type.shape[1], chip.mxu_size
    stream.require_room(ceil_div(k, size) * ceil_div(n, size) * ceil_div(m, SUBLANES) * 2)
    a, b = (_widened(x, fmt) for x, fmt in zip((a, b), op.formats, strict=True))
    jobs = _Jobs(stream, chip, a, b, op.rows_per_cycle)
    result = op.result.type
    add = alu.function("add", result.format.is_float).code
    # Widened to bf16, int8 still gives exact passes, but they come out as floats.
    converts = not result.format.is_float and a.type.format is not INT8
    a_spans, b_spans = _tile_spans(k, size, LANES), _tile_spans(k, size, tile_rows(b.type.format))

    out = np.full(tile_grid(result.shape, result.format), isa.NONE, np.int32)
    for columns in _tile_spans(n, size, LANES):
        for band in jobs.bands:
            total = None
            for a_lanes, b_rows in zip(a_spans, b_spans, strict=True):
                sums = jobs.run(band, a_lanes, b_rows, columns)
                if converts:
                    sums = stream.emit(sums.shape, op=isa.VECTOR, imm=_TO_INT, a=sums)
                if total is not None:
                    sums = stream.emit(sums.shape, op=isa.VECTOR, imm=add, a=total, b=sums)
                total = sums
            assert total is not None
            top = band[0] * a.type.format.packing
            for place, vregs in zip(columns.vreg, total.T, strict=True):
                target = out[0, top : top + len(vregs), place]
                if target[0] != isa.NONE:  # an earlier tile has filled the vreg's first lanes
                    vregs = stream.emit(vregs.shape, op=isa.VECTOR, imm=_OR, a=target, b=vregs)
                target[:] = vregs
    return Block(stream, result, words=out)


def _widened(block: Block, fmt: Format) -> Block:
    if block.type.format.is_float or not fmt.is_float:
        return block.widened(fmt)
    floats = block.stream.emit(block.words.shape, op=isa.VECTOR, imm=_TO_FLOAT, a=block.words)
    return Block(block.stream, Shape(block.type.shape, fmt), words=floats)


class _Jobs:
    def __init__(self, stream: Stream, chip: Chip, a: Block, b: Block, rate: int) -> None:
        self.stream, self.chip, self.a, self.b, self.rate = stream, chip, a, b, rate
        self.height = ceil_div(a.type.shape[0], SUBLANES) * SUBLANES
        self.count = self.first_turn = 0
        self.templates: dict[Hashable, Table] = {}
        vregs = a.packed.shape[1]
        bands = min(range(1, min(vregs, chip.mxus) + 1), key=self._cost)
        self.bands = np.array_split(np.arange(vregs), bands)

    def _cost(self, bands: int) -> int:
        """More bands share few tiles among more MXUs, but each band loads the weights again."""
        chip, (k, n), each = self.chip, self.b.type.shape, tile_rows(self.a.type.format)
        size = chip.mxu_size
        rounds = ceil_div(ceil_div(k, size) * ceil_div(n, size) * bands, chip.mxus)
        streaming = ceil_div(ceil_div(self.height, each * bands) * each, self.rate)
        return rounds * max(streaming, min(k, size) * min(n, size) // chip.mxu_weights_per_cycle)

    def run(self, band: Ints, a_lanes: _Span, b_rows: _Span, columns: _Span) -> Vregs:
        """One job. Gives its results as [group of 8 rows, part of the tile's columns]."""
        stream = self.stream
        unit = stream.mxu_jobs % self.chip.mxus
        if self.count % self.chip.mxus == 0:
            self.first_turn = stream.mxu_turns
        stream.mxu_jobs, self.count = stream.mxu_jobs + 1, self.count + 1
        # The jobs of a round take turns, vreg by vreg, so that their MXUs keep in step.
        stream.mxu_turns = max(stream.mxu_turns, self.first_turn + len(b_rows.vreg) + len(band))

        weights = self.b.packed[0, b_rows.vregs, columns.vregs].ravel()
        rows = self.a.packed[0, band[0] : band[-1] + 1, a_lanes.vregs].ravel()
        key = band[0], a_lanes.pattern, b_rows.pattern, columns.pattern
        if key not in self.templates:
            self.templates[key] = self._template(band, a_lanes, b_rows, columns)
        table, pushes = self.templates[key].copy(), len(weights) + len(rows)
        results = np.arange(stream.length + pushes, stream.length + len(table), dtype=np.int32)
        table[:, COLUMN["unit"]] = unit
        table[:, COLUMN["cycle"]] += self.first_turn
        table[: len(weights), COLUMN["a"]] = weights
        table[len(weights) : pushes, COLUMN["a"]] = rows
        table[pushes:, COLUMN["dst"]] = results
        stream.append(table)
        return results.reshape(-1, len(columns.vreg))

    def _template(self, band: Ints, a_lanes: _Span, b_rows: _Span, columns: _Span) -> Table:
        """A job's instructions, but for their MXU, their vregs and their round's first turn."""
        fmt, turn = self.a.type.format, len(b_rows.vreg)
        weights: dict[str, Field] = dict(
            op=isa.WEIGHTS,
            cycle=np.arange(turn)[:, None],
            format=self.b.type.format.code,
            row=b_rows.start[:, None],
            rows=b_rows.length[:, None],
            imm=b_rows.at[:, None],
            lane=columns.start,
            lanes=columns.length,
            at=columns.at,
        )

        rows = np.minimum(self.height - band * tile_rows(fmt), tile_rows(fmt))
        flags = np.zeros((len(band), len(a_lanes.vreg)), np.int32)
        flags[:, -1] = isa.LAST
        flags[0, -1] |= isa.SWITCH
        pushes: dict[str, Field] = dict(
            op=isa.ROWS,
            cycle=turn + np.arange(len(band))[:, None],
            format=fmt.code,
            flags=flags,
            rows=rows[:, None],
            imm=self.rate,
            lane=a_lanes.start,
            lanes=a_lanes.length,
            at=a_lanes.at,
        )

        groups = np.arange(rows.sum() // SUBLANES)
        pops: dict[str, Field] = dict(
            op=isa.POP,
            cycle=turn + groups[:, None] // fmt.packing,
            format=fmt.wide.code,
            flags=np.where(columns.vreg == columns.vreg[-1], isa.LAST, 0),
            lane=columns.start,
            lanes=columns.length,
            at=columns.at,
        )
        shapes = (turn, len(columns.vreg)), flags.shape, (len(groups), len(columns.vreg))
        return np.concatenate(list(map(self.stream.table, shapes, (weights, pushes, pops))))
