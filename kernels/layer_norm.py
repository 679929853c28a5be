"""Layer normalisation along the last axis. Its grid and block specs are softmax's: `map_rows`."""

from functools import partial

import numpy as np

from tpusim import lang as tl

from . import _arguments
from ._blocks import Array
from .softmax import Rows, map_rows


def layer_norm_block(
    x: Array, rows: Rows, eps: float, gamma: Array | None, beta: Array | None
) -> Array:
    centred = x - rows.mean(x)
    y: Array = centred * tl.rsqrt(rows.mean(centred * centred) + eps)
    y = y if gamma is None else y * gamma
    return y if beta is None else y + beta


def reference(
    x: Array, gamma: Array | None = None, beta: Array | None = None, *, eps: float = 1e-5
) -> Array:
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    centred = x - x.mean(axis=-1, keepdims=True)
    y: Array = centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + eps)
    y = y if gamma is None else y * gamma.reshape(-1)
    return y if beta is None else y + beta.reshape(-1)


@tl.with_reference(reference)
def layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    eps: float = 1e-5,
    bm: int | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, `bm` rows at each step, in float32."""
    body = partial(layer_norm_block, eps=_arguments.as_epsilon(eps))
    flops = (5 + (gamma is not None) + (beta is not None)) * x.size
    return map_rows("layer_norm", body, x, bm, reductions=2, flops=flops, gamma=gamma, beta=beta)
