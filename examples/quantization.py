"""Weights and activations in a narrow format, for the models beside this file.

Only the operands of matmuls and convolutions are narrow. FP8 and int8 take a scale for each output
channel of the weights, and one for each token or image, which is found as the model runs.
"""

from collections.abc import Callable

import numpy as np

import tpusim

LARGEST = {"e4m3": 448.0, "int8": 127.0}
CHIPS = {"bf16": "v5e", "e4m3": "v7", "int8": "v5e"}  # that multiply each format natively


def quantize(weights: np.ndarray, dtype: str) -> dict[str, np.ndarray]:
    """The "values" in `dtype` and, for FP8 and int8, a "scale" for each index of the last axis."""
    if dtype not in LARGEST:
        return {"values": tpusim.cast(np.ascontiguousarray(weights), dtype)}
    scale = np.abs(weights).max(axis=tuple(range(weights.ndim - 1))) / LARGEST[dtype] + 1e-30
    scaled = np.ascontiguousarray(weights / scale)
    values = tpusim.cast(np.rint(scaled) if dtype == "int8" else scaled, dtype)
    return {"values": values, "scale": scale}


def scaled_dot(
    x: np.ndarray, layer: dict[str, np.ndarray], dot: Callable[..., np.ndarray] = np.matmul
) -> np.ndarray:
    """`dot(x, weights)` in f32. The first axis of `x` counts tokens or images."""
    weights = layer["values"]
    if "scale" not in layer:
        return dot(x if x.dtype == weights.dtype else x.astype(weights.dtype), weights)
    is_int8 = weights.dtype == np.int8
    largest = LARGEST["int8" if is_int8 else "e4m3"]
    scale = np.abs(x).max(axis=tuple(range(1, x.ndim)), keepdims=True) / largest + 1e-30
    narrow = (np.rint(x / scale) if is_int8 else x / scale).astype(weights.dtype)
    return dot(narrow, weights).astype(np.float32) * scale * layer["scale"]
