"""Has a model read its prompt with flash attention, as servers do, wherever it can."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils

_NAME = "tpusim_fused"
_BY_POSITION = ("position_bias", "indices")
_CHANGE_THE_SCORES = ("softcap", "s_aux", *_BY_POSITION)
_LEAST_CHUNK, _MAX_CHUNKS = 1024, 16


def use_flash_attention(model: transformers.PreTrainedModel) -> None:
    """A model that takes no attention function keeps its own."""
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    if model._supports_flash_attn and model._can_set_attn_implementation():
        model.set_attn_implementation(_NAME)


def _mask(q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """None for a prompt whose mask is only causal, as it is within a window."""
    is_whole = q_length == kv_length > 1 and (options.get("local_size") or kv_length) >= kv_length
    if is_whole and options.get("allow_is_causal_skip") and options.get("attention_mask") is None:
        return None
    return masking_utils.eager_mask(q_length=q_length, kv_length=kv_length, **options)


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The operands are [batch, heads, tokens, dim], and the result [batch, tokens, heads, dim]."""
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is None and is_causal and (tokens := q.shape[2]) > 1:
        if v.shape[-1] <= q.shape[-1] and all(options.get(x) is None for x in _CHANGE_THE_SCORES):
            padded = nn.functional.pad(v, (0, q.shape[-1] - v.shape[-1]))
            attended, _ = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q, k, padded, is_causal=True, scale=options.get("scaling")
            )
            return attended[..., : v.shape[-1]].transpose(1, 2).contiguous(), None
        attention_mask = q.new_full((1, 1, tokens, tokens), torch.finfo(q.dtype).min).triu(1)
    own = partial(sys.modules[type(module).__module__].eager_attention_forward, module, **options)
    is_long = q.shape[2] == k.shape[2] > _LEAST_CHUNK
    if not (is_long and is_causal) or any(options.get(x) is not None for x in _BY_POSITION):
        return own(q, k, v, attention_mask)  # type: ignore[no-any-return]
    assert attention_mask is not None
    parts = [
        own(q[:, :, rows], k[:, :, seen], v[:, :, seen], attention_mask[..., rows, seen])[0]
        for rows, seen in _chunks(q.shape[2], options.get("sliding_window"))
    ]
    return torch.cat(parts, dim=1), None


def _chunks(tokens: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Some queries at a time, with the keys that they can see, so that the scores stay small."""
    size = max(_LEAST_CHUNK, -(-tokens // _MAX_CHUNKS))
    for start in range(0, tokens, size):
        yield slice(start, start + size), slice(max(start - (window or start), 0), start + size)
