"""Softmax along the last axis, and `map_rows`, the call that it shares with the norms."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref, keep_first, with_refs

# `reduce(np.sum, x)` gives each row's sum as a column, and `reduce(np.max, x)` its maximum.
Reduce = Callable[[Callable[..., Array], Array], Array]


def softmax_block(x: Array, reduce: Reduce, n: int) -> Array:
    powers: Array = np.exp(x - reduce(np.max, x))
    return powers * (1 / reduce(np.sum, powers))  # one division for each row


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
    """Run `formula(block, reduce, n, **weights)` in float32, over rows of length `n`.

    The grid is (*batch, i, sweep, j). Usually a block is `bm` whole rows, and `sweep` and `j` stay
    0. Rows too long for VMEM are cut into blocks `j`, and swept once for each of the formula's
    `reductions` and once more for its result.
    """
    rows, vectors, (bm, bn) = _arguments.map_rows(name, x, weights, reductions, bm)
    *batch, m, n = rows.shape
    last = reductions if bn < n else 0  # the sweep that writes the result

    def body(x_ref: Ref, weight_refs: list[Ref], out_ref: Ref, totals_ref: Ref | None) -> None:
        sweep, j = tl.program_id(len(batch) + 1), tl.program_id(len(batch) + 2)

        def run(number: int) -> None:
            *blocks, x = (ref[...].astype(np.float32) for ref in (*weight_refs, x_ref))
            given = weights | dict(zip(vectors, blocks, strict=True))
            y = formula(x, _reducer(totals_ref, number, j, n), n, **given)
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
        rows,
        grid=(*batch, tl.cdiv(m, bm), last + 1, tl.cdiv(n, bn)),
        in_specs=[x_spec] + [weight_spec] * len(vectors),
        out_specs=out_spec,
        scratch_shapes=[tl.VMEM((last, bm, 1), np.float32)] if last else [],
        dimension_semantics=["parallel"] * (len(batch) + 1) + ["arbitrary"] * 2,
        cost_estimate=tl.CostEstimate(flops=flops),
        name=name,
    )(rows, *vectors.values()).reshape(x.shape)


def _reducer(totals_ref: Ref | None, sweep: int, j: Array, n: int) -> Reduce:
    """For long rows, it adds block `j` to the total of reduction number `sweep`."""
    calls = count()

    def reduce(op: Callable[..., Array], x: Array) -> Any:
        if totals_ref is None:
            return op(x, axis=1, keepdims=True)
        if (number := next(calls)) == sweep:
            combine, identity = (np.maximum, -np.inf) if op is np.max else (np.add, 0)
            part = op(keep_first(n - j * x.shape[1], x, 1, identity), axis=1, keepdims=True)
            totals_ref[number] = np.where(j == 0, part, combine(totals_ref[number], part))
        return totals_ref[number]  # those of earlier sweeps are complete

    return reduce
