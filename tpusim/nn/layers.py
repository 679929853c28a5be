"""Dense layers, normalisations and attention. Each gives the format of its first argument."""

import numpy as np

from tpusim.errors import Error
from tpusim.nn.activations import rsqrt, softmax
from tpusim.nn.array_kinds import any_traced, like, widened
from tpusim.trace import hlo
from tpusim.trace.tracer import DuckArray

Parameter = DuckArray | None  # one that may be left out


def linear(x: DuckArray, w: DuckArray, bias: Parameter = None) -> DuckArray:
    """`x @ w + bias`, rounded once."""
    return like(x, _scaled(_matmul(x, w), None, bias))


def layer_norm(
    x: DuckArray, scale: Parameter = None, bias: Parameter = None, *, eps: float = 1e-5
) -> DuckArray:
    """Over the last axis."""
    centred = widened(x) - widened(x).mean(axis=-1, keepdims=True)
    return like(x, _scaled(rms_norm(centred, eps=eps), scale, bias))


def rms_norm(x: DuckArray, scale: Parameter = None, *, eps: float = 1e-6) -> DuckArray:
    """Over the last axis."""
    wide = widened(x)
    normal = wide * rsqrt((wide * wide).mean(axis=-1, keepdims=True) + eps)
    return like(x, _scaled(normal, scale, None))


def batch_norm(
    x: DuckArray,
    mean: Parameter = None,
    variance: Parameter = None,
    scale: Parameter = None,
    bias: Parameter = None,
    *,
    eps: float = 1e-5,
) -> DuckArray:
    """Of each channel, which is the last axis. A statistic that is left out is the batch's own."""
    wide, others = widened(x), tuple(range(x.ndim - 1))
    centred = wide - (wide.mean(axis=others) if mean is None else widened(mean))
    variance = (centred * centred).mean(axis=others) if variance is None else widened(variance)
    return like(x, _scaled(centred, _scaled(rsqrt(variance + eps), scale, None), bias))


def attention(
    q: DuckArray,
    k: DuckArray,
    v: DuckArray,
    *,
    causal: bool = False,
    mask: DuckArray | None = None,
    scale: float | None = None,
) -> DuckArray:
    """Of [..., heads, seq, dim]. Keys and values may have fewer heads, each serving a group.

    With `causal`, the last query lines up with the last key. `mask` is true where a query may see
    a key. `scale` defaults to `dim ** -0.5`.
    """
    if min(q.ndim, k.ndim, v.ndim) > 2 and q.shape[-3] != k.shape[-3]:
        if q.shape[-3] % k.shape[-3]:
            raise Error(f"{k.shape[-3]} heads of keys cannot serve {q.shape[-3]} heads of queries")
        k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], axis=-3) for x in (k, v))
    scores = _matmul(q, np.swapaxes(k, -1, -2)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        shape = queries, keys = scores.shape[-2:]
        rows, columns = (
            (hlo.iota(shape, 0), hlo.iota(shape, 1))
            if any_traced(scores)
            else np.indices(shape, sparse=True)
        )
        scores = np.where(columns <= rows + (keys - queries), scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    return like(q, _matmul(like(v, softmax(scores)), v))


def _matmul(a: DuckArray, b: DuckArray) -> DuckArray:
    return a @ b if any_traced(a, b) else widened(a) @ widened(b)


def _scaled(x: DuckArray, scale: Parameter, bias: Parameter) -> DuckArray:
    x = x if scale is None else x * widened(scale)
    return x if bias is None else x + widened(bias)
