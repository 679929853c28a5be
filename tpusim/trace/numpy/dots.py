"""NumPy's dot products and `einsum`.

Each comes down to one contraction of two arrays. A graph records that as a `dot_general`. A kernel
has only the `dot` of two matrices, so it reshapes the operands and takes one for each batch.
"""

import math
import re
from collections.abc import Sequence
from itertools import islice
from string import ascii_letters
from typing import NoReturn

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active, emit
from tpusim.ir.types import Axes
from tpusim.numerics.formats import BF16, BOOL
from tpusim.trace import hlo
from tpusim.trace.data_movement import (
    axes_of,
    broadcast_to,
    concatenate,
    reshape,
    swapaxes,
    transpose,
)
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy.manipulation import diagonal
from tpusim.trace.promotion import as_array, common_shape, elementwise
from tpusim.trace.tracer import Array, ArrayLike, AxisLike

Term = tuple[Array, str]  # an operand, and a label for each of its axes

_SUBSCRIPT = re.compile(r"\w*(\.\.\.)?\w*")


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = as_array(a), as_array(b)
    ranks = a.ndim, b.ndim
    if 0 in ranks:
        raise Error(f"cannot multiply {a.type} by {b.type} with @; use * for a scalar")
    batch: tuple[int, ...] = ()
    if ranks[0] > 1 and ranks[1] > 2:
        batch = common_shape([np.empty((*x.shape[:-2], 0)) for x in (a, b)])[:-1]
    if _uses_matrix_dots(a, b):
        return _matrix_dots(a, b, batch)
    if batch:
        a, b = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return _contract(a, b, ([a.ndim - 1], [max(b.ndim - 2, 0)]), [range(len(batch))] * 2)


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return elementwise("multiply", a, b)
    return matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[AxisLike] = 2) -> Array:
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    contracting = list(map(axes_of, pairs, (np.ndim(a), np.ndim(b))))
    return _contract(as_array(a), as_array(b), contracting)


def _uses_matrix_dots(a: Array, b: Array) -> bool:
    """In a kernel, except for integers that the MXU does not take, which go to the VPU."""
    left, right = a.type.format, b.type.format
    are_narrow = max(left.bits, right.bits) < 32 and (left is BOOL) == (right is BOOL)
    on_mxu = left.is_float or right.is_float or are_narrow
    return on_mxu and active().in_kernel


def _contract(
    a: Array, b: Array, contracting: Sequence[Axes], batch: Sequence[Axes] = ((), ())
) -> Array:
    """The result has the batch axes, then the other axes of `a`, then those of `b`."""
    if not _uses_matrix_dots(a, b):
        if a.type.format is b.type.format is BOOL:  # whether any pair holds: the MXU counts them
            return hlo.dot_general(a.astype(BF16), b.astype(BF16), contracting, batch).astype(BOOL)
        return hlo.dot_general(a, b, contracting, batch)
    rows, columns = (
        [axis for axis in range(x.ndim) if axis not in (*lead, *inner)]
        for x, lead, inner in zip((a, b), batch, contracting, strict=True)
    )
    if [a.shape[i] for i in contracting[0]] != [b.shape[i] for i in contracting[1]]:
        raise Error(f"cannot multiply {a.type} by {b.type}: the contracted axes differ")
    a_batch, b_batch = ([axes] if axes else [] for axes in batch)
    left = _merge_axes(a, *a_batch, rows, contracting[0])
    if b.ndim - 1 in contracting[1]:  # the lanes stay, and the MXU does the last swap
        right = swapaxes(_merge_axes(b, *b_batch, columns, contracting[1]), -1, -2)
    else:
        right = _merge_axes(b, *b_batch, contracting[1], columns)
    shape = [a.shape[i] for i in (*batch[0], *rows)] + [b.shape[i] for i in columns]
    return reshape(_matrix_dots(left, right, left.shape[:-2]), shape)


def _merge_axes(x: Array, *groups: Axes) -> Array:
    """With one axis for each group."""
    transposed = transpose(x, [axis for group in groups for axis in group])
    return reshape(transposed, [math.prod(x.shape[axis] for axis in group) for group in groups])


def _matrix_dots(a: Array, b: Array, batch: tuple[int, ...] = ()) -> Array:
    """`a @ b` in a kernel, where `batch` is what their leading axes broadcast to."""
    if a.type.format is b.type.format is BOOL:
        return _matrix_dots(a.astype(BF16), b.astype(BF16), batch).astype(BOOL)
    a, b = hlo.promote_for_dot(a, b)
    if a.ndim == b.ndim == 2:
        return Array(emit(ops.Dot((a.value, b.value))))
    if b.ndim == 1:
        return reshape(_matrix_dots(a, transpose(reshape(b, (1, -1)))), a.shape[:-1])
    if a.ndim == 1:
        row = _matrix_dots(reshape(a, (1, -1)), b, b.shape[:-2])
        return reshape(row, (*b.shape[:-2], -1))
    if b.ndim == 2:
        return reshape(_matrix_dots(reshape(a, (-1, a.shape[-1])), b), (*a.shape[:-1], -1))
    a, b = (reshape(broadcast_to(x, batch + x.shape[-2:]), (-1, *x.shape[-2:])) for x in (a, b))
    stacked = concatenate([_matrix_dots(*pair) for pair in zip(a, b, strict=True)])
    return reshape(stacked, (*batch, a.shape[-2], -1))


