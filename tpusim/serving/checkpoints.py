"""Has transformers build a model from its config. No code from a model's repository is ever run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from transformers.models.auto import modeling_auto

from tpusim.errors import Error, suggest
from tpusim.io.text_files import read_text
from tpusim.ir.source_locations import warn

MAX_BYTES = 16 << 20  # of a config.json, which may list thousands of labels
MAX_LAYERS = 512

_FILE = "config.json"
# These would have transformers fetch code, or build layers for a GPU's quantised kernels.
_IGNORED = ("auto_map", "quantization_config")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_ROPES_THAT_READ_POSITIONS = ("dynamic", "longrope")
# For a config that names no architecture, the first head that its kind of model has.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


@dataclass(frozen=True)
class Checkpoint:
    """Plain text, so that a worker can build the model for itself."""

    name: str  # as the user gave it
    location: str  # of the weights: a folder, or a name on the hub
    settings: str  # the config, as JSON

    def without_weights(self) -> transformers.PreTrainedModel:
        """In bf16, on the meta device."""
        with self._explained("build it"), torch.device("meta"):
            config = self._config()
            options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
            return _prepared(_architecture(config)._from_config(config, **options))

    def with_weights(self, dtype: torch.dtype) -> transformers.PreTrainedModel:
        """Only from safetensors, since PyTorch's own files are pickles."""
        with self._explained("load its weights from safetensors"):
            config = self._config()
            model = _architecture(config).from_pretrained(
                self.location,
                config=config,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
            )
        return _prepared(model)

    def _config(self) -> transformers.PreTrainedConfig:
        settings = json.loads(self.settings)
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        if (layers := getattr(config.get_text_config(), "num_hidden_layers", 1) or 1) > MAX_LAYERS:
            raise Error(f"{self.name} has {layers:,} layers, and the most is {MAX_LAYERS}")
        return config

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            raise Error(f"{self.name}: transformers cannot {action} ({reason:.300})") from error


def find_checkpoint(name: str) -> Checkpoint:
    """From a config's file, the folder that holds it, or a name on the hub."""
    given = Path(os.path.expanduser(name))
    if os.path.isdir(given):
        path, location = given / _FILE, str(given)
    elif os.path.exists(given) or name.lower().endswith(".json") or name.startswith(tuple("./~")):
        path, location = given, str(given.parent)
    else:
        location = name.removeprefix("https://huggingface.co/").strip("/ ")
        path = _downloaded(location)
    try:
        settings = json.loads(read_text(path, MAX_BYTES), object_hook=_without_implementations)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON ({error}); give a model's {_FILE}") from None
    if isinstance(settings, dict) and "pretrained_cfg" in settings:
        raise Error(f"{name} is a timm model; build it with timm, and pass it to tpusim.from_torch")
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise Error(
            f"{path} has no model_type; give the {_FILE} of a model that transformers saved"
        )
    settings["model_type"] = _known_type(name, settings)
    for own in (x for x in settings.get("architectures") or () if not _is_known_class(x)):
        warn(f"transformers has no {own!r:.60}, so its own {settings['model_type']} model is timed")
    if settings.get("quantization_config"):
        warn(f"{name} is stored quantised, and is timed in bf16 unless --weights names a format")
    kept = {key: value for key, value in settings.items() if key not in _IGNORED}
    return Checkpoint(name, location, json.dumps(kept))


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    """One may name a kernel on the hub, which is code."""
    return {k: x for k, x in settings.items() if not any(name in k for name in _IMPLEMENTATIONS)}


def _is_known_class(name: object) -> bool:
    return isinstance(name, str) and hasattr(transformers, name)


def _downloaded(name: str) -> Path:
    elsewhere = f"or give the path of its {_FILE}"
    try:
        return Path(hf_hub_download(name, _FILE))
    except hub_errors.GatedRepoError:
        fix = f"accept its licence on the hub and run `hf auth login`, {elsewhere}"
        raise Error(f"{name} is gated; {fix}") from None
    except (OSError, ValueError, hub_errors.EntryNotFoundError) as error:
        reason = shorten(str(error).strip().partition("\n")[0], 160, placeholder=" ...")
        raise Error(
            f"{name} is no folder or file here, and the hub gave no {_FILE} for it "
            f"({reason}); check the name, such as openai-community/gpt2, and the "
            f"network, {elsewhere}"
        ) from None


def _known_type(name: str, settings: dict[str, Any]) -> str:
    kind: str = settings["model_type"]
    for spelling in (kind, kind.strip().lower()):
        if spelling in transformers.CONFIG_MAPPING:
            return spelling
    problem = f"transformers {transformers.__version__} has no model of type {kind!r:.60}"
    if settings.get("auto_map"):
        raise Error(
            f"{name}: {problem}, and tpusim never runs a repository's own code; if you trust it, "
            "build the model yourself and pass it to tpusim.from_torch"
        )
    known = suggest(kind[:60], transformers.CONFIG_MAPPING.keys(), most=4)
    raise Error(f"{name}: {problem}; upgrade transformers, or {known}")


def _architecture(config: transformers.PreTrainedConfig) -> type[transformers.PreTrainedModel]:
    kind, names = config.model_type, list(config.architectures or ())
    if kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or config.is_encoder_decoder:
        names += [getattr(modeling_auto, f"MODEL_FOR_{x}_MAPPING_NAMES").get(kind) for x in _HEADS]
    for name in [*names, modeling_auto.MODEL_MAPPING_NAMES.get(kind)]:
        found = getattr(transformers, name) if _is_known_class(name) else None
        if getattr(found, "config_class", None) is type(config):
            return found  # type: ignore[return-value]
    raise Error(f"transformers has no model for a config of type {kind!r}")


def _prepared(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """Fit to be exported. Experts are multiplied in groups, which is a ragged dot."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.warn_if_padding_and_no_attention_mask = lambda *_: None  # it would read the ids
            if part._can_set_experts_implementation():
                part.config._experts_implementation = "grouped_mm"
        if str(getattr(part, "rope_type", None)) in _ROPES_THAT_READ_POSITIONS:
            part.rope_type = "default"  # it keeps the frequencies that it has for short prompts
    if getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = 0  # or a classifier refuses a batch
    return model.eval()


@contextmanager
def quietly() -> Iterator[None]:
    """The advice that transformers logs is about GPUs and training."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
