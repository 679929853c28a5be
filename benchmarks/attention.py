"""Values and cycles of flash attention, beside NumPy's attention and Pallas' interpreters.

Each side starts from float32 arrays, and is timed once it has compiled.
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_limits

import tpusim
from benchmarks.fairness import best_seconds, on_threads
from benchmarks.matmul import REST_SECONDS, Floats
from benchmarks.rows import MILLISECONDS, Row, Target, at_most, beside
from tpusim import kernels
from tpusim.host import thread_count

LESS = Target("< 1", lambda ours, peer: ours < peer)
TINY = dict(heads=1, seq=128, rounds=1)


def measure(heads: int = 8, seq: int = 2048, dim: int = 128, rounds: int = 5) -> Iterator[Row]:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, heads, seq, dim), np.float32)
    name = f"flash attention, {heads} × {seq} × {dim}"
    ours, expected = partial(simulated, q, k, v), in_numpy(q, k, v)
    _check("tpusim", ours(), expected)
    for threads in sorted({1, thread_count()}):
        # BLAS's own threads spin on for a while, so they come last, before the rest.
        plain = {"NumPy f32, heads on threads": partial(_heads_on_threads, q, k, v)}
        plain = (plain if threads > 1 else {}) | {"NumPy f32": partial(in_numpy, q, k, v)}
        rest = partial(time.sleep, REST_SECONDS)
        with on_threads(threads):
            own, *times, _ = best_seconds([ours, *plain.values(), rest], rounds)
        label = f"{name}, {threads} thread{'s' * (threads > 1)}"
        found = dict(zip(plain, times, strict=True))
        yield from beside(label, MILLISECONDS, own, found, at_most(2))

    if find_spec("jax") is None:
        yield Row(f"{name}, vs Pallas", MILLISECONDS, skipped="needs JAX: pip install '.[bench]'")
        return
    peers = {
        "Pallas' TPU interpret mode, our blocks": in_pallas(q, k, v, _our_blocks(q, k, v), True),
        "Pallas' TPU interpret mode, a block a head": in_pallas(q, k, v, (seq, seq), True),
        "Pallas' interpret=True, a block a head": in_pallas(q, k, v, (seq, seq), False),
    }
    for peer, work in peers.items():
        _check(peer, work(), expected)
    own, *times = best_seconds([ours, *peers.values()], min(rounds, 3))  # each on all the cores
    yield from beside(name, MILLISECONDS, own, dict(zip(peers, times, strict=True)), LESS)


def simulated(*arrays: Floats) -> Floats:
    return tpusim.run(kernels.flash_attention, *(tpusim.cast(x, "bf16") for x in arrays)).output


def in_numpy(q: Floats, k: Floats, v: Floats) -> Floats:
    """A head at a time and in place, which is faster than the one-line formula."""
    out = np.empty_like(q)
    for head in np.ndindex(q.shape[:2]):
        scores = (q[head] * q.shape[-1] ** -0.5) @ k[head].T
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        out[head] = scores @ v[head] / scores.sum(axis=1, keepdims=True)
    return out


def _heads_on_threads(q: Floats, k: Floats, v: Floats) -> list[Floats]:
    """Then the softmax is shared out too, and not the matmuls alone."""
    heads = (np.split(x, x.shape[1], axis=1) for x in (q, k, v))
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(in_numpy, *heads))


def _our_blocks(*arrays: Floats) -> tuple[int, int]:
    shapes = (tpusim.Shape(x.shape, "bf16") for x in arrays)
    (kernel,) = tpusim.run(kernels.flash_attention, *shapes).to_dict()["kernels"]
    return kernel["blocks"]["q_ref"][0], kernel["blocks"]["k_ref"][0]


def in_pallas(
    q: Floats, k: Floats, v: Floats, rows: tuple[int, int], simulates_memory: bool
) -> Callable[[], Floats]:
    """JAX's own TPU kernel, with these `rows` of q and k. Larger blocks are faster to interpret."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import jax
    from jax.experimental.pallas import tpu as pltpu
    from jax.experimental.pallas.ops.tpu import flash_attention as peer

    blocks = peer.BlockSizes(block_q=rows[0], block_k_major=rows[1], block_k=rows[1], block_b=1)

    @jax.jit
    def attention(*arrays):
        narrow = (x.astype("bfloat16") for x in arrays)
        return peer.flash_attention(*narrow, sm_scale=q.shape[-1] ** -0.5, block_sizes=blocks)

    def run() -> Floats:
        with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams() if simulates_memory else True):
            return np.asarray(attention(q, k, v))

    return run


def _check(who: str, got: Floats, expected: Floats) -> None:
    """What is timed is attention, to within the rounding of bf16."""
    error = np.abs(got.astype(np.float32) - expected).max()
    if not error <= 2**-5 * np.abs(expected).max():
        raise AssertionError(f"the attention of {who} is off by {error}")
