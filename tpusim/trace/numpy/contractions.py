"""NumPy's products of arrays, composed from dots of two matrices."""

import math
import re
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.trace.data_movement import broadcast_to, concatenate, getitem, reshape, transpose
from tpusim.trace.dispatch import NUMPY_RULES
from tpusim.trace.promotion import as_array, common_shape
from tpusim.trace.tracer import Array


def matmul(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    if a.dtype == b.dtype == np.bool_:
        return matmul(a.astype("bf16"), b.astype("bf16")).astype(np.bool_)
    if a.ndim == b.ndim == 2 or 0 in (a.ndim, b.ndim):
        return Array(emit(ops.Dot((a.value, b.value))))
    if b.ndim == 1:
        return getitem(matmul(a, reshape(b, (-1, 1))), (..., 0))
    if a.ndim == 1:
        return getitem(matmul(reshape(a, (1, -1)), b), (..., 0, slice(None)))
    if b.ndim == 2:
        return reshape(matmul(reshape(a, (-1, a.shape[-1])), b), (*a.shape[:-1], -1))
    batch = common_shape([np.empty((*x.shape[:-2], 0)) for x in (a, b)])[:-1]
    a, b = (reshape(broadcast_to(x, batch + x.shape[-2:]), (-1, *x.shape[-2:])) for x in (a, b))
    products = concatenate([matmul(*pair) for pair in zip(a, b, strict=True)])
    return reshape(products, (*batch, a.shape[-2], -1))


def dot(a: Any, b: Any) -> Array:
    if as_array(b).ndim > 2:
        raise Error("np.dot in a kernel takes vectors and matrices; use @ for batches")
    return matmul(a, b)


def einsum(subscripts: str, *operands: Any) -> Array:
    """Of two operands, as one batched matmul."""
    parsed = re.fullmatch(r"(\w*),(\w*)->(\w*)", subscripts.replace(" ", ""))
    left, right, out = parsed.groups() if parsed else ("", "", "")
    shared = [label for label in left if label in right]
    batch, inner = ([label for label in shared if (label in out) == kept] for kept in (True, False))
    rows, columns = ([label for label in term if label not in shared] for term in (left, right))
    made = batch + rows + columns
    repeats = any(len(set(term)) < len(term) for term in (left, right))
    if not parsed or len(operands) != 2 or repeats or sorted(made) != sorted(out):
        raise Error(
            "np.einsum in a kernel is a product of two blocks, such as 'bik,bjk->bij': each label "
            f"is in two or three of the terms, once, which is not so of {subscripts!r}"
        )
    a, b = map(as_array, operands)
    sizes = dict(zip(left + right, a.shape + b.shape, strict=False))
    if [tuple(map(sizes.get, term)) for term in (left, right)] != [a.shape, b.shape]:
        raise Error(f"the subscripts {subscripts!r} do not suit {a.type} and {b.type}")

    def grouped(x: Array, term: str, *groups: list[str]) -> Array:
        moved = transpose(x, [term.index(label) for group in groups for label in group])
        return reshape(moved, [math.prod(sizes[label] for label in group) for group in groups])

    product = matmul(grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns))
    return transpose(reshape(product, [sizes[label] for label in made]), [*map(made.index, out)])


NUMPY_RULES.update(
    matmul=matmul,
    dot=dot,
    einsum=einsum,
    outer=lambda a, b: reshape(a, (-1, 1)) * reshape(b, (1, -1)),
)
