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
from tpusim.pod.planner.config_values import cap_in, flag_in, size_in
from tpusim.pod.planner.families import FAMILIES, TEXT_MODELS
from tpusim.pod.planner.layer_patterns import Block, blocks_of

Config = str | os.PathLike[str] | Mapping[str, object]

MAX_BYTES = 2**22

_SIZES = (*families.LLAMA_SIZES, *families.GPT2_SIZES, *families.MLP_SIZES)
_BIASES = {"attention_bias": {"qkv", "out"}, "qkv_bias": {"qkv"}, "mlp_bias": {"mlp"}}


@dataclass(frozen=True, kw_only=True)
class Model:
    family: str
    blocks: tuple[Block, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int  # the width of a dense MLP
    vocabulary: int
    positions: int
    tied: bool  # the embedding's table is also the last matrix
    experts: int = 1
    active_experts: int = 1
    expert_mlp: int = 0  # the width of one expert
    shared_mlp: int = 0  # and of the one that takes every token
    biased: frozenset[str] = frozenset()  # of "qkv", "out" and "mlp"
    attention_cap: float | None = None  # soft caps on the scores, and on the logits
    logit_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def traits(self) -> families.Family:
        return FAMILIES[self.family]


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
    if family in TEXT_MODELS:
        return _text_model(config, TEXT_MODELS[family])
    if family not in FAMILIES:
        hint = suggest(family, [*FAMILIES, *TEXT_MODELS])
        raise Error(f"the layers of model_type {family!r:.40} are unknown; {hint}")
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


def _text_model(config: Mapping[str, object], family: str) -> Model:
    """With no `text_config`, the sizes are taken to stand beside the `model_type`."""
    text = config if config.get("text_config") is None else config["text_config"]
    if not isinstance(text, Mapping):
        raise Error(f"text_config is {text!r:.40}; give an object, with keys such as hidden_size")
    tying = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
    return _model(_unambiguous(text.items()) | tying | {"model_type": family})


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
    hidden, heads = size_in(config, "hidden_size"), size_in(config, "num_attention_heads")
    has_experts = "num_experts" in defaults
    experts = _aliased(given, defaults, *families.EXPERT_COUNTS) if has_experts else 1
    for key in (*families.EXPERT_COUNTS, "n_routed_experts"):
        if given.get(key) not in (None, 0, 1) and size_in(given, key) != experts:
            raise Error(f"a {family} model has no {key}; remove it, or make model_type mixtral")
    kv_heads, stated = size_in(config, "num_key_value_heads", heads), config.get("head_dim")
    head_dim = _head_dim(hidden, heads) if stated is None else size_in(config, "head_dim")
    biased = {"qkv"} if FAMILIES[family].qkv_bias else set()
    for key, parts in _BIASES.items():
        if key in defaults and flag_in(config, key, bool(defaults[key])):
            biased |= parts
    own = {key: config[key] for key in defaults}  # the others mean nothing to this family
    mlp, shared = size_in(config, "intermediate_size"), "shared_expert_intermediate_size"
    return Model(
        family=family,
        blocks=blocks_of(size_in(config, "num_hidden_layers"), config, FAMILIES[family]),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=mlp,
        vocabulary=size_in(config, "vocab_size"),
        positions=_aliased(given, defaults, "max_position_embeddings"),
        tied=flag_in(config, "tie_word_embeddings", bool(defaults.get("tie_word_embeddings"))),
        experts=experts,
        active_experts=size_in(config, "num_experts_per_tok") if has_experts else 1,
        biased=frozenset(biased),
        expert_mlp=size_in(own, "moe_intermediate_size", mlp),
        shared_mlp=size_in(own, shared, 0, least=0),
        attention_cap=cap_in(own, "attn_logit_softcapping"),
        logit_cap=cap_in(own, "final_logit_softcapping"),
    )


def _gpt2(given: Mapping[str, object], defaults: Mapping[str, object], family: str) -> Model:
    layers, hidden, heads, positions = (
        _aliased(given, defaults, *names) for names in families.GPT2_ALIASES.items()
    )
    multi_query = "multi_query" in defaults and flag_in(given, "multi_query", True)
    return Model(
        family=family,
        blocks=blocks_of(layers, given, FAMILIES[family]),
        hidden=hidden,
        heads=heads,
        kv_heads=1 if multi_query else heads,
        head_dim=_head_dim(hidden, heads),
        mlp=size_in(given, "n_inner", 4 * hidden),
        vocabulary=_aliased(given, defaults, "vocab_size"),
        positions=positions,
        tied=flag_in(given, "tie_word_embeddings", True),
        biased=frozenset({"qkv", "out", "mlp"}),
    )


def _aliased(given: Mapping[str, object], defaults: Mapping[str, object], *names: str) -> int:
    """A size that may go by any of `names`."""
    sizes = {size_in(given, name) for name in names if given.get(name) is not None}
    if len(sizes) > 1:
        raise Error(f"{' and '.join(names)} are one size, but differ; remove one")
    if sizes:
        return sizes.pop()
    return size_in(defaults, next((name for name in names if name in defaults), names[0]))


def _head_dim(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise Error(f"{heads} heads do not divide a hidden size of {hidden}; correct one of them")
    return hidden // heads
