"""Weights and activations in a narrow format, for the models beside this file.

Only the operands of products are narrow. FP8 and int8 take a scale for each output channel of the
weights, and one for each token or image, which is found as the model runs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import tpusim

LARGEST = {"e4m3": 448.0, "int8": 127.0}
CHIPS = {"bf16": "v5e", "e4m3": "v7", "int8": "v5e"}  # that multiply each format natively


def pack(weights: Any, dtype: str) -> dict[str, Any]:
    """The last axis of `weights` is their output's."""
    if dtype not in LARGEST:
        return {"values": tpusim.cast(np.ascontiguousarray(weights), dtype)}
    scale = np.abs(weights).max(axis=tuple(range(weights.ndim - 1))) / LARGEST[dtype] + 1e-30
    values = np.ascontiguousarray(weights / scale)
    return {
        "values": tpusim.cast(np.rint(values) if dtype == "int8" else values, dtype),
        "scale": scale,
    }


def times(x: Any, packed: dict[str, Any], product: Callable[[Any, Any], Any] = np.matmul) -> Any:
    """`product(x, weights)` in f32. The first axis of `x` counts tokens or images."""
    weights = packed["values"]
    if "scale" not in packed:
        return product(x if x.dtype == weights.dtype else x.astype(weights.dtype), weights)
    is_whole = weights.dtype == np.int8
    largest = LARGEST["int8" if is_whole else "e4m3"]
    scale = np.abs(x).max(axis=tuple(range(1, x.ndim)), keepdims=True) / largest + 1e-30
    narrow = (np.rint(x / scale) if is_whole else x / scale).astype(weights.dtype)
    return product(narrow, weights).astype(np.float32) * scale * packed["scale"]
