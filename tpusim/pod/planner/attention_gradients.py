"""Causal flash attention for training: the library's kernel, and one kernel for its gradients.

Arrays are [batch, heads, seq, dim]. `log_sums` has the log of each query's softmax denominator, and
is [batch, heads, 1, seq].
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpusim import kernels
from tpusim import lang as tl
from tpusim.ir import Shape
from tpusim.lang import Array, Ref
from tpusim.memory.layout import LANES, ceil_div
from tpusim.nn.array_kinds import widened
from tpusim.trace import hlo

LARGEST_BLOCK = 1024
_KEYS_AT_ONCE = 512
_VMEM_BYTES_A_SCORE = 16  # of a block: the scores, what is made of them, and the operands
_VMEM_BYTES_A_FEATURE = 40  # of a block's row, in the gradients' buffers and totals


class Attention(NamedTuple):
    window: int | None = None
    soft_cap: float | None = None

    def forward(self, q: Array, k: Array, v: Array) -> Any:
        """The result, and the log-sums."""
        block = self._block(q)
        tiles = dict(bq=block, bk=block if self.window and block < LARGEST_BLOCK else None)
        settings: dict[str, Any] = self._asdict() | tiles
        groups = _by_group(k, q, k, v)
        out, log_sums = kernels.flash_attention(*groups, causal=True, log_sums=True, **settings)
        return out.reshape(q.shape), log_sums.reshape(*q.shape[:2], 1, -1)

    def backward(
        self, d_out: Array, q: Array, k: Array, v: Array, out: Array, log_sums: Array
    ) -> list[Any]:
        """The gradients of `q`, `k` and `v`."""
        seq, block = q.shape[2], self._block(q)
        dots = (widened(out) * widened(d_out)).sum(axis=-1).reshape(log_sums.shape)
        spare = 0, -seq % block
        blocks = [hlo.pad_axis(x, 2, 0, spare) for x in (q, k, v, d_out)]
        rows = [hlo.pad_axis(x, 3, 0, spare) for x in (log_sums, dots)]
        padded = self._gradients(block, *_by_group(k, *blocks, *rows))
        dq, *by_head = (x[:, :, :seq] for x in padded)
        return [dq.reshape(q.shape), *(x.sum(axis=1).reshape(k.shape) for x in by_head)]

    def _block(self, q: Array) -> int:
        """As large as fits, unless much of it would lie outside the window."""
        most, (seq, dim) = LARGEST_BLOCK, q.shape[2:]
        while most > LANES and not _fits(most, seq, dim):
            most //= 2
        most = min(most, max(self.window // 2, 2 * LANES)) if self.window else most
        return ceil_div(seq, ceil_div(seq, most) * LANES) * LANES

    def _gradients(self, block: int, q: Array, k: Array, *others: Array) -> Any:
        """Block `j` of the keys stays in VMEM, while `step` walks the queries that see it.

        The scores are computed again, with a row for each key. Each head of the queries has its own
        gradients of the keys and values. Those of the queries add up in VMEM, or else in HBM.
        """
        (batch, heads, seq, dim), (window, soft_cap) = q.shape, self
        count, chip = seq // block, tl.target().chip
        steps = min(count, ceil_div(window - 1, block) + 1) if window else count
        stays = _resident_bytes(seq, dim) > 0

        def queries_at(j: Array, step: Array) -> Any:
            """Idle steps come first, so that the last one hides the next keys' fetch."""
            return np.minimum(j, count - steps) + step

        def body(q: Ref, k: Ref, v: Ref, d_out: Ref, logs: Ref, dots: Ref, *outputs: Ref) -> None:
            dq, dk, dv, k_total, v_total = outputs
            j, step = tl.program_id(2), tl.program_id(3)
            i = queries_at(j, step)
            q_total = dq.at[tl.ds(i * block, block)] if stays else dq
            tl.when(step == 0)(partial(_clear, k_total, v_total))
            tl.when(j == np.maximum(i - steps + 1, 0))(partial(_clear, q_total))

            def accumulate(masked: bool) -> None:
                for start in range(0, block, _KEYS_AT_ONCE):
                    part = slice(start, start + _KEYS_AT_ONCE)
                    scores, slope = k[part] @ q[...].T * dim**-0.5, dim**-0.5
                    if soft_cap:
                        tanh = np.tanh(scores * (1 / soft_cap))
                        scores, slope = soft_cap * tanh, slope * (1 - tanh * tanh)
                    probs = np.exp(scores - logs[...])
                    if masked:
                        behind = tl.iota(probs.shape, 1) - tl.iota(probs.shape, 0)
                        behind += (i - j) * block - start
                        seen = (behind >= 0) & (behind < window) if window else behind >= 0
                        probs = np.where(seen, probs, 0)
                    d_probs = v[part] @ d_out[...].T
                    d_scores = (probs * (d_probs - dots[...]) * slope).astype(q.dtype)
                    v_total[part] += probs.astype(v.dtype) @ d_out[...]
                    k_total[part] += d_scores @ q[...]
                    q_total[...] += d_scores.T @ k[part]

            is_inside = (i > j) & ((i - j + 1) * block <= window) if window else i > j
            on_edge = partial(tl.when(i >= j), partial(accumulate, True))
            tl.cond(is_inside, partial(accumulate, False), on_edge)

            @tl.when(step == steps - 1)
            def _() -> None:
                dk[...], dv[...] = (x[...].astype(k.dtype) for x in (k_total, v_total))

        def at_queries(b: Array, h: Array, j: Array, step: Array) -> tuple[Any, ...]:
            return b, h, np.maximum(queries_at(j, step), j), 0

        sizes = None, None, block, dim
        rows = tl.BlockSpec(sizes, at_queries)
        stats = tl.BlockSpec((None, None, 1, block), lambda *x: (*x[:2], 0, at_queries(*x)[2]))
        keys = tl.BlockSpec(sizes, lambda b, h, j, step: (b, 0, j, 0))
        own_keys = tl.BlockSpec(sizes, lambda b, h, j, step: (b, h, j, 0))
        whole = tl.BlockSpec((None, None, seq, dim), lambda b, h, j, step: (b, h, 0, 0))
        revisited = tl.BlockSpec(sizes, at_queries, pipeline_mode=tl.Buffered(1, revisit=True))
        return tl.kernel(
            body,
            [Shape(q.shape, dtype) for dtype in (np.float32, k.dtype, k.dtype)],
            grid=(batch, heads, count, steps),
            in_specs=[rows, keys, keys, rows, stats, stats],
            out_specs=[whole if stays else revisited, own_keys, own_keys],
            scratch_shapes=[tl.VMEM((block, dim), np.float32)] * 2,
            dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary"),
            vmem_limit_bytes=chip.vmem_bytes,
            name="attention_gradients",
        )(q, k, *others)


def _resident_bytes(seq: int, dim: int) -> int:
    """Two buffers of a head's gradients of the queries stay in VMEM, if they take a quarter."""
    needed = 8 * seq * ceil_div(dim, LANES) * LANES
    return needed if needed <= tl.target().chip.vmem_bytes // 4 else 0


def _fits(block: int, seq: int, dim: int) -> bool:
    """The forward kernel has the default limit, and the gradients' has all of VMEM."""
    chip, features = tl.target().chip, ceil_div(dim, LANES) * LANES
    forward = _VMEM_BYTES_A_SCORE * block * max(block, 4 * features)
    row = _VMEM_BYTES_A_SCORE * min(block, _KEYS_AT_ONCE) + _VMEM_BYTES_A_FEATURE * features
    backward = block * row + _resident_bytes(seq, dim)
    return forward <= chip.vmem_limit_bytes and backward <= chip.vmem_bytes


def _by_group(k: Array, *arrays: Array) -> list[Any]:
    """With each head of the keys as a batch of its own."""
    return [x.reshape(k.shape[0] * k.shape[1], -1, *x.shape[2:]) for x in arrays]


def _clear(*refs: Ref) -> None:
    for ref in refs:
        ref[...] = 0
