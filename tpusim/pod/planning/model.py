"""A transformer's sizes, from a Hugging Face `config.json`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpusim.errors import Error, suggest
from tpusim.frontends.text_files import read_text

Config = str | os.PathLike[str] | Mapping[str, Any]

MOST_BYTES = 2**22
MOST_LAYERS = 512
MOST_SIZE = 2**24

# Each family with Llama's layers, and the key for its number of experts if it has any.
_LIKE_LLAMA = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3")),
    "mixtral": "num_local_experts",
    **dict.fromkeys(("qwen3_moe", "olmoe"), "num_experts"),
}
_LIKE_GPT2 = ("gpt2", "gpt_bigcode")


@dataclass(frozen=True, kw_only=True)
class Model:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int  # the width of the MLP, or of one expert
    vocabulary: int
    positions: int
    tied: bool  # the embedding's table is also the last matrix
    classic: bool  # GPT-2's layers: learned positions, layer norm, biases and an ungated MLP
    experts: int = 1
    active_experts: int = 1


def read_model(config: Config) -> Model:
    """From the file, the folder that holds it, or its contents as a dict."""
    if hasattr(config, "to_dict"):  # a config object of the transformers library
        config = config.to_dict()
    if isinstance(config, Mapping):
        return _model(config)
    if not isinstance(config, str | os.PathLike):
        raise Error(f"the config is {config!r:.40}; give the path of a config.json, or a dict")
    path = (
        Path(config, "config.json") if os.path.isdir(os.path.expanduser(config)) else Path(config)
    )
    text = read_text(path, MOST_BYTES)
    try:
        return _model(json.loads(text, object_pairs_hook=_unambiguous))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON ({error}); give a model's config.json") from None
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _unambiguous(pairs: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(str(key).strip().lower(), value) not in (value,):
            raise Error(f"{key!r:.40} has two values; remove one")
    return found


def _model(given: Any) -> Model:
    if not isinstance(given, Mapping):
        raise Error("a config is one JSON object, with keys such as model_type and hidden_size")
    config = _unambiguous(given.items())
    family, known = str(config.get("model_type")).strip().lower(), [*_LIKE_LLAMA, *_LIKE_GPT2]
    if config.get("model_type") is None:
        family = "gpt2" if "n_embd" in config else "llama"
        family = "mixtral" if "num_local_experts" in config else family
    if family not in known:
        raise Error(
            f"the layers of model_type {family!r:.40} are unknown; {suggest(family, known)}"
        )
    model = (_gpt2 if family in _LIKE_GPT2 else _llama)(config, family)
    if model.layers > MOST_LAYERS:
        raise Error(f"the model has {model.layers:,} layers; keep to {MOST_LAYERS}")
    if model.heads % model.kv_heads:
        raise Error(f"num_key_value_heads is {model.kv_heads}; make it divide {model.heads} heads")
    if model.active_experts > model.experts:
        raise Error(f"num_experts_per_tok is more than the {model.experts} experts; lower it")
    return model


def _llama(config: dict[str, Any], family: str) -> Model:
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    experts_key, own_width = _LIKE_LLAMA[family], family == "qwen3_moe"
    for key in {"num_local_experts", "num_experts", "n_routed_experts"} - {experts_key}:
        if config.get(key) not in (None, 0, 1) and config[key] != config.get(experts_key or ""):
            raise Error(f"a {family} model has no {key}; remove it, or make model_type mixtral")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step") not in (None, 1):
        raise Error("only some layers have experts, and the planner takes all layers to be alike")
    stated = config.get("head_dim") is not None
    return Model(
        family=family,
        layers=_size(config, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_dim=_size(config, "head_dim") if stated else _head_dim(hidden, heads),
        mlp=_size(config, "moe_intermediate_size" if own_width else "intermediate_size"),
        vocabulary=_size(config, "vocab_size"),
        positions=_size(config, "max_position_embeddings", 2048),
        tied=_flag(config, "tie_word_embeddings", family == "gemma"),
        classic=False,
        experts=_size(config, experts_key) if experts_key else 1,
        active_experts=_size(config, "num_experts_per_tok") if experts_key else 1,
    )


def _gpt2(config: dict[str, Any], family: str) -> Model:
    hidden, heads = _size(config, "n_embd"), _size(config, "n_head")
    return Model(
        family=family,
        layers=_size(config, "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=1 if _flag(config, "multi_query", family == "gpt_bigcode") else heads,
        head_dim=_head_dim(hidden, heads),
        mlp=_size(config, "n_inner", 4 * hidden),
        vocabulary=_size(config, "vocab_size"),
        positions=_size(config, "n_positions", 1024),
        tied=_flag(config, "tie_word_embeddings", True),
        classic=True,
    )


def _head_dim(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise Error(f"{heads} heads do not divide a hidden size of {hidden}; correct one of them")
    return hidden // heads


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise Error(f"the config has no {key}; add it")
    digits = str(value).strip().removesuffix(".0")
    if not (len(digits) < 10 and digits.isdecimal() and 1 <= int(digits) <= MOST_SIZE):
        raise Error(f"{key} is {value!r:.40}; give a whole number from 1 to {MOST_SIZE:,}")
    return int(digits)


def _flag(config: dict[str, Any], key: str, default: bool) -> bool:
    word = str(default if config.get(key) is None else config[key]).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise Error(f"{key} is {config[key]!r:.40}; give true or false")
    return word in ("true", "1")
