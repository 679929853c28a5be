"""Whole models: distilgpt2 beside NumPy, Llama-3-8B from shapes, and how compiling scales."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tpusim
from benchmarks.fairness import best_seconds, in_a_fresh_process, on_threads, seconds
from benchmarks.matmul import Floats
from benchmarks.memory import STATUS, status_bytes
from benchmarks.rows import MEBIBYTES, MILLISECONDS, Row, at_most, beside, within
from examples import gpt2, llama
from tpusim.runtime.compiled import forget_compiled

TINY = dict(tokens=8, layers=1, words=64, llama_layers=1, llama_tokens=8, rounds=1)
WIDTH = 768


def measure(
    tokens: int = 512,
    layers: int = gpt2.LAYERS,
    words: int = 50257,
    llama_layers: int = llama.LAYERS,
    llama_tokens: int = llama.TOKENS,
    rounds: int = 2,
) -> Iterator[Row]:
    tensors, ids = _checkpoint(layers, words), np.arange(tokens, dtype=np.int32) % words
    narrow, wide = (gpt2.build(tensors, dtype, layers) for dtype in ("bf16", "f32"))
    ours = partial(tpusim.run, gpt2.prefill, narrow, ids)
    peers = {
        "the same function in NumPy f32": lambda: gpt2.prefill(wide, ids)[0],
        "NumPy f32 in place": partial(_prefill_in_place, wide, ids),
    }
    if not np.allclose(*(work() for work in peers.values()), atol=1e-3):
        raise AssertionError("the two NumPy models give different logits")
    tpusim.run(np.tanh, np.ones(8, np.float32))  # loads what Numba has compiled
    forget_compiled()
    with on_threads(1):
        first = seconds(ours)
        warm, *times = best_seconds([ours, *peers.values()], rounds)
    name = f"distilgpt2, {tokens} tokens, values and cycles"
    yield from beside(name, MILLISECONDS, warm, dict(zip(peers, times, strict=True)), at_most(3))
    yield Row(f"{name}, with compilation, vs the faster of those", MILLISECONDS, first, min(times))

    _time_llama(1, 8)  # fills Numba's cache
    took, peak_bytes = in_a_fresh_process(_time_llama, llama_layers, llama_tokens)
    name = f"Llama-3-8B, {llama_tokens:,} tokens, timing with compilation"
    yield Row(name, MILLISECONDS, took, target=within(10, "10 s"))
    if peak_bytes:
        yield Row(f"{name}, peak memory", MEBIBYTES, peak_bytes, target=within(1e9, "1 GB"))

    many, few = (
        in_a_fresh_process(_compile_seconds, count * llama_layers, llama_tokens)
        for count in (10, 1)
    )
    name = f"compiling {10 * llama_layers} layers vs {llama_layers}, tiles already chosen"
    yield Row(name, MILLISECONDS, many, few, at_most(12))


def _prefill_in_place(model: Any, ids: NDArray[np.int32]) -> Floats:
    """`gpt2.prefill`'s logits with few temporaries, and attention a head at a time."""

    def dense(x: Floats, weights: tuple[Floats, Floats]) -> Floats:
        y = x @ weights[0]
        y += weights[1]
        return y

    def norm(x: Floats, scale: Floats, bias: Floats | float = 0) -> Floats:
        y = x - x.mean(axis=1, keepdims=True)
        y /= np.sqrt(np.einsum("ij,ij->i", y, y) / WIDTH + 1e-5)[:, None]
        y *= scale
        y += bias
        return y

    x = model["tokens"][ids] + model["positions"][: len(ids)]
    mask = np.triu(np.full((len(x), len(x)), -np.inf, np.float32), 1)
    for layer in model["layers"]:
        qkv = dense(norm(x, *layer["ln_1"]), layer["attn.c_attn"])
        heads = []
        for q, k, v in qkv.reshape(len(x), 3, gpt2.HEADS, -1).transpose(2, 1, 0, 3):
            scores = (q * q.shape[1] ** -0.5) @ k.T
            scores += mask
            scores -= scores.max(axis=1, keepdims=True)
            np.exp(scores, out=scores)
            heads.append(scores @ v / scores.sum(axis=1, keepdims=True))
        x += dense(np.hstack(heads), layer["attn.c_proj"])
        hidden = dense(norm(x, *layer["ln_2"]), layer["mlp.c_fc"])
        for row in np.array_split(hidden, -(-len(x) // 16)):  # so that each stays in the cache
            row *= 0.5 + 0.5 * np.tanh((2 / np.pi) ** 0.5 * row * (1 + 0.044715 * row * row))
        x += dense(hidden, layer["mlp.c_proj"])
    return dense(norm(x, model["ln_f"]), model["head"])


def _checkpoint(layers: int, words: int) -> dict[str, Floats]:
    """Random, with distilgpt2's shapes: no time depends on the values."""
    sizes: dict[str, tuple[int, ...]] = {"wte.weight": (words, WIDTH), "wpe.weight": (1024, WIDTH)}
    parts = dict.fromkeys(("ln_1", "ln_2"), (WIDTH,)) | {
        name: (rows * WIDTH, columns * WIDTH)
        for name, (rows, columns) in zip(gpt2.DENSE, ((1, 3), (1, 1), (1, 4), (4, 1)), strict=True)
    }
    named = {f"h.{n}.{name}": size for n in range(layers) for name, size in parts.items()}
    for name, size in (named | {"ln_f": (WIDTH,)}).items():
        sizes |= {f"{name}.weight": size, f"{name}.bias": size[-1:]}
    rng = np.random.default_rng(0)
    return {
        f"transformer.{name}": (rng.random(size, np.float32) - 0.5) / 8
        for name, size in sizes.items()
    }


def _time_llama(layers: int, tokens: int) -> tuple[float, int]:
    start = time.perf_counter()
    tpusim.run(llama.forward, *llama.inputs(layers, tokens), chip=llama.CHIP)
    return time.perf_counter() - start, status_bytes("VmHWM") if STATUS.exists() else 0


def _compile_seconds(layers: int, tokens: int) -> float:
    """Layers that are alike share their kernels, so a first model pays for those."""
    chip = tpusim.chip(llama.CHIP, hbm_bytes=1 << 40)
    tpusim.compile(llama.forward, *llama.inputs(2, tokens), chip=chip)
    work = partial(tpusim.compile, llama.forward, *llama.inputs(layers, tokens), chip=chip)
    return best_seconds([work], 1)[0]
