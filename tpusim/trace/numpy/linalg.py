"""What `np.linalg` has that needs no factorisation, and the vector products."""

from functools import reduce
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.trace.data_movement import axes_of, moveaxis, swapaxes
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy import dots
from tpusim.trace.numpy.formulas import in_f32
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, Axis, DTypeLike, DuckArray


def norm(
    x: Array, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False
) -> DuckArray:
    axes = tuple(range(x.ndim)) if axis is None else axes_of(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or isinstance(ord, str) or ord not in (1, -1, np.inf, -np.inf):
        raise Error(f"np.linalg.norm has no ord={ord!r} over {len(axes)} axes in a program")
    sums = abs(x).sum(axes[abs(ord) != 1], keepdims=True)
    return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)


def vector_norm(
    x: Array, *, axis: Axis = None, keepdims: bool = False, ord: float = 2
) -> DuckArray:
    if abs(ord) == np.inf:
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axis, keepdims=keepdims)
    total = (x * x if ord == 2 else abs(x) ** ord).sum(axis, keepdims=keepdims)
    return total if ord == 1 else np.sqrt(total) if ord == 2 else total ** (1 / ord)


def matrix_norm(x: Array, *, keepdims: bool = False, ord: float | str = "fro") -> DuckArray:
    return norm(x, ord, (-2, -1), keepdims)


def trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
) -> object:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def matrix_power(a: Array, n: int) -> DuckArray:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or n < 0:
        raise Error(f"np.linalg.matrix_power takes square matrices and n from 0, not {a.type}, {n}")
    if n < 2:
        return a if n else np.broadcast_to(as_array(np.eye(a.shape[-1], dtype=a.dtype)), a.shape)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> object:
    return np.einsum("...i,...i", *(np.moveaxis(x, axis, -1) for x in (x1, x2)))


def cross(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> DuckArray:
    u, v = (list(moveaxis(as_array(x), axis, 0)) for x in (a, b))
    if len(u) != 3 or len(v) != 3:
        raise Error(f"np.cross takes vectors of 3 elements, not {len(u)} and {len(v)}")
    return np.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis)


def kron(a: ArrayLike, b: ArrayLike) -> DuckArray:
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    a = np.reshape(a, [size for n in left for size in (n, 1)])
    b = np.reshape(b, [size for n in right for size in (1, n)])
    return (a * b).reshape(np.multiply(left, right))


_IN_LINALG = {
    **{rule.__name__: in_f32(rule) for rule in (norm, vector_norm, matrix_norm)},
    **{rule.__name__: rule for rule in (matrix_power, vecdot, cross)},
    "matmul": dots.matmul,
    "tensordot": dots.tensordot,
    "outer": np.outer,
    "multi_dot": lambda arrays: reduce(dots.dot, arrays),
    "matrix_transpose": lambda x: swapaxes(x, -1, -2),
    # Unlike NumPy's functions of the same names, these two take the last axes.
    "diagonal": lambda x, *, offset=0: np.diagonal(x, offset, -2, -1),
    "trace": lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype),
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    **{f"linalg.{name}": rule for name, rule in _IN_LINALG.items()},
    **{rule.__name__: rule for rule in (trace, vecdot, cross, kron)},
    "matvec": lambda a, x: np.einsum("...ij,...j", a, x),
    "vecmat": lambda x, a: np.einsum("...i,...ij", x, a),
}
