"""A transformer's layers, as forward programs on whole arrays.

The backward pass comes from differentiating them, and the collectives from partitioning them.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tpusim import nn
from tpusim.autodiff.markers import checkpoint, stop_gradient, with_gradient
from tpusim.nn.array_kinds import widened
from tpusim.numerics.formats import BF16, F32, INT32
from tpusim.pod.constraints import constrain, per_chip
from tpusim.pod.planner.attention_gradients import Attention
from tpusim.pod.planner.feed_forward import dense_mlp, mixture_of_experts
from tpusim.pod.planner.layer_patterns import Block
from tpusim.pod.planner.layer_tracer import (
    BY_ROWS,
    REPLICAS,
    STREAM,
    WHOLE_ROWS,
    Tracer,
    part,
    resharded,
)
from tpusim.pod.planner.remat_policies import STATISTICS
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray

_HEADS = (REPLICAS, "tensor")
_LOGITS = (REPLICAS, "tensor")


def embedding(t: Tracer) -> DuckArray:
    """The table's gradient is a product with one-hot rows, which is far faster than a scatter."""
    model, vocabulary = t.model, t.padded(t.model.vocabulary)

    def gradient(g: Array, ids: Array) -> Iterator[Array]:
        one_hot = _is_token(ids, vocabulary).astype(BF16)
        yield hlo.dot_general(one_hot, constrain(g, WHOLE_ROWS), ((0,), (0,))).astype(BF16)

    with part("embedding"):
        ids = t.input([t.tokens], INT32, [REPLICAS])
        table = t.weight(vocabulary, model.hidden, spec=BY_ROWS)
        x = with_gradient(constrain(nn.embedding(table, ids), STREAM), gradient, [table], [ids])
        if not model.traits.classic:
            return x
        learned = t.weight(model.positions, model.hidden)
        places = hlo.pad_axis(learned, 0, 0, (0, t.sequence - model.positions))
        rows = broadcast_to(places, (t.sequences, *places.shape)).reshape(x.shape)
        return x + resharded(rows, WHOLE_ROWS, STREAM)


def block(t: Tracer, kind: Block) -> DuckArray:
    x = t.stream()
    feed_forward = mixture_of_experts if kind.has_experts else dense_mlp
    for branch in (partial(_attention, window=kind.window), feed_forward):
        y = branch(t, _norm(t, x))
        with part("residual"):
            x = as_array(x + (_norm(t, y) if t.model.traits.post_norms else y))
    return x


def head(t: Tracer) -> DuckArray:
    """Each token's cross-entropy loss."""
    model, vocabulary, x = t.model, t.padded(t.model.vocabulary), _norm(t, t.stream())
    with part("logits"):
        table = t.weight(vocabulary, model.hidden, spec=BY_ROWS, is_borrowed=model.tied)
        product = t.dot(resharded(x, STREAM, WHOLE_ROWS), table, transposed=True, wide=True)
        logits = widened(checkpoint(product.astype(BF16), "logits"))
    with part("loss"):
        if cap := model.logit_cap:
            logits = cap * np.tanh(logits * (1 / cap))
        is_label = _is_token(t.input([t.tokens], INT32, [REPLICAS]), vocabulary)
        labelled = np.where(is_label, logits, 0).sum(axis=-1, keepdims=True)
        highest = checkpoint(stop_gradient(logits.max(axis=-1, keepdims=True)), STATISTICS)
        total = np.exp(logits - highest).sum(axis=-1, keepdims=True)
        return as_array(np.log(checkpoint(total, STATISTICS)) + highest - labelled)


def _is_token(ids: Array, vocabulary: int) -> Array:
    shape = len(ids), vocabulary
    return as_array(constrain(hlo.iota(shape, 1), _LOGITS) == ids[:, None])


def _norm(t: Tracer, x: Array) -> Array:
    with part("norm"):
        vectors = [t.weight(t.model.hidden) for _ in range(1 + t.model.traits.classic)]
        return as_array((nn.layer_norm if t.model.traits.classic else nn.rms_norm)(x, *vectors))


def _attention(t: Tracer, x: Array, window: int | None) -> Array:
    """With more chips than heads of keys and values, each chip has a copy of one."""
    model, dim = t.model, t.model.head_dim
    angles = [] if model.traits.classic else [t.input((1, 1, t.sequence, dim), F32) for _ in "cs"]

    def project(name: str, heads: int, has_positions: bool) -> Array:
        with part(name):
            y: DuckArray = t.widening(x, heads * dim, bias="qkv" in model.biased)
            if has_positions and model.traits.qk_norm:
                y = checkpoint(y, name)  # the norm's gradient needs it, and the rest is cheap
            if has_positions and model.traits.qk_norm == "all":
                y = nn.rms_norm(y, t.weight(heads * dim, spec=["tensor"]))
            y = y.reshape(t.sequences, t.sequence, heads, dim).swapaxes(1, 2)
            if has_positions and model.traits.qk_norm == "head":
                y = nn.rms_norm(y, t.weight(dim))
            y = _rotated(y, *angles) if has_positions and angles else y
            return as_array(y) if has_positions and model.traits.qk_norm else checkpoint(y, name)

    with part("attention"):
        x, kv_heads = resharded(x, STREAM, WHOLE_ROWS), max(model.kv_heads, t.tensor)
        q = project("query_proj", model.heads, has_positions=True)
        k = project("key_proj", kv_heads, has_positions=True)
        v = project("value_proj", kv_heads, has_positions=False)
        kernel = Attention(window, model.attention_cap)
        results = per_chip(kernel.forward, [_HEADS] * 3, [_HEADS] * 2)(q, k, v)
        out, log_sums = (checkpoint(each, "context") for each in results)
        gradients = per_chip(kernel.backward, [_HEADS] * 6, [_HEADS] * 3)
        out = with_gradient(out, gradients, (q, k, v), (q, k, v, out, log_sums))
    with part("out_proj"):
        mixed = as_array(out.swapaxes(1, 2).reshape(t.tokens, -1))
        return checkpoint(t.narrowing(mixed, bias="out" in model.biased), "out_proj")


def _rotated(x: DuckArray, cosines: Array, sines: Array) -> Array:
    """Rotary positions. The first half of `sines` is negated. The gradient turns the other way."""

    def turned(combine: np.ufunc, x: DuckArray, cosines: Array, sines: Array) -> Array:
        across = np.roll(widened(x), x.shape[-1] // 2, axis=-1) * sines
        return as_array(combine(widened(x) * cosines, across), BF16.dtype)

    y = turned(np.add, x, cosines, sines)
    return with_gradient(y, lambda *args: [turned(np.subtract, *args)], [x], (cosines, sines))
