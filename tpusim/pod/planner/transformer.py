"""A transformer's sizes, from a Hugging Face `config.json`."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tpusim.errors import Error, prefixing_errors, suggest
from tpusim.io.text_files import read_text
from tpusim.ir.source_locations import warn
from tpusim.pod.planner import families
from tpusim.pod.planner.families import FAMILIES

Config = str | os.PathLike[str] | Mapping[str, object]

MAX_BYTES = 2**22
MAX_LAYERS = 512
MAX_SIZE = 2**24

_SIZES = (*families.LLAMA_SIZES, *families.GPT2_SIZES, *families.MLP_SIZES)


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
    biased: frozenset[str] = frozenset()  # of "qkv", "out" and "mlp"
    qk_norm_scales: int = 0  # in one layer, for the norms of its queries and keys


def read_model(config: Config) -> Model:
    """From the file, the folder that holds it, or its contents as a dict."""
    if hasattr(config, "to_dict"):  # a config object of the transformers library
        config = config.to_dict()
    if isinstance(config, Mapping):
        return _model(config)
    if not isinstance(config, str | os.PathLike):
        raise Error(f"the config is {config!r:.40}; give the path of a config.json, or a dict")
    is_folder = os.path.isdir(os.path.expanduser(config))
    path = Path(config, "config.json") if is_folder else Path(config)
    text = read_text(path, MAX_BYTES)
    try:
        with prefixing_errors(path):
            return _model(json.loads(text, object_pairs_hook=_unambiguous))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON ({error}); give a model's config.json") from None


def _unambiguous(pairs: Iterable[tuple[object, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if found.setdefault(str(key).strip().lower(), value) not in (value,):
            raise Error(f"{key!r:.40} has two values; remove one")
    return found


def _model(given: object) -> Model:
    if not isinstance(given, Mapping):
        raise Error("a config is one JSON object, with keys such as model_type and hidden_size")
    config = _unambiguous(given.items())
    family = str(config.get("model_type")).strip().lower()
    if is_guessed := config.get("model_type") is None:
        family = "gpt2" if "n_embd" in config else "llama"
        family = "mixtral" if "num_local_experts" in config else family
    if family not in FAMILIES:
        raise Error(
            f"the layers of model_type {family!r:.40} are unknown; {suggest(family, FAMILIES)}"
        )
    defaults: dict[str, object] = {**FAMILIES[family].defaults}
    if is_guessed:  # a guess is no ground for taking a model's sizes
        unknown = (*_SIZES, "num_key_value_heads")
        defaults = {key: value for key, value in defaults.items() if key not in unknown}
        defaults |= {key: config[key] for key in config.keys() & {"multi_query"}}
    absent = sorted((defaults.keys() & _SIZES) - config.keys())
    for key in absent:
        for typed in difflib.get_close_matches(key, config.keys() - _SIZES, cutoff=0.85):
            raise Error(f"the config has no {key}, but has {typed!r:.40}; correct its spelling")
    _warn_of_other_names(config, absent, defaults)
    model = (_gpt2 if FAMILIES[family].classic else _llama)(config, defaults, family)
    if model.layers > MAX_LAYERS:
        raise Error(f"the model has {model.layers:,} layers; keep to {MAX_LAYERS}")
    if model.heads % model.kv_heads and "num_key_value_heads" not in config:
        warn(
            f"the config has no num_key_value_heads, and {family}'s default of {model.kv_heads} "
            f"does not divide {model.heads} heads, so each head has its own; add the key"
        )
        return _model(config | {"num_key_value_heads": model.heads})
    if model.heads % model.kv_heads:
        raise Error(f"num_key_value_heads is {model.kv_heads}; make it divide {model.heads} heads")
    if model.active_experts > model.experts:
        raise Error(f"num_experts_per_tok is more than the {model.experts} experts; lower it")
    return model


def _warn_of_other_names(
    config: Mapping[str, object], absent: Sequence[str], defaults: Mapping[str, object]
) -> None:
    """transformers would ignore such a key too, but its author surely meant it."""
    for key in absent:
        longer = (name for name in config.keys() - _SIZES if key in name)
        for other in sorted(config.keys() & {*longer, *families.FOREIGN_NAMES.get(key, ())}):
            warn(f"{other} is ignored, and {key} has its default of {defaults[key]}; rename it")


def _llama(given: Mapping[str, object], defaults: Mapping[str, object], family: str) -> Model:
    # A null stays, and stands for the size that follows from the others.
    config = {**defaults, **given}
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    has_experts = "num_experts" in defaults
    experts = _aliased(given, defaults, *families.EXPERT_COUNTS) if has_experts else 1
    for key in (*families.EXPERT_COUNTS, "n_routed_experts"):
        if given.get(key) not in (None, 0, 1) and _size(given, key) != experts:
            raise Error(f"a {family} model has no {key}; remove it, or make model_type mixtral")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step") not in (None, 1):
        raise Error("only some layers have experts, and the planner takes all layers to be alike")
    kv_heads, stated = _size(config, "num_key_value_heads", heads), config.get("head_dim")
    head_dim = _head_dim(hidden, heads) if stated is None else _size(config, "head_dim")
    biased = {"qkv"} if FAMILIES[family].qkv_bias else set()
    for key, parts in (("attention_bias", {"qkv", "out"}), ("mlp_bias", {"mlp"})):
        if key in defaults and _flag(config, key, False):
            biased |= parts
    normed_heads = {None: 0, "head": 2, "all": heads + kv_heads}[FAMILIES[family].qk_norm]
    own_width = "moe_intermediate_size" in defaults
    return Model(
        family=family,
        layers=_size(config, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=_size(config, "moe_intermediate_size" if own_width else "intermediate_size"),
        vocabulary=_size(config, "vocab_size"),
        positions=_aliased(given, defaults, "max_position_embeddings"),
        tied=_flag(config, "tie_word_embeddings", bool(defaults.get("tie_word_embeddings"))),
        classic=False,
        experts=experts,
        active_experts=_size(config, "num_experts_per_tok") if has_experts else 1,
        biased=frozenset(biased),
        qk_norm_scales=normed_heads * head_dim,
    )


def _gpt2(given: Mapping[str, object], defaults: Mapping[str, object], family: str) -> Model:
    layers, hidden, heads, positions = (
        _aliased(given, defaults, *names) for names in families.GPT2_ALIASES.items()
    )
    multi_query = "multi_query" in defaults and _flag(given, "multi_query", True)
    return Model(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=1 if multi_query else heads,
        head_dim=_head_dim(hidden, heads),
        mlp=_size(given, "n_inner", 4 * hidden),
        vocabulary=_aliased(given, defaults, "vocab_size"),
        positions=positions,
        tied=_flag(given, "tie_word_embeddings", True),
        classic=True,
        biased=frozenset({"qkv", "out", "mlp"}),
    )


def _aliased(given: Mapping[str, object], defaults: Mapping[str, object], *names: str) -> int:
    """A size that may go by any of `names`."""
    sizes = {_size(given, name) for name in names if given.get(name) is not None}
    if len(sizes) > 1:
        raise Error(f"{' and '.join(names)} are one size, but differ; remove one")
    if sizes:
        return sizes.pop()
    return _size(defaults, next((name for name in names if name in defaults), names[0]))


def _head_dim(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise Error(f"{heads} heads do not divide a hidden size of {hidden}; correct one of them")
    return hidden // heads


def _size(config: Mapping[str, object], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise Error(f"the config has no {key}; add it")
    digits = str(value).strip().removesuffix(".0")
    if not (len(digits) < 10 and digits.isdecimal() and 1 <= int(digits) <= MAX_SIZE):
        raise Error(f"{key} is {value!r:.40}; give a whole number from 1 to {MAX_SIZE:,}")
    return int(digits)


def _flag(config: Mapping[str, object], key: str, default: bool) -> bool:
    word = str(default if config.get(key) is None else config[key]).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise Error(f"{key} is {config[key]!r:.40}; give true or false")
    return word in ("true", "1")
