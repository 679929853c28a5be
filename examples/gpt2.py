"""distilgpt2 with its real weights: prefill and decode, in bf16, FP8 and int8.

    python -m examples.gpt2

The model is plain NumPy, so called directly with f32 weights it is its own reference. It needs the
`huggingface_hub` and `tokenizers` packages, and downloads about 350 MB once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import tpusim
from examples.distilgpt2_inputs import HEADS, download, licence_ids, load_tokenizer
from tpusim import nn
from tpusim.lang import named_scope

Params = dict[str, Any]  # arrays, nested in dicts, lists and tuples
Cache = list[tuple[np.ndarray, np.ndarray]]  # each layer's keys and values

LAYERS = 6
DENSE = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")

INT8 = dict(weights="int8", activations="int8")
# Each has a chip that multiplies its format natively, and the arguments of `tpusim.quantize`.
RECIPES = {
    "bf16": ("v5e", dict(weights="bf16", activations="bf16")),
    "e4m3": ("v7", dict(weights="e4m3", activations="e4m3")),
    "int8": ("v5e", INT8),
    "int8 but the head": ("v5e", dict(INT8, keep="head")),
    "int8 but the worst": ("v5e", dict(INT8, keep=["head", "*.attn", "*.mlp.c_proj"])),
    "int8 in blocks": ("v5e", dict(INT8, block=128, keep=["head", "*.attn"])),
    "int8 weights": ("v5e", dict(weights="int8")),
    "int8 weights in blocks": ("v5e", dict(weights="int8", block=32)),
    "int8 weights but the head": ("v5e", dict(weights="int8", keep="head")),
}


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

        def dense(x: np.ndarray, name: str, number: int = number) -> np.ndarray:
            return _dense(x, *model["layers"][number][name], f"h.{number}.{name}")

        qkv = dense(nn.layer_norm(x, *layer["ln_1"]), "attn.c_attn")
        with named_scope(f"h.{number}.attn"):
            heads = attend(number, *qkv.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3))
        x = x + dense(heads.transpose(1, 0, 2).reshape(x.shape), "attn.c_proj")
        x = x + dense(nn.gelu(dense(nn.layer_norm(x, *layer["ln_2"]), "mlp.c_fc")), "mlp.c_proj")
    return _dense(nn.layer_norm(x, model["ln_f"]), *model["head"], "head")


def _dense(x: np.ndarray, w: np.ndarray, bias: np.ndarray, name: str) -> np.ndarray:
    with named_scope(name):
        return x @ w + bias


def build(tensors: dict[str, np.ndarray], dtype: str = "f32", layers: int = LAYERS) -> Params:
    """`tensors` are named as in the checkpoint. The matrices are cast to `dtype`."""

    def tensor(name: str) -> np.ndarray:
        return tensors[f"transformer.{name}"]

    def layer(prefix: str) -> Params:
        found: Params = {}
        for name in ("ln_1", "ln_2", *DENSE):
            w, bias = tensor(f"{prefix}{name}.weight"), tensor(f"{prefix}{name}.bias")
            found[name] = tpusim.cast(w, dtype) if name in DENSE else w, bias
        return found

    # Subtracting the mean logit changes no prediction, and makes rounding errors far smaller.
    head = (tensor("wte.weight") - tensor("wte.weight").mean(axis=0)).T
    return {
        "tokens": tensor("wte.weight"),
        "positions": tensor("wpe.weight"),
        "layers": [layer(f"h.{number}.") for number in range(layers)],
        "ln_f": tensor("ln_f.weight"),
        # The last norm's bias is large and the same for every token, so it is multiplied here.
        "head": (tpusim.cast(head, dtype), tensor("ln_f.bias") @ head),
    }


def real_inputs() -> tuple[dict[str, np.ndarray], np.ndarray, Any]:
    """The checkpoint, the start of the Apache licence as tokens, and the tokenizer."""
    tokenizer = load_tokenizer()
    return load_file(download("model.safetensors")), np.int32(licence_ids(tokenizer)), tokenizer


def agreement(
    tensors: dict[str, np.ndarray], ids: np.ndarray, recipe: str
) -> tuple[float, tpusim.Result]:
    """The share of the tokens after which the chip predicts what float32 does."""
    model, (chip, formats) = build(tensors), RECIPES[recipe]
    expected = prefill(model, ids)[0].argmax(-1)
    result = tpusim.run(tpusim.quantize(prefill, **formats), model, ids, chip=chip)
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
    for recipe, (chip, _) in RECIPES.items():
        share, result = agreement(tensors, ids, recipe)
        print(
            f"prefill of {len(ids)} tokens, {recipe} on {chip}: {result.seconds * 1e3:.2f} ms, "
            f"{result.utilization:.0%} of peak, top-1 agrees on {share:.1%}"
        )
    tokens, result = generate(build(tensors, "bf16"), ids[:120], 8)
    print(f"decode, bf16 on v5e: {result.seconds * 1e3:.2f} ms a token, bound by {result.bound}")
    print(f"...{tokenizer.decode(ids[110:120].tolist())}[{tokenizer.decode(tokens)}]")


if __name__ == "__main__":
    main()
