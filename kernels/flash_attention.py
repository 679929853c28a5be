"""Attention that never holds more than one block of its scores.

The grid is (batch, head, i, step). Block `i` of the queries stays in VMEM while `step` walks the
keys and values, and an online softmax adds each block of them to the result.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tpusim import Error, Shape
from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref, keep_first, positions, with_refs
from ._tiles import LANES, whole_number

_MANY = 1 << 20  # elements of the keys; the padding of fewer costs too little to matter


def flash_attention_kernel(
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    out_ref: Ref,
    log_ref: Ref | None,
    max_ref: Ref,
    sum_ref: Ref,
    acc_ref: Ref,
    causal: bool,
    window: int | None,
    soft_cap: float | None,
    keys: int,
    bk_inner: int,
    keys_in_lanes: bool,
    visible: Callable[[Array], tuple[Array | int, Array | int]],
) -> None:
    i, step, (bq, dim) = tl.program_id(2), tl.program_id(3), q_ref.shape
    bk = k_ref.shape[1 if keys_in_lanes else 0]
    softmax = OnlineSoftmax(max_ref, sum_ref, acc_ref)
    tl.when(step == 0)(softmax.reset)
    first, last = visible(i)
    j = first + step

    def add_block(masked: bool) -> None:
        for start in range(0, bk, bk_inner):
            part, first_key = slice(start, start + bk_inner), j * bk + start
            k_columns = k_ref[:, part] if keys_in_lanes else k_ref[part].T
            scores = _capped(q_ref[...] @ k_columns * dim**-0.5, soft_cap)
            values: Array = v_ref[:, part].T if keys_in_lanes else v_ref[part]
            if masked and keys % bk:  # hide the garbage past the last key
                scores = keep_first(keys - first_key, scores, axis=1, fill=-np.inf)
                values = keep_first(keys - first_key, values, axis=0)
            if masked and causal:  # hide the keys after each query
                seen = positions(scores, 0) + (i * bq + 1 - first_key)
                scores = keep_first(seen, scores, axis=1, fill=-np.inf)
                if window:  # and those too far before it
                    scores = np.where(positions(scores, 1) < seen - window, -np.inf, scores)
            softmax.add(scores, values)

    # Only a block on the diagonal or on an edge pays for masks. One above the diagonal is skipped.
    seen_by_all = np.minimum(i * bq + 1, keys) if causal else keys
    is_whole = (j + 1) * bk <= seen_by_all if causal or keys % bk else True
    tl.cond(
        is_whole & (j * bk >= (i + 1) * bq - window) if window else is_whole,
        lambda: add_block(masked=False),
        lambda: tl.when(j <= last)(lambda: add_block(masked=True)),
    )

    @tl.when(j == last)
    def _() -> None:
        out_ref[...] = softmax.result().astype(out_ref.dtype)
        if log_ref is not None:
            log_ref[...] = (max_ref[...] + np.log(sum_ref[...])).T[:1]


def reference(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    soft_cap: float | None = None,
    log_sums: bool = False,
) -> Array | tuple[Array, Array]:
    behind = np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
    visible = (behind >= 0) & (behind < (window or np.inf)) if causal else True
    (batch, heads), group = q.shape[:2], q.shape[1] // k.shape[1]
    triples = [(q[b, h], k[b, h // group], v[b, h // group]) for b, h in np.ndindex(batch, heads)]
    out = np.stack([reference_head(*qkv, visible, soft_cap) for qkv in triples]).reshape(q.shape)
    if not log_sums:
        return out
    scores = np.stack([_scores(rows, keys, visible, soft_cap) for rows, keys, _ in triples])
    highest = scores.max(axis=-1)
    logs = highest + np.log(np.exp(scores - highest[..., None]).sum(axis=-1))
    return out, logs.reshape(batch, heads, 1, -1)


def reference_head(
    q: Array, k: Array, v: Array, visible: Array | bool = True, soft_cap: float | None = None
) -> Array:
    scores = _scores(q, k, visible, soft_cap)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    result: Array = weights @ v / weights.sum(axis=1, keepdims=True)
    return result


def _scores(q: Array, k: Array, visible: Array | bool, soft_cap: float | None) -> Array:
    return np.where(visible, _capped(q @ k.T * q.shape[-1] ** -0.5, soft_cap), -np.inf)


@tl.with_reference(reference)
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    soft_cap: float | None = None,
    log_sums: bool = False,
    bq: int | None = None,
    bk: int | None = None,
    bk_inner: int | None = None,
) -> Any:
    """`softmax(q @ k.T * dim ** -0.5) @ v`, for arrays of [batch, heads, seq, dim].

    `k` and `v` may have fewer heads than `q`, and another length. With `causal`, query `i` sees
    keys 0 to `i`, or only the last `window` of those. `soft_cap` makes a score
    `soft_cap * tanh(score / soft_cap)`. With `log_sums`, a second result, [batch, heads, 1, seq],
    has the log of each softmax's denominator, which a backward pass needs. A step fetches `bk` keys
    for `bq` queries, and scores `bk_inner` at a time.
    """
    bq, bk, bk_inner = _arguments.flash_attention(q, k, v, causal, bq, bk, bk_inner)
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    group, shorter = heads // kv_heads, min(queries, keys)
    _check_scores(window, soft_cap, can_slide=causal and queries <= keys)
    window = window if window and window < queries else None
    most, steps = window or shorter, tl.cdiv(keys, bk)
    pairs = queries * most - most * (most - 1) // 2 if causal else queries * keys

    def visible(i: Array) -> tuple[Array | int, Array | int]:
        """The first and the last block of keys that block `i` of the queries can see."""
        first = np.maximum(i * bq + 1 - window, 0) // bk if window else 0
        return first, ((np.minimum((i + 1) * bq, shorter) if causal else keys) - 1) // bk

    if window:
        first, last = visible(np.arange(tl.cdiv(queries, bq)))
        steps = int(np.max(last - first)) + 1

    q_spec = tl.BlockSpec((None, None, bq, dim), lambda b, h, i, step: (b, h, i, 0))
    # Narrow heads would be half padding or more, so many keys are laid along the lanes instead.
    keys_in_lanes = 2 * dim <= LANES and k.size >= _MANY and keys % bk == bk_inner % LANES == 0
    if keys_in_lanes:
        k, v = k.swapaxes(2, 3), v.swapaxes(2, 3)

    def kv_index(b: Array, h: Array, i: Array, step: Array) -> tuple[Array | int, ...]:
        first, last = visible(i)
        j = np.minimum(first + step, last)  # above the diagonal it stays, so nothing is fetched
        return (b, h // group, 0, j) if keys_in_lanes else (b, h // group, j, 0)

    kv_spec = tl.BlockSpec((None, None, *((dim, bk) if keys_in_lanes else (bk, dim))), kv_index)
    body = partial(
        flash_attention_kernel,
        causal=causal,
        window=window,
        soft_cap=soft_cap,
        keys=keys,
        bk_inner=bk_inner,
        keys_in_lanes=keys_in_lanes,
        visible=visible,
    )
    log_spec = tl.BlockSpec((None, None, 1, bq), lambda b, h, i, step: (b, h, 0, i))
    outputs: Any = [q, Shape((batch, heads, 1, queries), np.float32)] if log_sums else q
    return tl.kernel(
        with_refs(body, log_ref=bool(log_sums)),
        outputs,
        grid=(batch, heads, tl.cdiv(queries, bq), steps),
        in_specs=[q_spec, kv_spec, kv_spec],
        out_specs=[q_spec, log_spec] if log_sums else q_spec,
        scratch_shapes=[tl.VMEM((bq, width), np.float32) for width in (LANES, LANES, dim)],
        dimension_semantics=("parallel", "parallel", "parallel", "arbitrary"),
        cost_estimate=tl.CostEstimate(flops=4 * batch * heads * pairs * dim),
        name="flash_attention",
    )(q, k, v)


def _check_scores(window: object, soft_cap: object, can_slide: bool) -> None:
    if window is not None and whole_number("window", window) and not can_slide:
        raise Error("a window needs causal=True, and no more queries than keys")
    if soft_cap is not None and not (isinstance(soft_cap, Real) and 0 < float(soft_cap) < np.inf):
        raise Error(f"soft_cap must be a positive number, not {soft_cap!r}")


def _capped(scores: Array, soft_cap: float | None) -> Array:
    return soft_cap * np.tanh(scores * (1 / soft_cap)) if soft_cap else scores


class OnlineSoftmax(NamedTuple):
    """`softmax(scores) @ values`, rescaled whenever a block of scores raises a row's maximum.

    A row's maximum and sum fill all 128 lanes, so that using them needs no trip to an XLU.
    """

    max_ref: Ref
    sum_ref: Ref
    acc_ref: Ref

    def reset(self) -> None:
        # Not -inf: a block of scores that are all -inf would then give exp(-inf + inf).
        self.max_ref[...] = np.finfo(np.float32).min
        self.sum_ref[...] = 0
        self.acc_ref[...] = 0

    def add(self, scores: Array, values: Array) -> None:
        before = self.max_ref[...]
        highest = np.maximum(before, scores.max(axis=1, keepdims=True))
        weights, decay = np.exp(scores - _widen(highest, scores)), np.exp(before - highest)
        self.max_ref[...] = highest
        self.sum_ref[...] = decay * self.sum_ref[...] + weights.sum(axis=1, keepdims=True)
        self.acc_ref[...] = _widen(decay, self.acc_ref) * self.acc_ref[...] + weights @ values

    def result(self) -> Array:
        sums: Array = self.acc_ref[...]
        return sums * _widen(1 / self.sum_ref[...], sums)


def _widen(column: Array, like: Array | Ref) -> Array:
    """Widen a column that fills 128 lanes. Whole vregs are reused, so this costs nothing."""
    return np.tile(column, tl.cdiv(like.shape[-1], LANES))[..., : like.shape[-1]]
