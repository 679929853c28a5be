"""Functions of each element, or of each row. A narrow float is computed on in f32."""

import math

import numpy as np

from tpusim.nn.array_kinds import any_traced, like, widened
from tpusim.trace.promotion import elementwise
from tpusim.trace.tracer import DuckArray


def relu(x: DuckArray) -> DuckArray:
    return like(x, np.maximum(x, 0))


def sigmoid(x: DuckArray) -> DuckArray:
    with np.errstate(over="ignore"):
        return like(x, 1 / (1 + np.exp(-widened(x))))


def silu(x: DuckArray) -> DuckArray:
    return like(x, widened(x) * sigmoid(widened(x)))


def gelu(x: DuckArray, *, approximate: bool = True) -> DuckArray:
    """By default with the tanh approximation, as in JAX and GPT-2."""
    wide = widened(x)
    if approximate:
        gate = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        gate = erf(wide * math.sqrt(0.5))
    return like(x, 0.5 * wide * (1 + gate))


def erf(x: DuckArray) -> DuckArray:
    if any_traced(x):
        return elementwise("erf", x)
    return like(x, np.vectorize(math.erf, otypes=[np.float64])(widened(x)))


def rsqrt(x: DuckArray) -> DuckArray:
    return elementwise("rsqrt", x) if any_traced(x) else like(x, 1 / np.sqrt(widened(x)))


def softmax(x: DuckArray, axis: int = -1) -> DuckArray:
    powers = np.exp(_minus_max(x, axis))
    return like(x, powers * (1 / powers.sum(axis=axis, keepdims=True)))


def log_softmax(x: DuckArray, axis: int = -1) -> DuckArray:
    shifted = _minus_max(x, axis)
    return like(x, shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True)))


def _minus_max(x: DuckArray, axis: int) -> DuckArray:
    return widened(x) - widened(x).max(axis=axis, keepdims=True)
