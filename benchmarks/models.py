"""Whole models: distilgpt2 beside NumPy, Llama-3-8B from shapes, and how compiling scales."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import tpusim
from benchmarks.fairness import best_seconds, in_a_fresh_process, on_threads
from benchmarks.memory import STATUS, status_bytes
from benchmarks.rows import MEBIBYTES, MILLISECONDS, Row, at_most, within
from examples import gpt2, llama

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
    with on_threads(1):
        works = [partial(tpusim.run, gpt2.prefill, narrow, ids), partial(gpt2.prefill, wide, ids)]
        ours, peer = best_seconds(works, rounds)
    name = f"distilgpt2, {tokens} tokens, values and cycles, vs NumPy in f32"
    yield Row(name, MILLISECONDS, ours, peer, at_most(3))

    _time_llama(1, 8)  # fills Numba's cache
    seconds, peak_bytes = in_a_fresh_process(_time_llama, llama_layers, llama_tokens)
    name = f"Llama-3-8B, {llama_tokens:,} tokens, timing with compilation"
    yield Row(name, MILLISECONDS, seconds, target=within(10, "10 s"))
    if peak_bytes:
        yield Row(f"{name}, peak memory", MEBIBYTES, peak_bytes, target=within(1e9, "1 GB"))

    many, few = (
        in_a_fresh_process(_compile_seconds, count * llama_layers, llama_tokens)
        for count in (10, 1)
    )
    name = f"compiling {10 * llama_layers} layers vs {llama_layers}, tiles already chosen"
    yield Row(name, MILLISECONDS, many, few, at_most(12))


def _checkpoint(layers: int, words: int) -> dict[str, Any]:
    """Random, with distilgpt2's shapes: no time depends on the values."""
    sizes: dict[str, Any] = {"wte.weight": (words, WIDTH), "wpe.weight": (1024, WIDTH)}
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
