"""What each family of transformer takes for a key that its `config.json` leaves out.

The figures are the defaults of the config classes in transformers 5.27. A key with no default here
follows from the others, or is one that the family does not read.
"""

from collections.abc import Mapping
from typing import NamedTuple

LLAMA_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
GPT2_SIZES = ("n_layer", "n_embd", "n_head", "vocab_size")
MLP_SIZES = ("intermediate_size", "moe_intermediate_size")
EXPERT_COUNTS = ("num_local_experts", "num_experts")  # two names for one number

# The other name under which GPT-2's families take a size.
GPT2_ALIASES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}

# What other libraries call these sizes.
_LAYERS, _WIDTH, _HEADS = ("n_layers", "num_layers"), ("dim", "d_model"), ("n_heads", "num_heads")
FOREIGN_NAMES = {
    "num_hidden_layers": (*_LAYERS, "n_layer"),
    "hidden_size": (*_WIDTH, "n_embd"),
    "num_attention_heads": (*_HEADS, "n_head"),
    "intermediate_size": ("hidden_dim", "ffn_dim", "d_ff", "n_inner"),
    "n_layer": _LAYERS,
    "n_embd": _WIDTH,
    "n_head": _HEADS,
}


class Family(NamedTuple):
    defaults: Mapping[str, float | None]
    classic: bool = False  # GPT-2's learned positions, layer norm, biases and ungated MLP
    qkv_bias: bool = False  # whatever the config says
    qk_norm: str | None = None  # its scales are one "head" long, or as long as "all" of the heads
    gelu: bool = False  # in the place of SiLU
    post_norms: bool = False  # it normalises each branch's result too
    slides: str | None = None  # which layers have the window: a key of `layer_patterns.PATTERNS`


def _llama(*sizes: int, mlp: int, positions: int, **others: float) -> dict[str, float]:
    named: dict[str, float] = dict(zip(LLAMA_SIZES, sizes, strict=True))
    return named | {"intermediate_size": mlp, "max_position_embeddings": positions} | others


_MISTRAL = _llama(32, 4096, 32, 32000, mlp=14336, positions=131072, num_key_value_heads=8)
_QWEN = _llama(32, 4096, 32, 151936, mlp=22016, positions=32768, num_key_value_heads=32)
_QWEN_WINDOW = dict(use_sliding_window=False, sliding_window=4096, max_window_layers=28)
_GEMMA = dict(head_dim=256, tie_word_embeddings=True, attention_bias=False)
_GEMMA2 = _llama(26, 2304, 8, 256000, mlp=9216, positions=8192, num_key_value_heads=4) | _GEMMA
_GPT2 = dict(n_layer=12, n_embd=768, n_head=12, vocab_size=50257, n_positions=1024)

FAMILIES = {
    "llama": Family(
        _llama(32, 4096, 32, 32000, mlp=11008, positions=2048, attention_bias=False, mlp_bias=False)
    ),
    "mistral": Family(_MISTRAL | dict(sliding_window=4096), slides="all"),
    "qwen2": Family(_QWEN | _QWEN_WINDOW, qkv_bias=True, slides="last"),
    "qwen3": Family(
        _QWEN | _QWEN_WINDOW | dict(head_dim=128, attention_bias=False),
        qk_norm="head",
        slides="last",
    ),
    "gemma": Family(
        _llama(28, 3072, 16, 256000, mlp=24576, positions=8192, num_key_value_heads=16) | _GEMMA,
        gelu=True,
    ),
    "gemma2": Family(
        _GEMMA2 | dict(sliding_window=4096, attn_logit_softcapping=50, final_logit_softcapping=30),
        gelu=True,
        post_norms=True,
        slides="alternate",
    ),
    "gemma3_text": Family(
        {**_GEMMA2, "attn_logit_softcapping": None, "final_logit_softcapping": None}
        | dict(vocab_size=262208, max_position_embeddings=131072)
        | dict(sliding_window=4096, sliding_window_pattern=6),
        qk_norm="head",
        gelu=True,
        post_norms=True,
        slides="periodic",
    ),
    "phi3": Family(_llama(32, 3072, 32, 32064, mlp=8192, positions=4096), slides="all"),
    "mixtral": Family(_MISTRAL | dict(num_experts=8, num_experts_per_tok=2), slides="all"),
    "qwen2_moe": Family(
        _llama(24, 2048, 16, 151936, mlp=5632, positions=32768, num_key_value_heads=16)
        | dict(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
        | dict(shared_expert_intermediate_size=5632, decoder_sparse_step=1, qkv_bias=True)
        | _QWEN_WINDOW,
        slides="first alternate",
    ),
    "qwen3_moe": Family(
        _llama(24, 2048, 32, 151936, mlp=6144, positions=32768, num_key_value_heads=4)
        | dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
        | dict(attention_bias=False, decoder_sparse_step=1)
        | dict(use_sliding_window=False, sliding_window=4096),
        qk_norm="head",
        slides="all",
    ),
    "olmoe": Family(
        _llama(16, 2048, 16, 50304, mlp=2048, positions=4096)
        | dict(num_experts=64, num_experts_per_tok=8, attention_bias=False),
        qk_norm="all",
    ),
    "gpt2": Family(_GPT2, classic=True, gelu=True),
    "gpt_bigcode": Family(_GPT2 | dict(multi_query=True), classic=True, gelu=True),
}

# A model that also takes images, and the family of its `text_config`, which is all that trains.
TEXT_MODELS = {"gemma3": "gemma3_text"}
