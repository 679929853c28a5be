"""The programs that serve a model: prefill and a step of decode, or else one forward pass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from tpusim.errors import Error
from tpusim.importers.pytorch import from_torch
from tpusim.serving.checkpoints import quietly
from tpusim.trace.arguments import Program

Inputs = dict[str, Any]

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_IMAGE_SIDE = 224  # where a config states none, as a convolutional network's does not
_SAMPLES_PER_TOKEN = 320  # of raw audio, which is 20 ms at 16 kHz


@dataclass(frozen=True)
class Workload:
    tokens: int  # in each prompt
    new_tokens: int  # for which the KV cache also has room


class Phase(NamedTuple):
    program: Program
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()


class Server:
    """Each of its programs gives the logits of the next token, and the cache if there is one."""

    def __init__(self, model: transformers.PreTrainedModel, workload: Workload) -> None:
        self.model, self.workload = model, workload
        self.generates = bool(model.can_generate())
        takes = inspect.signature(model.forward).parameters
        cache_name = next((name for name in _CACHE_NAMES if name in takes), _CACHE_NAMES[-1])
        settings = {"use_cache": True} | (
            {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        )

        def forward(inputs: Inputs) -> list[Tensor]:
            return [next(x for x in model(**inputs).values() if isinstance(x, Tensor))]

        def prefill(inputs: Inputs) -> list[Any]:
            found = model(**inputs, **settings)
            caches = [x for x in found.values() if isinstance(x, transformers.Cache)]
            return [found.logits[:, -1], *caches]

        def decode(cache: object, inputs: Inputs) -> list[Any]:
            found = model(**inputs, **settings, **{cache_name: cache})
            return [found.logits[:, -1], cache]

        self._first = from_torch(prefill if self.generates else forward)
        self._step, self._next = decode, from_torch(decode)

    def phases(self, batch: int) -> dict[str, Phase]:
        """On the model's device, so with values only if it has weights."""
        prompt = self.prompt(batch)
        if not self.generates:
            return {"forward": Phase(self._first, (prompt,))}
        decode = Phase(self._next, self._after(prompt), donate=(0,))
        return {"prefill": Phase(self._first, (prompt,)), "decode": decode}

    def prompt(self, batch: int) -> Inputs:
        model, tokens = self.model, self.workload.tokens
        config, name = model.config, model.main_input_name
        if name != "input_ids" and name not in _SIGNALS:
            raise Error(f"{type(model).__name__} takes {name}, whose shape a config does not give")
        are_paired = hasattr(config, "vision_config") and not self.generates  # as in CLIP
        inputs = {}
        for each in dict.fromkeys([name, *["input_ids", "pixel_values"] * are_paired]):
            if each == "input_ids":
                inputs[each] = self._ids(batch, tokens)
            else:
                shape = batch, *_SIGNALS[each](config, tokens)
                inputs[each] = _drawn(torch.randn, shape, model.device).to(model.dtype)
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            inputs["decoder_input_ids"] = self._ids(batch, 1)
        return inputs

    def _after(self, prompt: Inputs) -> tuple[object, Inputs]:
        """The cache as PyTorch fills it from the prompt, and the inputs of the next step."""
        model, batch = self.model, len(next(iter(prompt.values())))
        is_read_apart = "decoder_input_ids" in prompt  # by an encoder
        room = self.workload.new_tokens + (1 if is_read_apart else self.workload.tokens)
        try:
            with quietly(), torch.no_grad(), torch.device(model.device):
                cache = transformers.StaticCache(model.config, max_cache_len=room)
                following: Inputs = {"input_ids": self._ids(batch, 1)}
                if is_read_apart:
                    cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
                    encoded = model.get_encoder()(prompt[model.main_input_name])[0]
                    prompt = following = {
                        "encoder_outputs": (encoded,),
                        "decoder_input_ids": prompt["decoder_input_ids"],
                    }
                self._step(cache, prompt)
                # Without a mask, some models make one whose size depends on the cache's values.
                if not is_read_apart and all(hasattr(x, "max_cache_len") for x in cache.layers):
                    seen = torch.arange(room) <= self.workload.tokens
                    following["attention_mask"] = seen.repeat(batch, 1).long()
                    if "position_ids" in inspect.signature(model.forward).parameters:
                        following["position_ids"] = torch.full((batch, 1), self.workload.tokens)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise Error(
                f"transformers cannot run {type(model).__name__} with a static KV cache here "
                f"({type(error).__name__}: {reason:.200})"
            ) from error
        return cache, following

    def _ids(self, batch: int, tokens: int) -> Tensor:
        vocabulary = self.model.config.get_text_config().vocab_size
        return _drawn(torch.randint, (batch, tokens), self.model.device, vocabulary)


def _drawn(
    draw: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device, *args: int
) -> Tensor:
    return draw(*args, shape, generator=torch.Generator().manual_seed(0), device=device)


def _image(config: transformers.PreTrainedConfig, _: int) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", None) or _IMAGE_SIDE
    return getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)


# The shape of one example that is not text.
_SIGNALS: dict[str, Callable[[transformers.PreTrainedConfig, int], tuple[int, ...]]] = {
    "pixel_values": _image,
    "input_features": lambda config, _: (config.num_mel_bins, 2 * config.max_source_positions),
    "input_values": lambda _, tokens: (tokens * _SAMPLES_PER_TOKEN,),
}
