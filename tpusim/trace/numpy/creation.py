"""NumPy's functions that make an array. Those such as `zeros` are traced when given `like=`."""

from functools import partial
from typing import Any

import numpy as np

from tpusim.ir.types import Shape, dimensions
from tpusim.trace import hlo
from tpusim.trace.dispatch import Rule
from tpusim.trace.promotion import as_array, as_value, named_format
from tpusim.trace.tracer import Array, ArrayLike, DTypeLike, ShapeLike, Traced


def asarray(a: ArrayLike, dtype: DTypeLike = None) -> Array:
    x = a if isinstance(a, Array) else _array(a, dtype)
    return x.astype(x.dtype if dtype is None else dtype, copy=False)


def _array(x: Any, dtype: DTypeLike = None) -> Array:
    if isinstance(x, list | tuple) and any(isinstance(part, Array | list | tuple) for part in x):
        x = np.stack([_array(part, dtype) for part in x])
    return _full(np.shape(x), x, dtype)


def _full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, order: str = "C"
) -> Array:
    fmt = None if dtype is None else named_format(dtype)
    return Array(as_value(fill_value, fmt, dimensions(shape, "a shape")))


def full_like(
    like: Traced,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
) -> Array:
    dtype = like.type.format if dtype is None else dtype
    return _full(like.shape if shape is None else shape, fill_value, dtype)


def _filled(fill_value: int, shape: ShapeLike, dtype: DTypeLike = None, order: str = "C") -> Array:
    return _full(shape, fill_value, float if dtype is None else dtype)


def _filled_like(fill_value: int) -> Rule:
    return lambda like, dtype=None, order="K", *, shape=None: full_like(
        like, fill_value, dtype, shape=shape
    )


def _arange(*bounds: float, dtype: DTypeLike = None) -> Array:
    numbers = np.arange(*bounds)
    if numbers.dtype.kind != "i":
        return as_array(numbers).astype(dtype or float)
    first, *rest = numbers[:2].tolist() or [0]
    steps = hlo.iota(Shape(numbers.size, int).shape, 0) * (rest[0] - first if rest else 1)
    return as_array(steps + first, dtype or int)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("zeros_like", "empty_like"), _filled_like(0)),
    "ones_like": _filled_like(1),
    "full_like": full_like,
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    "asarray": asarray,
    "full": _full,
    "arange": _arange,
    **dict.fromkeys(("zeros", "empty"), partial(_filled, 0)),
    "ones": partial(_filled, 1),
    "array": _array,
    "eye": lambda *args, **options: as_array(np.eye(*args, **options)),
}
