"""Dots and convolutions that state their own precision or result type, whatever the run's is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.importers.xla.arithmetic import convert
from tpusim.ir import ops
from tpusim.ir.builder import active, sourced_from
from tpusim.numerics.formats import BF16, E4M3, E5M2, F32, INT8, INT32, Format
from tpusim.numerics.precision import PASSES
from tpusim.trace.promotion import as_array

Product = Callable[[Any, Any], Any]

_MOST_INT8_TERMS = 2**31 // 128**2 - 1  # whose sum surely fits in an int32

# An algorithm's operand type and its count of dots, as a format to cast to and a precision.
_ALGORITHMS = {
    ("bf16", 1): (BF16, None),
    ("f8E4M3FN", 1): (E4M3, None),
    ("f8E5M2", 1): (E5M2, None),
    ("bf16", 3): (F32, "high"),
    ("bf16", 6): (F32, "highest"),
    ("f32", 1): (F32, "highest"),
}


class Algorithm(NamedTuple):
    """A dot algorithm, with MLIR's names for its types."""

    lhs: str
    rhs: str
    accumulator: str
    dots: int


def multiplied(
    product: Product, a: Any, b: Any, result: Format, terms: int, precision: str | Algorithm | None
) -> Any:
    """`product(a, b)`, each of whose elements is a sum of `terms`, in the format `result`.

    `precision` is "default", "high", "highest" or an algorithm. `None` leaves it to the run.
    """
    a, b = as_array(a), as_array(b)
    formats = {a.type.format, b.type.format}
    if isinstance(precision, Algorithm):
        a, b, precision = _by_algorithm(a, b, precision)
    elif any(fmt.is_float for fmt in formats):
        a, b = (x.astype(F32) if x.type.format is INT32 else x for x in (a, b))
    elif result.is_float and (formats != {INT8} or terms > _MOST_INT8_TERMS):
        # XLA converts first, so the sum cannot wrap. Integers ask for no rounding to bf16.
        a, b = (x.astype(F32 if x.type.format is INT32 else BF16) for x in (a, b))
        precision = precision or "highest"
    return convert(_at_precision(product, a, b, precision), result)


def _by_algorithm(a: Any, b: Any, algorithm: Algorithm) -> tuple[Any, Any, str | None]:
    left, right, accumulator, count = algorithm
    if accumulator != "f32" or not {(left, count), (right, count)} <= _ALGORITHMS.keys():
        raise Error(
            f"the algorithm {left}_{right}_{accumulator}_x{count} is not supported; the MXU "
            "multiplies FP8, or bf16 in 1, 3 or 6 passes, and adds in f32"
        )
    (first, ours), (second, theirs) = _ALGORITHMS[left, count], _ALGORITHMS[right, count]
    return _held_in(a, first), _held_in(b, second), ours or theirs


def _held_in(x: Any, fmt: Format) -> Any:
    """A bf16 has no low terms, so widening it would only add passes of zeros."""
    return x if fmt is F32 and x.type.format is BF16 else x.astype(fmt)


def _at_precision(product: Product, a: Any, b: Any, precision: str | None) -> Any:
    """The terms are split off and the passes added as the run's own precision would do it."""
    if precision is None:
        return product(a, b)
    lefts, rights = _terms(a, precision), _terms(b, precision)
    pairs = [(i, j) for i, j in PASSES[precision] if i < len(lefts) and j < len(rights)]
    line = active().pinned[-1]
    with sourced_from(line and line._replace(scope=f"{line.scope}/{ops.LOW_PASS}".lstrip("/"))):
        lows = [product(lefts[i], rights[j]) for i, j in pairs[:-1]]
    high = product(lefts[0], rights[0])
    return np.where(np.isfinite(high), sum(lows[1:], lows[0]) + high, high) if lows else high


def _terms(x: Any, precision: str) -> list[Any]:
    if x.type.format is not F32:
        return [x]
    terms = [x.astype(BF16)]
    for _ in range(max(map(max, PASSES[precision]))):
        x = x - terms[-1]
        terms.append(x.astype(BF16))
    return terms
