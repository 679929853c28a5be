"""NumPy's products of a graph's arrays, as `dot_general`s."""

import re
from string import ascii_letters
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import BF16
from tpusim.trace import hlo
from tpusim.trace.data_movement import axes_of, broadcast_to, reshape, transpose
from tpusim.trace.dispatch import GRAPH_RULES
from tpusim.trace.numpy.manipulation import diagonal
from tpusim.trace.promotion import as_array, common_shape
from tpusim.trace.tracer import Array

Term = tuple[Array, str]  # an operand, and a label for each of its axes


def matmul(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        raise Error(f"cannot multiply {a.type} by {b.type} with @; use * for a scalar")
    if a.ndim == 1 or b.ndim <= 2:
        return dot(a, b)
    batch = common_shape([np.empty((*x.shape[:-2], 0)) for x in (a, b)])[:-1]
    a, b = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return _dot_general(a, b, ([a.ndim - 1], [b.ndim - 2]), [range(len(batch))] * 2)


def _dot_general(a: Any, b: Any, *axes: Any) -> Array:
    """Of bools it is whether any pair holds, which the MXU can count."""
    a, b = as_array(a), as_array(b)
    if a.dtype == b.dtype == np.bool_:
        return hlo.dot_general(a.astype(BF16), b.astype(BF16), *axes).astype(np.bool_)
    return hlo.dot_general(a, b, *axes)


def dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return _dot_general(a, b, ([np.ndim(a) - 1], [max(np.ndim(b) - 2, 0)]))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    return _dot_general(a, b, list(map(axes_of, pairs, (np.ndim(a), np.ndim(b)))))


def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Array:
    """The operands are multiplied from left to right, whatever `optimize` says."""
    terms, out = _parsed(subscripts, list(map(as_array, operands)))
    left, *rest = (_diagonal(*term) for term in terms)
    while rest:
        right, *rest = rest
        wanted = out + "".join(labels for _, labels in rest)
        left, right = _summed(left, wanted + right[1]), _summed(right, wanted + left[1])
        left = _product(left, right, wanted)
    x, labels = _summed(left, out)
    return transpose(x, [labels.index(label) for label in out])


def only_moves(subscripts: str, x: Array) -> bool:
    ((_, labels),), out = _parsed(subscripts, [x])
    return set(labels) == set(out) and bool(out)


def _parsed(subscripts: str, operands: list[Array]) -> tuple[list[Term], str]:
    """With each ellipsis written out, and axes of size 1 broadcast."""
    unsuited = Error(f"the subscripts {subscripts!r} do not suit {[x.type for x in operands]}")
    given, arrow, out = str(subscripts).replace(" ", "").partition("->")
    parts = given.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*parts, out))
    if not well_formed or len(parts) != len(operands):
        raise unsuited
    spare = "".join(letter for letter in ascii_letters if letter not in given + out)
    hidden = [(x.ndim + 3 - len(p)) * ("." in p) for x, p in zip(operands, parts, strict=True)]
    dots = spare[: max(*hidden, 0)]
    parts = [p.replace("...", dots[len(dots) - n :]) for p, n in zip(parts, hidden, strict=True)]
    once = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
    out = out.replace("...", dots) if arrow else dots + "".join(once)
    if list(map(len, parts)) != [x.ndim for x in operands]:
        raise unsuited
    sizes: dict[str, int] = {}
    for x, labels in zip(operands, parts, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if size > 1 and sizes.get(label, 1) not in (1, size):
                raise unsuited
            sizes[label] = max(sizes.get(label, 1), size)
    if len(set(out) & set(sizes)) < len(out):
        raise unsuited
    spread = (broadcast_to(x, [sizes[c] for c in p]) for x, p in zip(operands, parts, strict=True))
    return list(zip(spread, parts, strict=True)), out


def _diagonal(x: Array, labels: str) -> Term:
    """A label that comes twice picks a diagonal."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            rest = "".join(label for at, label in enumerate(labels) if at not in (first, axis))
            return _diagonal(diagonal(x, 0, first, axis), rest + labels[axis])
    return x, labels


def _summed(term: Term, wanted: str) -> Term:
    x, labels = term
    unwanted = tuple(axis for axis, label in enumerate(labels) if label not in wanted)
    kept = "".join(label for label in labels if label in wanted)
    if not unwanted:
        return term
    return (x.any if x.dtype == np.bool_ else x.sum)(axis=unwanted), kept


def _product(left: Term, right: Term, wanted: str) -> Term:
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = ([x for x in shared if (x in wanted) == kept] for kept in (True, False))
    labels = "".join(batch + [label for label in left[1] + right[1] if label not in shared])
    if not inner:
        a, b = (
            hlo.broadcast_in_dim(x, _sizes_in(labels, x, own), [*map(labels.index, own)])
            for x, own in (left, right)
        )
        return a * b, labels
    inner_axes, batch_axes = (
        [[own.index(label) for label in group] for _, own in (left, right)]
        for group in (inner, batch)
    )
    return _dot_general(left[0], right[0], inner_axes, batch_axes), labels


def _sizes_in(labels: str, x: Array, own: str) -> list[int]:
    return [x.shape[own.index(label)] if label in own else 1 for label in labels]


GRAPH_RULES.update(
    matmul=matmul,
    dot=dot,
    tensordot=tensordot,
    einsum=einsum,
    inner=lambda a, b: tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b,
    vdot=lambda a, b: dot(reshape(a, -1), reshape(b, -1)),
)
