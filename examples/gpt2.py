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
from examples.narrow import CHIPS, pack, times
from tpusim import nn

LAYERS = 6
DENSE = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def prefill(model: Any, ids: Any) -> Any:
    """The logits after each token, and each layer's keys and values."""

    def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
        cache.append((k, v))
        return nn.attention(q, k, v, causal=True)

    cache: list[Any] = []
    return _logits(
        model, nn.embedding(model["tokens"], ids) + model["places"][: len(ids)], attend
    ), cache


def decode(model: Any, token: Any, place: Any, cache: Any) -> Any:
    """The logits after one more token, and the cache with its keys and values at `place`."""

    def attend(layer: int, q: Any, *news: Any) -> Any:
        pairs = zip(cache[layer], news, strict=True)
        k, v = (nn.dynamic_update_slice(old, new, (0, place, 0)) for old, new in pairs)
        grown.append((k, v))
        return nn.attention(q, k, v, mask=np.arange(k.shape[1]) <= place)

    grown: list[Any] = []
    x = nn.embedding(model["tokens"], token) + nn.embedding(model["places"], place.reshape(1))
    return _logits(model, x, attend), grown


def _logits(model: Any, x: Any, attend: Callable[..., Any]) -> Any:
    for number, layer in enumerate(model["layers"]):

        def dense(x: Any, name: str, layer: Any = layer) -> Any:
            return times(x, layer[name]) + layer[name]["bias"]

        qkv = dense(nn.layer_norm(x, *layer["ln_1"]), "attn.c_attn")
        heads = attend(number, *qkv.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3))
        x = x + dense(heads.transpose(1, 0, 2).reshape(x.shape), "attn.c_proj")
        x = x + dense(nn.gelu(dense(nn.layer_norm(x, *layer["ln_2"]), "mlp.c_fc")), "mlp.c_proj")
    # The last norm's bias is large, and the same for every token, so it is multiplied in advance.
    return times(nn.layer_norm(x, model["ln_f"]), model["head"]) + model["head"]["bias"]


def build(tensors: dict[str, Any], dtype: str, layers: int = LAYERS) -> dict[str, Any]:
    """`tensors` are named as in the checkpoint."""

    def tensor(name: str) -> Any:
        return tensors[f"transformer.{name}"]

    def layer(prefix: str) -> dict[str, Any]:
        norms = {
            n: (tensor(f"{prefix}{n}.weight"), tensor(f"{prefix}{n}.bias"))
            for n in ("ln_1", "ln_2")
        }
        return norms | {
            name: pack(tensor(f"{prefix}{name}.weight"), dtype)
            | {"bias": tensor(f"{prefix}{name}.bias")}
            for name in DENSE
        }

    # Moving every logit alike changes no prediction, and without their mean they round far less.
    head = (tensor("wte.weight") - tensor("wte.weight").mean(axis=0)).T
    return {
        "tokens": tensor("wte.weight"),
        "places": tensor("wpe.weight"),
        "layers": [layer(f"h.{number}.") for number in range(layers)],
        "ln_f": tensor("ln_f.weight"),
        "head": pack(head, dtype) | {"bias": tensor("ln_f.bias") @ head},
    }


def real_inputs() -> tuple[dict[str, Any], Any, Any]:
    """The checkpoint, the start of the Apache licence as tokens, and the tokenizer."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download("tokenizer.json"))).compile()
    ids = list(tokenizer.encode(" ".join(TEXT.read_text("utf-8").split())).ids)[:TOKENS]
    return load_file(download("model.safetensors")), np.array(ids, np.int32), tokenizer


def agreement(tensors: dict[str, Any], ids: Any, dtype: str) -> tuple[float, tpusim.Result]:
    """The share of the tokens after which the chip predicts what float32 does."""
    expected = prefill(build(tensors, "f32"), ids)[0].argmax(-1)
    result = tpusim.run(prefill, build(tensors, dtype), ids, chip=CHIPS[dtype])
    return float((result.output[0].argmax(-1) == expected).mean()), result


def generate(model: Any, prompt: Any, count: int) -> tuple[list[int], tpusim.Result]:
    """The likeliest tokens after the prompt, and the run of the last."""
    result = tpusim.run(prefill, model, prompt)
    logits, cache = result.output
    cache = [[np.pad(x, ((0, 0), (0, count), (0, 0))) for x in pair] for pair in cache]
    tokens = [int(logits[-1].argmax())]
    for place in range(len(prompt), len(prompt) + count - 1):
        result = tpusim.run(decode, model, np.int32(tokens[-1:]), np.int32(place), cache)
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
