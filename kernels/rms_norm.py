"""RMS normalisation along the last axis. Its grid and block specs are softmax's: `map_rows`."""

from functools import partial

import numpy as np

from tpusim import lang as tl

from . import _arguments
from ._blocks import Array
from .softmax import Rows, map_rows


def rms_norm_block(x: Array, rows: Rows, eps: float, gamma: Array | None) -> Array:
    y: Array = x * tl.rsqrt(rows.mean(x * x) + eps)
    return y if gamma is None else y * gamma


def reference(x: Array, gamma: Array | None = None, *, eps: float = 1e-6) -> Array:
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    y: Array = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + eps)
    return y if gamma is None else y * gamma.reshape(-1)


@tl.with_reference(reference)
def rms_norm(
    x: Array, gamma: Array | None = None, *, eps: float = 1e-6, bm: int | None = None
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * gamma`, `bm` rows at each step, computed in float32."""
    body = partial(rms_norm_block, eps=_arguments.as_epsilon(eps))
    flops = (3 + (gamma is not None)) * x.size
    return map_rows("rms_norm", body, x, bm, reductions=1, flops=flops, gamma=gamma)
