"""The vector programs of a training step, in plain NumPy. The emulator times them on shapes."""

from typing import Any

import numpy as np

from tpusim import nn
from tpusim.lang import Array
from tpusim.nn.array_kinds import like, widened
from tpusim.trace.tracer import DuckArray

Pair = tuple[DuckArray, DuckArray]

EPSILON = 1e-5


def add_and_norm(x: Array, branch: Array, scale: Array, *, centred: bool) -> Pair:
    total = x + branch
    return total, (nn.layer_norm if centred else nn.rms_norm)(total, scale, eps=EPSILON)


def norm_gradients(
    x: Array, d_normal: Array, d_total: Array, scale: Array, *, centred: bool
) -> Pair:
    """The gradients of the norm's input (plus `d_total`, from the residual path) and its scale."""
    wide = _centred(widened(x), centred)
    inverse = nn.rsqrt(_mean(wide * wide) + EPSILON)
    normal, scaled = wide * inverse, widened(d_normal) * widened(scale)
    dx = inverse * (_centred(scaled, centred) - normal * _mean(scaled * normal))
    return like(x, dx + widened(d_total)), (widened(d_normal) * normal).sum(axis=0)


def rotate(x: Array, cosines: Array, sines: Array) -> Any:
    """Rotary positions. The gradient is the same rotation, with the sines negated."""
    return like(x, widened(x) * cosines + np.roll(widened(x), x.shape[-1] // 2, axis=-1) * sines)


def row_dots(a: Array, b: Array) -> Any:
    return (widened(a) * widened(b)).sum(axis=-1, keepdims=True)


def gate(x: Array, up: Array) -> Any:
    return like(x, nn.silu(widened(x)) * widened(up))


def gate_gradients(x: Array, up: Array, d_out: Array) -> Pair:
    wide, sigmoid = widened(x), nn.sigmoid(widened(x))
    d_silu = widened(d_out) * sigmoid
    return like(x, d_silu * widened(up) * (1 + wide * (1 - sigmoid))), like(x, d_silu * wide)


def gelu_gradient(x: Array, d_out: Array) -> Any:
    wide, scale, cubic = widened(x), (2 / np.pi) ** 0.5, 0.044715
    tanh = np.tanh(scale * wide * (1 + cubic * wide * wide))
    slope = scale * (1 + 3 * cubic * wide * wide)
    return like(x, widened(d_out) * 0.5 * (1 + tanh + wide * (1 - tanh * tanh) * slope))


def mix(rows: Array, weights: Array) -> Any:
    """Each token's rows from its experts, [experts, tokens, hidden], weighted and added up."""
    return like(rows, (widened(rows) * weights).sum(axis=0))


def mix_gradients(rows: Array, weights: Array, d_out: Array) -> Pair:
    return like(rows, widened(d_out) * weights), row_dots(rows, d_out)


def cross_entropy(logits: Array, labels: Array, token_ids: Array) -> Pair:
    """Each token's loss, and the gradient of its logits. `token_ids` is 0, 1, 2, and so on."""
    logs, is_label = nn.log_softmax(widened(logits)), token_ids == labels
    losses = -np.where(is_label, logs, 0).sum(axis=-1, keepdims=True)
    return losses, like(logits, np.exp(logs) - is_label)


def table_gradient(table: Array, ids: Array, d_rows: Array) -> Any:
    return nn.scatter_add(np.zeros_like(table), ids, d_rows)


def accumulate(total: Array, gradient: Array) -> Any:
    return total + gradient


def adamw(
    weights: Array, mean: Array, variance: Array, gradient: Array
) -> tuple[Array, Array, Array, DuckArray]:
    """The new f32 weights and moments, and the weights again in the format of the gradient."""
    wide = widened(gradient)
    mean, variance = 0.9 * mean + 0.1 * wide, 0.95 * variance + 0.05 * wide * wide
    weights = weights - 1e-4 * (mean * nn.rsqrt(variance + 1e-16) + 0.1 * weights)
    return weights, mean, variance, like(gradient, weights)


def _mean(x: DuckArray) -> Any:
    return x.mean(axis=-1, keepdims=True)


def _centred(x: DuckArray, centred: bool) -> Any:
    return x - _mean(x) if centred else x
