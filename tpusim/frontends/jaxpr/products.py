"""The primitives that run on the MXUs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from string import ascii_letters
from typing import Any

import numpy as np

from tpusim.frontends.jaxpr.values import is_empty
from tpusim.frontends.jaxpr.walking import GRAPH_RULES, RULES, unsupported
from tpusim.frontends.xla import windows
from tpusim.ir import hlo
from tpusim.ir.builder import active
from tpusim.ir.tracer import Array
from tpusim.numerics.formats import BF16, F32
from tpusim.numerics.precision import PASSES

# By the names of JAX's precisions and dot algorithms. `None` leaves it to the run.
_PRECISIONS = {
    "DEFAULT": None,
    "BF16_BF16_F32": "default",
    **dict.fromkeys(("HIGH", "BF16_BF16_F32_X3"), "high"),
    **dict.fromkeys(("HIGHEST", "BF16_BF16_F32_X6", "F32_F32_F32"), "highest"),
}


def _precision_of(asked: Any) -> str | None:
    """The higher of what the two operands ask for."""
    names = [getattr(x, "name", str(x)) for x in (asked if type(asked) is tuple else [asked]) if x]
    for name in names:
        if name not in _PRECISIONS:
            raise unsupported(f"the dot algorithm {name}", f"use one of {', '.join(_PRECISIONS)}")
    return max(filter(None, map(_PRECISIONS.get, names)), key=list(PASSES).index, default=None)


def _in_passes(product: Callable[[Any, Any], Any], a: Array, b: Array, precision: Any) -> Any:
    """A product that names its precision is made of bf16 terms here, whatever the run's is."""
    own = _precision_of(precision)
    if own is None or F32 not in (a.type.format, b.type.format):
        return product(a, b)
    count = 1 + max(map(max, PASSES[own]))
    left, right = _bf16_terms(a, count), _bf16_terms(b, count)
    pairs = [(left[i], right[j]) for i, j in PASSES[own] if i < len(left) and j < len(right)]
    *small, leading = (product(*pair) for pair in pairs)
    if not small:
        return leading
    return np.where(np.isfinite(leading), reduce(add, [*small, leading]), leading)


def _bf16_terms(x: Array, count: int) -> list[Array]:
    if x.type.format is not F32:
        return [x]
    rounded = x.astype(BF16)
    return [rounded, *_bf16_terms(x - rounded, count - 1)] if count > 1 else [rounded]


def dot_general(a: Any, b: Any, *, dimension_numbers: Any, precision: Any, **_: Any) -> Any:
    if is_empty(a):
        return 0
    contracting, batch = dimension_numbers
    product = _block_dot if active().in_kernel else hlo.dot_general
    return _in_passes(partial(product, contracting=contracting, batch=batch), a, b, precision)


def _block_dot(a: Array, b: Array, contracting: Sequence[Any], batch: Sequence[Any]) -> Any:
    left, right = list(ascii_letters[: a.ndim]), list(ascii_letters[-b.ndim :][: b.ndim])
    for ours, theirs in (*zip(*batch, strict=True), *zip(*contracting, strict=True)):
        right[theirs] = left[ours]
    shared = {*left} & {*right}
    made = [left[axis] for axis in batch[0]] + [x for x in left + right if x not in shared]
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(made)}", a, b)


def convolution(x: Array, w: Array, *, precision: Any, **parameters: Any) -> Any:
    names = "dimension_numbers window_strides padding lhs_dilation rhs_dilation"
    names += " feature_group_count batch_group_count"

    def product(x: Array, w: Array) -> Any:
        return windows.convolution(x, w, *(parameters[name] for name in names.split()))

    return _in_passes(product, x, w, precision)


RULES.update(dot_general=dot_general)
GRAPH_RULES.update(conv_general_dilated=convolution)
