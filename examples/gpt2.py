"""distilgpt2 with its real weights: prefill and decode, in bf16, FP8 and int8.

    python -m examples.gpt2

The model is plain NumPy, so called directly with f32 weights it is its own reference. It needs the
`huggingface_hub` and `tokenizers>=1` packages, and downloads about 350 MB once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import tpusim
from examples.distilgpt2_inputs import HEADS, TEXT, TOKENS, download
from examples.quantization import CHIPS, quantize, scaled_dot
from tpusim import nn

Params = dict[str, Any]  # arrays, nested in dicts, lists and tuples
Cache = list[tuple[np.ndarray, np.ndarray]]  # each layer's keys and values

LAYERS = 6
DENSE = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def prefill(model: Params, ids: np.ndarray) -> tuple[np.ndarray, Cache]:
    """The logits after each token, and each layer's keys and values."""

    def attend(layer: int, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        cache.append((k, v))
        return nn.attention(q, k, v, causal=True)

    cache: Cache = []
    x = nn.embedding(model["tokens"], ids) + model["positions"][: len(ids)]
    return _logits(model, x, attend), cache


def decode(
    model: Params, token: np.ndarray, position: np.ndarray, cache: Cache
) -> tuple[np.ndarray, Cache]:
    """The logits after one more token, and the cache with its keys and values at `position`."""

    def attend(layer: int, q: np.ndarray, *new_kv: np.ndarray) -> np.ndarray:
        pairs = zip(cache[layer], new_kv, strict=True)
        k, v = (nn.dynamic_update_slice(old, new, (0, position, 0)) for old, new in pairs)
        updated.append((k, v))
        return nn.attention(q, k, v, mask=np.arange(k.shape[1]) <= position)

    updated: Cache = []
    x = nn.embedding(model["tokens"], token)
    x = x + nn.embedding(model["positions"], position.reshape(1))
    return _logits(model, x, attend), updated


def _logits(model: Params, x: np.ndarray, attend: Callable[..., np.ndarray]) -> np.ndarray:
    for number, layer in enumerate(model["layers"]):

        def dense(x: np.ndarray, name: str, layer: Params = layer) -> np.ndarray:
            return scaled_dot(x, layer[name]) + layer[name]["bias"]

        qkv = dense(nn.layer_norm(x, *layer["ln_1"]), "attn.c_attn")
        heads = attend(number, *qkv.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3))
        x = x + dense(heads.transpose(1, 0, 2).reshape(x.shape), "attn.c_proj")
        x = x + dense(nn.gelu(dense(nn.layer_norm(x, *layer["ln_2"]), "mlp.c_fc")), "mlp.c_proj")
    # The last norm's bias is large, and the same for every token, so it is multiplied in advance.
    return scaled_dot(nn.layer_norm(x, model["ln_f"]), model["head"]) + model["head"]["bias"]


def build(tensors: dict[str, np.ndarray], dtype: str, layers: int = LAYERS) -> Params:
    """`tensors` are named as in the checkpoint."""

    def tensor(name: str) -> np.ndarray:
        return tensors[f"transformer.{name}"]

    def layer(prefix: str) -> Params:
        found: Params = {}
        for name in ("ln_1", "ln_2", *DENSE):
            w, bias = tensor(f"{prefix}{name}.weight"), tensor(f"{prefix}{name}.bias")
            found[name] = quantize(w, dtype) | {"bias": bias} if name in DENSE else (w, bias)
        return found

    # Subtracting the mean logit changes no prediction, and makes rounding errors far smaller.
    head = (tensor("wte.weight") - tensor("wte.weight").mean(axis=0)).T
    return {
        "tokens": tensor("wte.weight"),
        "positions": tensor("wpe.weight"),
        "layers": [layer(f"h.{number}.") for number in range(layers)],
        "ln_f": tensor("ln_f.weight"),
        "head": quantize(head, dtype) | {"bias": tensor("ln_f.bias") @ head},
    }


def real_inputs() -> tuple[dict[str, np.ndarray], np.ndarray, Any]:
    """The checkpoint, the start of the Apache licence as tokens, and the tokenizer."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download("tokenizer.json"))).compile()
    ids = list(tokenizer.encode(" ".join(TEXT.read_text("utf-8").split())).ids)[:TOKENS]
    return load_file(download("model.safetensors")), np.array(ids, np.int32), tokenizer


def agreement(
    tensors: dict[str, np.ndarray], ids: np.ndarray, dtype: str
) -> tuple[float, tpusim.Result]:
    """The share of the tokens after which the chip predicts what float32 does."""
    expected = prefill(build(tensors, "f32"), ids)[0].argmax(-1)
    result = tpusim.run(prefill, build(tensors, dtype), ids, chip=CHIPS[dtype])
    return float((result.output[0].argmax(-1) == expected).mean()), result


def generate(model: Params, prompt: np.ndarray, count: int) -> tuple[list[int], tpusim.Result]:
    """The likeliest tokens after the prompt, and the run of the last."""
    result = tpusim.run(prefill, model, prompt)
    logits, cache = result.output
    cache = [[np.pad(x, ((0, 0), (0, count), (0, 0))) for x in pair] for pair in cache]
    tokens = [int(logits[-1].argmax())]
    for position in range(len(prompt), len(prompt) + count - 1):
        result = tpusim.run(decode, model, np.int32(tokens[-1:]), np.int32(position), cache)
        logits, cache = result.output
        tokens.append(int(logits[-1].argmax()))
    return tokens, result


def main() -> None:
    tensors, ids, tokenizer = real_inputs()
    for dtype, chip in CHIPS.items():
        share, result = agreement(tensors, ids, dtype)
        print(
            f"prefill of {len(ids)} tokens, {dtype} on {chip}: {result.seconds * 1e3:.2f} ms, "
            f"{result.utilization:.0%} of peak, top-1 agrees on {share:.1%}"
        )
    tokens, result = generate(build(tensors, "bf16"), ids[:120], 8)
    print(f"decode, bf16 on v5e: {result.seconds * 1e3:.2f} ms a token, bound by {result.bound}")
    print(f"...{tokenizer.decode(ids[110:120].tolist())}[{tokenizer.decode(tokens)}]")


if __name__ == "__main__":
    main()
