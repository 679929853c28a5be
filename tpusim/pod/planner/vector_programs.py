"""The vector programs of a training step, in plain NumPy. The emulator times them on shapes."""

from typing import Any

import numpy as np

from tpusim import nn
from tpusim.nn.array_kinds import like, widened

EPSILON = 1e-5


def add_and_norm(x: Any, branch: Any, scale: Any, *, centred: bool) -> Any:
    total = x + branch
    return total, (nn.layer_norm if centred else nn.rms_norm)(total, scale, eps=EPSILON)


def norm_gradients(x: Any, d_normal: Any, d_total: Any, scale: Any, *, centred: bool) -> Any:
    """Those of the norm's input, with `d_total` from the residual path, and of its scale."""
    wide = _centred(widened(x), centred)
    inverse = nn.rsqrt(_mean(wide * wide) + EPSILON)
    normal, scaled = wide * inverse, widened(d_normal) * widened(scale)
    dx = inverse * (_centred(scaled, centred) - normal * _mean(scaled * normal))
    return like(x, dx + widened(d_total)), (widened(d_normal) * normal).sum(axis=0)


def rotate(x: Any, cosines: Any, sines: Any) -> Any:
    """Rotary positions. The gradient is the same rotation, with the sines negated."""
    return like(x, widened(x) * cosines + np.roll(widened(x), x.shape[-1] // 2, axis=-1) * sines)


def row_dots(a: Any, b: Any) -> Any:
    return (widened(a) * widened(b)).sum(axis=-1, keepdims=True)


def gate(x: Any, up: Any) -> Any:
    return like(x, nn.silu(widened(x)) * widened(up))


def gate_gradients(x: Any, up: Any, d_out: Any) -> Any:
    wide, opening = widened(x), nn.sigmoid(widened(x))
    d_silu = widened(d_out) * opening
    return like(x, d_silu * widened(up) * (1 + wide * (1 - opening))), like(x, d_silu * wide)


def gelu_gradient(x: Any, d_out: Any) -> Any:
    wide, scale, cubic = widened(x), (2 / np.pi) ** 0.5, 0.044715
    bent = np.tanh(scale * wide * (1 + cubic * wide * wide))
    slope = scale * (1 + 3 * cubic * wide * wide)
    return like(x, widened(d_out) * 0.5 * (1 + bent + wide * (1 - bent * bent) * slope))


def mix(rows: Any, weights: Any) -> Any:
    """Each token's rows from its experts, [experts, tokens, hidden], weighted and added up."""
    return like(rows, (widened(rows) * weights).sum(axis=0))


def mix_gradients(rows: Any, weights: Any, d_out: Any) -> Any:
    return like(rows, widened(d_out) * weights), row_dots(rows, d_out)


def cross_entropy(logits: Any, labels: Any, words: Any) -> Any:
    """Each token's loss, and the gradient of its logits. `words` counts through the vocabulary."""
    logs, right = nn.log_softmax(widened(logits)), words == labels
    return -np.where(right, logs, 0).sum(axis=-1, keepdims=True), like(logits, np.exp(logs) - right)


def table_gradient(table: Any, ids: Any, d_rows: Any) -> Any:
    return nn.scatter_add(np.zeros_like(table), ids, d_rows)


def accumulate(total: Any, gradient: Any) -> Any:
    return total + gradient


def adamw(weights: Any, mean: Any, variance: Any, gradient: Any) -> Any:
    """The new f32 weights and moments, and the weights again in the format of the gradient."""
    wide = widened(gradient)
    mean, variance = 0.9 * mean + 0.1 * wide, 0.95 * variance + 0.05 * wide * wide
    weights = weights - 1e-4 * (mean * nn.rsqrt(variance + 1e-16) + 0.1 * weights)
    return weights, mean, variance, like(gradient, weights)


def _mean(x: Any) -> Any:
    return x.mean(axis=-1, keepdims=True)


def _centred(x: Any, centred: bool) -> Any:
    return x - _mean(x) if centred else x
