"""Softmax along the last axis, and `map_rows`, the call that it shares with the norms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref, keep_first, with_refs


def softmax_block(x: Array, rows: Rows) -> Array:
    """For a block of rows. `rows.max(x)` is `x.max(axis=1, keepdims=True)`, at any row length."""
    powers: Array = np.exp(x - rows.max(x))
    return powers * (1 / rows.sum(powers))  # one division for each row


def reference(x: Array) -> Array:
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    y: Array = powers * (1 / powers.sum(axis=-1, keepdims=True))
    return y


@tl.with_reference(reference)
def softmax(x: Array, *, bm: int | None = None) -> Array:
    """`exp(x) / sum(exp(x))`, `bm` rows at each step, computed in float32."""
    return map_rows("softmax", softmax_block, x, bm, reductions=2, flops=5 * x.size)


def map_rows(
    name: str,
    formula: Callable[..., Array],
    x: Array,
    bm: int | None,
    reductions: int,
    flops: int,
    **weights: Array | None,
) -> Array:
    """Run `formula(block, rows, **weights)` in float32, on each block of `x`.

    The grid is (*batch, i, sweep, j). Usually a block is `bm` whole rows, and `sweep` and `j` stay
    0. Rows too long for VMEM are cut into blocks `j`, and swept once for each of the formula's
    `reductions` and once more for its result.
    """
    matrix, vectors, (bm, bn) = _arguments.map_rows(name, x, weights, reductions, bm)
    *batch, m, n = matrix.shape
    last = reductions if bn < n else 0  # the sweep that writes the result

    def body(x_ref: Ref, weight_refs: list[Ref], out_ref: Ref, totals_ref: Ref | None) -> None:
        sweep, j = tl.program_id(len(batch) + 1), tl.program_id(len(batch) + 2)

        def run(number: int) -> None:
            *blocks, x = (ref[...].astype(np.float32) for ref in (*weight_refs, x_ref))
            given = weights | dict(zip(vectors, blocks, strict=True))
            y = formula(x, Rows(n, totals_ref, number, j), **given)
            if number == last:
                out_ref[...] = y.astype(out_ref.dtype)

        for number in range(last + 1):
            tl.cond(sweep == number if last else True, run, lambda _: None, number)

    block = [None for _ in batch] + [bm, bn]
    x_spec = tl.BlockSpec(block, lambda *index: (*index[:-2], index[-1]))
    weight_spec = tl.BlockSpec((1, bn), lambda *index: (0, index[-1]))
    # The output stays at its first block until the last sweep writes it.
    out_spec = tl.BlockSpec(block, lambda *index: (*index[:-2], index[-1] * (index[-2] == last)))
    return tl.kernel(
        with_refs(body, weight_refs=vectors, totals_ref=last > 0),
        matrix,
        grid=(*batch, tl.cdiv(m, bm), last + 1, tl.cdiv(n, bn)),
        in_specs=[x_spec] + [weight_spec] * len(vectors),
        out_specs=out_spec,
        scratch_shapes=[tl.VMEM((last, bm, 1), np.float32)] if last else [],
        dimension_semantics=["parallel"] * (len(batch) + 1) + ["arbitrary"] * 2,
        cost_estimate=tl.CostEstimate(flops=flops),
        name=name,
    )(matrix, *vectors.values()).reshape(x.shape)


@dataclass
class Rows:
    """Reduces each row of a block to a column. Long rows take one sweep for each reduction."""

    length: int
    totals_ref: Ref | None  # None if a block holds whole rows
    sweep: int
    j: Array
    calls: int = 0

    def max(self, x: Array) -> Array:
        return self._reduce(np.max, np.maximum, -np.inf, x)

    def sum(self, x: Array) -> Array:
        return self._reduce(np.sum, np.add, 0, x)

    def mean(self, x: Array) -> Array:
        return self.sum(x) / self.length

    def _reduce(self, op: Callable[..., Array], combine: np.ufunc, fill: float, x: Array) -> Array:
        totals, number, self.calls = self.totals_ref, self.calls, self.calls + 1
        if totals is None:
            return op(x, axis=1, keepdims=True)
        if number == self.sweep:  # add block j to this total; those of earlier sweeps are complete
            valid = keep_first(self.length - self.j * x.shape[1], x, 1, fill)
            part = op(valid, axis=1, keepdims=True)
            totals[number] = np.where(self.j == 0, part, combine(totals[number], part))
        return totals[number]
