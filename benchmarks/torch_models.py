"""PyTorch models: BERT-base beside its own forward pass, and Llama-3-8B on the meta device."""

import os
import time
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import tpusim
from benchmarks.fairness import best_seconds, in_a_fresh_process, on_threads, seconds
from benchmarks.memory import STATUS, status_bytes
from benchmarks.rows import MEBIBYTES, MILLISECONDS, Row, at_most, within
from tpusim.runtime.compiled import forget_compiled

TINY = dict(tokens=8, layers=1, llama_layers=1, llama_tokens=8, rounds=1)


def measure(
    tokens: int = 512,
    layers: int = 12,
    llama_layers: int = 32,
    llama_tokens: int = 2048,
    rounds: int = 5,
) -> Iterator[Row]:
    """The weights are random: no time depends on the values."""
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers)).eval()
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    ours = partial(tpusim.run, tpusim.from_torch(model), ids)
    peer = partial(torch.inference_mode()(model), ids)
    name, before = f"BERT-base, {tokens} tokens, values and cycles", torch.get_num_threads()
    tpusim.run(tpusim.from_torch(torch.tanh), torch.ones(8))  # loads what Numba has compiled
    forget_compiled()
    yield Row(f"{name}, with export and compilation", MILLISECONDS, seconds(ours))
    for threads in sorted({1, os.cpu_count() or 1}):
        torch.set_num_threads(threads)
        with on_threads(threads):
            times = best_seconds([ours, peer], rounds)
        label = f"{name}, {threads} thread{'s' * (threads > 1)}, vs PyTorch f32"
        yield Row(label, MILLISECONDS, *times, at_most(2))
    torch.set_num_threads(before)

    took, peak_bytes = in_a_fresh_process(_time_llama, llama_layers, llama_tokens)
    name = f"Llama-3-8B on the meta device, {llama_tokens:,} tokens"
    yield Row(f"{name}, timing with export and compilation", MILLISECONDS, took)
    if peak_bytes:
        yield Row(f"{name}, peak memory", MEBIBYTES, peak_bytes, target=within(1e9, "1 GB"))


def _time_llama(layers: int, tokens: int) -> tuple[float, int]:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    start = time.perf_counter()
    tpusim.run(tpusim.from_torch(model), tpusim.Shape((1, tokens), "int32"), chip="v5p")
    return time.perf_counter() - start, status_bytes("VmHWM") if STATUS.exists() else 0
