"""Functions of each element, or of each row. A narrow float is computed on in f32."""

import math
from typing import Any

import numpy as np

from tpusim.nn.array_kinds import any_traced, like, widened
from tpusim.trace.promotion import elementwise


def relu(x: Any) -> Any:
    return like(x, np.maximum(x, 0))


def sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return like(x, 1 / (1 + np.exp(-widened(x))))


def silu(x: Any) -> Any:
    return like(x, widened(x) * sigmoid(widened(x)))


def gelu(x: Any, *, approximate: bool = True) -> Any:
    """By default with the tanh approximation, as in JAX and GPT-2."""
    wide = widened(x)
    if approximate:
        gate = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        gate = erf(wide * math.sqrt(0.5))
    return like(x, 0.5 * wide * (1 + gate))


def erf(x: Any) -> Any:
    if any_traced(x):
        return elementwise("erf", x)
    return like(x, np.vectorize(math.erf, otypes=[np.float64])(widened(x)))


def rsqrt(x: Any) -> Any:
    return elementwise("rsqrt", x) if any_traced(x) else like(x, 1 / np.sqrt(widened(x)))


def softmax(x: Any, axis: int = -1) -> Any:
    powers = np.exp(_below_zero(x, axis))
    return like(x, powers * (1 / powers.sum(axis=axis, keepdims=True)))


def log_softmax(x: Any, axis: int = -1) -> Any:
    shifted = _below_zero(x, axis)
    return like(x, shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True)))


def _below_zero(x: Any, axis: int) -> Any:
    return widened(x) - widened(x).max(axis=axis, keepdims=True)