def einsum(subscripts: str, *operands: ArrayLike, optimize: object = False) -> Array:
    """The operands are multiplied from left to right, whatever `optimize` says."""
    terms, out = _parse(subscripts, list(map(as_array, operands)))
    left, *rest = (_diagonal(*term) for term in terms)
    while rest:
        right, *rest = rest
        wanted = out + "".join(labels for _, labels in rest)
        left, right = _sum_out(left, wanted + right[1]), _sum_out(right, wanted + left[1])
        left = _contract_terms(left, right, wanted)
    x, labels = _sum_out(left, out)
    return transpose(x, [labels.index(label) for label in out])


def gives_view(subscripts: str, x: Array) -> bool:
    """Whether an einsum of one operand sums nothing."""
    ((_, labels),), out = _parse(subscripts, [x])
    return set(labels) == set(out) and bool(out)


def _parse(subscripts: str, operands: list[Array]) -> tuple[list[Term], str]:
    """The terms and the result's labels, with ellipses written out and axes of size 1 broadcast."""

    def refuse() -> NoReturn:
        raise Error(f"the subscripts {subscripts!r} do not suit {[x.type for x in operands]}")

    given, arrow, out = str(subscripts).replace(" ", "").partition("->")
    parts = given.split(",")
    if not all(map(_SUBSCRIPT.fullmatch, (*parts, out))) or len(parts) != len(operands):
        refuse()
    hidden = [(x.ndim + 3 - len(p)) * ("." in p) for x, p in zip(operands, parts, strict=True)]
    spare = (letter for letter in ascii_letters if letter not in given + out)
    dots = "".join(islice(spare, max(*hidden, 0)))
    parts = [p.replace("...", dots[len(dots) - n :]) for p, n in zip(parts, hidden, strict=True)]
    if not arrow:
        out = "..." + "".join(sorted(c for c in given if c not in ".," and given.count(c) == 1))
    out = out.replace("...", dots)
    if list(map(len, parts)) != [x.ndim for x in operands]:
        refuse()
    sizes: dict[str, int] = {}
    for x, labels in zip(operands, parts, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if size > 1 and sizes.get(label, 1) not in (1, size):
                refuse()
            sizes[label] = max(sizes.get(label, 1), size)
    if len(set(out) & set(sizes)) < len(out):
        refuse()
    shapes = [tuple(sizes[label] for label in labels) for labels in parts]
    terms = zip(operands, shapes, parts, strict=True)
    return [(x if x.shape == s else broadcast_to(x, s), labels) for x, s, labels in terms], out


def _diagonal(x: Array, labels: str) -> Term:
    """A label that comes twice picks a diagonal."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            rest = "".join(label for at, label in enumerate(labels) if at not in (first, axis))
            return _diagonal(diagonal(x, 0, first, axis), rest + labels[axis])
    return x, labels


def _sum_out(term: Term, wanted: str) -> Term:
    x, labels = term
    if set(labels).issubset(wanted):
        return term
    unwanted = tuple(axis for axis, label in enumerate(labels) if label not in wanted)
    kept = "".join(label for label in labels if label in wanted)
    return (x.any if x.dtype == np.bool_ else x.sum)(axis=unwanted), kept


def _contract_terms(left: Term, right: Term, wanted: str) -> Term:
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = ([x for x in shared if (x in wanted) == kept] for kept in (True, False))
    labels = "".join(batch + [label for label in left[1] + right[1] if label not in shared])
    if not inner and not _uses_matrix_dots(left[0], right[0]):
        a, b = (
            hlo.broadcast_in_dim(x, _sizes_in(labels, x, own), [*map(labels.index, own)])
            for x, own in (left, right)
        )
        return a * b, labels
    inner_axes, batch_axes = (
        [[own.index(label) for label in group] for _, own in (left, right)]
        for group in (inner, batch)
    )
    return _contract(left[0], right[0], inner_axes, batch_axes), labels


def _sizes_in(labels: str, x: Array, own: str) -> list[int]:
    return [x.shape[own.index(label)] if label in own else 1 for label in labels]


RULES: dict[str, Rule] = {
    **{rule.__name__: rule for rule in (matmul, dot, einsum)},
    "outer": lambda a, b: reshape(a, (-1, 1)) * reshape(b, (1, -1)),
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    "tensordot": tensordot,
    "inner": lambda a, b: tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b,
    "vdot": lambda a, b: dot(reshape(a, -1), reshape(b, -1)),
}
