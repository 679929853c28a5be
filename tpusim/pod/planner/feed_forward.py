"""The second half of a transformer's block: an MLP, or a mixture of experts."""

from collections.abc import Sequence

import numpy as np

from tpusim import nn
from tpusim.autodiff.markers import checkpoint, with_gradient
from tpusim.memory.layout import ceil_div
from tpusim.nn.array_kinds import widened
from tpusim.numerics.formats import BF16, INT32
from tpusim.pod.constraints import per_chip
from tpusim.pod.planner.layer_tracer import (
    REPLICAS,
    STREAM,
    TOKENS,
    WHOLE_ROWS,
    Tracer,
    part,
    resharded,
)
from tpusim.pod.planner.remat_policies import ELEMENTWISE
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray

# Of [experts, replicas, slots, hidden], on the way from the tokens' chips to the experts'.
_AT_TOKENS = (None, REPLICAS, "tensor")
_EXCHANGED = ("expert", ("data", "fsdp"), "tensor")
_AT_EXPERTS = _EXCHANGED[:2]
_CHOICES = (None, TOKENS)  # of [active experts, tokens, ...]


def dense_mlp(t: Tracer, x: Array, width: int | None = None) -> Array:
    width, bias = t.padded(width or t.model.mlp), "mlp" in t.model.biased
    with part("mlpwi"):
        x = resharded(x, STREAM, WHOLE_ROWS)
        inner = [t.widening(x, width, bias=bias) for _ in range(2 - t.model.traits.classic)]
    with part("mlpwo"):
        return checkpoint(t.narrowing(_activated(t, inner), bias=bias), "mlpwo")


def _activated(t: Tracer, inner: Sequence[Array]) -> Array:
    with part("activation"):
        gate, *ups = (widened(checkpoint(each, "mlpwi")) for each in inner)
        y = nn.gelu(gate) if t.model.traits.gelu else gate * _sigmoid(gate)
        return as_array(y * ups[0] if ups else y, BF16.dtype)


def _sigmoid(x: DuckArray) -> Array:
    """Its own derivative needs no division."""
    y = nn.sigmoid(x)
    return with_gradient(y, lambda g, y: [g * y * (1 - y)], [x], [y])


def mixture_of_experts(t: Tracer, x: Array) -> Array:
    """Each chip has as many slots for every expert. Which token is in which slot is an input."""
    model, chips = t.model, t.mesh.size(TOKENS)
    capacity = ceil_div(t.tokens // chips * model.active_experts, model.experts)
    # Each chip's order of its own tokens' choices, and the inverse: each choice's slot.
    order = t.input((model.experts, t.mesh.size(REPLICAS), t.tensor * capacity), INT32, _AT_TOKENS)
    slots = t.input((model.active_experts, t.tokens), INT32, _CHOICES)
    collect = per_chip(_collected, [_AT_TOKENS, _CHOICES], [_CHOICES])
    spread = per_chip(_spread, [_CHOICES, _AT_TOKENS], [_AT_TOKENS])
    dispatch = per_chip(_dispatched, [STREAM, _AT_TOKENS], [_AT_TOKENS])

    with part("router"):
        shares = _largest(nn.softmax(_gate(t, x, model.experts)), model.active_experts)
    with part("dispatch"):
        sent = with_gradient(dispatch(x, order), lambda *a: [collect(*a).sum(axis=0)], [x], [slots])
        arrived = resharded(resharded(sent, _AT_TOKENS, _EXCHANGED), _EXCHANGED, _AT_EXPERTS)
    done = _experts(t, as_array(arrived.reshape(model.experts, -1, model.hidden)))
    with part("combine"):
        summed = resharded(done.reshape(sent.shape), _AT_EXPERTS, _EXCHANGED)
        back = resharded(summed, _EXCHANGED, _AT_TOKENS)
        rows = with_gradient(collect(back, slots), lambda *a: [spread(*a)], [back], [order])
        y = (widened(checkpoint(rows, "mlpwo")) * shares).sum(axis=0).astype(BF16.dtype)
    if model.shared_mlp:
        with part("shared expert"):
            share = _sigmoid(_gate(t, x, 1))
            y = y + share * dense_mlp(t, x, model.shared_mlp)
    return as_array(y, BF16.dtype)


def _gate(t: Tracer, x: Array, width: int) -> DuckArray:
    logits = t.dot(x, t.weight(t.model.hidden, width), wide=True).astype(BF16)
    return widened(checkpoint(logits, ELEMENTWISE))


def _largest(shares: DuckArray, count: int) -> DuckArray:
    """As [count, tokens, 1]."""
    found = []
    for _ in range(count):
        found.append(shares.max(axis=-1, keepdims=True))
        shares = np.where(shares == found[-1], 0, shares)
    return np.stack(found)


def _experts(t: Tracer, x: Array) -> Array:
    (experts, _, hidden), width = x.shape, t.padded(t.model.expert_mlp)
    with part("mlpwi"):
        ups = (t.weight(experts, hidden, width, spec=("expert", None, "tensor")) for _ in range(2))
        inner = [t.dot(x, w).astype(BF16) for w in ups]
    with part("mlpwo"):
        down = t.weight(experts, width, hidden, spec=("expert", "tensor"))
        return t.dot(_activated(t, inner), down).astype(BF16)


def _dispatched(x: Array, order: Array) -> DuckArray:
    return nn.embedding(x, order % len(x))


def _collected(rows: Array, slots: Array) -> DuckArray:
    return nn.embedding(rows.reshape(-1, rows.shape[-1]), slots)


def _spread(choices: Array, order: Array) -> DuckArray:
    """The slots that are left over get zeros."""
    count, rows = choices.size // choices.shape[-1], _collected(choices, order)
    return rows if order.size == count else np.where((order < count)[..., None], rows, 0)
