"""The gradients of causal attention, as two kernels that recompute the scores block by block.

Arrays are [batch, heads, seq, dim], and 128 divides `seq`. For each query, `log_sums` is the log of
its softmax's denominator, and `dots` is the dot of its output with that output's gradient.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tpusim import lang as tl
from tpusim.lang import Array, Ref

LARGEST_BLOCK = 512


def query_gradients(
    q: Array, k: Array, v: Array, d_out: Array, log_sums: Array, dots: Array
) -> Any:
    """`log_sums` and `dots` are columns: [batch, heads, seq, 1]."""
    (batch, heads, seq, dim), group = q.shape, q.shape[1] // k.shape[1]
    block = math.gcd(seq, LARGEST_BLOCK)

    def body(q: Ref, k: Ref, v: Ref, d_out: Ref, logs: Ref, dots: Ref, dq: Ref, total: Ref) -> None:
        i, j = tl.program_id(2), tl.program_id(3)
        tl.when(j == 0)(partial(_clear, total))

        def accumulate(masked: bool) -> None:
            probs = _probabilities(q[...] @ k[...].T * dim**-0.5 - logs[...], masked, query_axis=0)
            d_scores = probs * (d_out[...] @ v[...].T - dots[...])
            total[...] += d_scores.astype(k.dtype) @ k[...]

        _for_causal_block(i, j, accumulate)

        @tl.when(j == i)
        def _() -> None:
            dq[...] = (total[...] * dim**-0.5).astype(dq.dtype)

    rows, stats = (
        tl.BlockSpec((None, None, block, width), lambda b, h, i, j: (b, h, i, 0))
        for width in (dim, 1)
    )
    keys = tl.BlockSpec(
        (None, None, block, dim), lambda b, h, i, j: (b, h // group, np.minimum(i, j), 0)
    )
    return tl.kernel(
        body,
        q,
        grid=(batch, heads, seq // block, seq // block),
        in_specs=[rows, keys, keys, rows, stats, stats],
        out_specs=rows,
        scratch_shapes=[tl.VMEM((block, dim), np.float32)],
        dimension_semantics=("parallel", "parallel", "parallel", "arbitrary"),
        name="query_gradients",
    )(q, k, v, d_out, log_sums, dots)


def key_gradients(q: Array, k: Array, v: Array, d_out: Array, log_sums: Array, dots: Array) -> Any:
    """The gradients of `k` and `v`. `log_sums` and `dots` are rows: [batch, heads, 1, seq]."""
    (batch, kv_heads, seq, dim), group = k.shape, q.shape[1] // k.shape[1]
    block = math.gcd(seq, LARGEST_BLOCK)

    def body(q: Ref, k: Ref, v: Ref, d_out: Ref, logs: Ref, dots: Ref, *outputs: Ref) -> None:
        dk, dv, k_total, v_total = outputs
        j, head, i = tl.program_id(2), tl.program_id(3), tl.program_id(4)
        tl.when((head == 0) & (i == 0))(partial(_clear, k_total, v_total))

        def accumulate(masked: bool) -> None:
            probs = _probabilities(k[...] @ q[...].T * dim**-0.5 - logs[...], masked, query_axis=1)
            d_scores = probs * (v[...] @ d_out[...].T - dots[...])
            v_total[...] += probs.astype(v.dtype) @ d_out[...]
            k_total[...] += d_scores.astype(q.dtype) @ q[...]

        _for_causal_block(i, j, accumulate)

        @tl.when((head == group - 1) & (i == seq // block - 1))
        def _() -> None:
            dk[...] = (k_total[...] * dim**-0.5).astype(dk.dtype)
            dv[...] = v_total[...].astype(dv.dtype)

    keys = tl.BlockSpec((None, None, block, dim), lambda b, h, j, g, i: (b, h, j, 0))
    rows = tl.BlockSpec(
        (None, None, block, dim), lambda b, h, j, g, i: (b, h * group + g, np.maximum(i, j), 0)
    )
    stats = tl.BlockSpec(
        (None, None, 1, block), lambda b, h, j, g, i: (b, h * group + g, 0, np.maximum(i, j))
    )
    return tl.kernel(
        body,
        [k, v],
        grid=(batch, kv_heads, seq // block, group, seq // block),
        in_specs=[rows, keys, keys, rows, stats, stats],
        out_specs=[keys, keys],
        scratch_shapes=[tl.VMEM((block, dim), np.float32)] * 2,
        dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2,
        name="key_gradients",
    )(q, k, v, d_out, log_sums, dots)


def _clear(*refs: Ref) -> None:
    for ref in refs:
        ref[...] = 0


def _for_causal_block(queries: Array, keys: Array, accumulate: Callable[[bool], None]) -> None:
    tl.when(keys < queries)(partial(accumulate, False))
    tl.when(keys == queries)(partial(accumulate, True))


def _probabilities(logs: Array, masked: bool, query_axis: int) -> Any:
    if not masked:
        return np.exp(logs)
    seen = tl.iota(logs.shape, 1 - query_axis) <= tl.iota(logs.shape, query_axis)
    return np.where(seen, np.exp(logs), 0)
