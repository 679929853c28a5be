"""Ragged dots, as a mixture of experts has them: each group of rows has its own matrix."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tpusim.importers.xla.arithmetic_ops import convert
from tpusim.importers.xla.dot_precision import Precision, dot_with_precision, general_dot
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.ir.types import Axes
from tpusim.numerics.formats import F32, INT32, UINT32, Format
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape, transpose
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    result: Format = F32,
    precision: Precision = None,
    *,
    transposed: bool = False,
) -> Array:
    """The first `group_sizes[0]` rows of `lhs` [m, k] times `rhs[0]`, the next times `rhs[1]`, and
    so on. `rhs` is [groups, k, n], or [groups, n, k] if `transposed`. Rows left over give zeros."""
    lhs, rhs = hlo.promote_for_dot(as_array(lhs), as_array(rhs))
    sizes, axis = _as_sizes(group_sizes), 1 + transposed
    if lhs.type.format in hlo.NOT_ON_MXU:
        return convert(hlo.dot_general(_by_group(lhs, sizes), rhs, ([0, 2], [0, axis])), result)
    definition = partial(ops.RaggedDot, contracting=axis)
    return _product(definition, lhs, rhs, sizes, result, lhs.shape[-1], precision)


def _transposed_dot(a: Array, b: Array, sizes: Array, result: Format, asked: Precision) -> Array:
    a, b = hlo.promote_for_dot(a, b)
    if a.type.format in hlo.NOT_ON_MXU:
        sums = hlo.dot_general(_by_group(a, sizes), b, ([1], [0]))
        return convert(sums, result)
    return _product(ops.RaggedTransposedDot, a, b, sizes, result, len(a), asked)


def _product(
    definition: Callable[..., ops.RaggedContraction],
    a: Array,
    b: Array,
    sizes: Array,
    result: Format,
    terms: int,
    precision: Precision,
) -> Array:
    def dot(a: Array, b: Array, fmt: Format | None = None) -> Array:
        is_float = a.type.format.is_float or b.type.format.is_float
        operands = a.value, b.value, sizes.value
        return Array(emit(definition(operands, format=fmt or (F32 if is_float else INT32))))

    formats = a.type.format, b.type.format
    is_one_pass = precision is None or (isinstance(precision, str) and F32 not in formats)
    if is_one_pass and result.is_float and any(fmt.is_float for fmt in formats):
        return dot(a, b, result)
    return dot_with_precision(dot, a, b, result, terms, precision)


def _as_sizes(sizes: ArrayLike) -> Array:
    sizes = as_array(sizes)
    if sizes.type.format is UINT32:
        sizes = as_array(np.minimum(sizes, np.uint32(INT32.maximum)))
    return sizes.astype(INT32)


def _by_group(x: Array, sizes: Array) -> Array:
    """[groups, m, k], with zeros for the rows of other groups."""
    sizes = as_array(np.clip(sizes, 0, len(x)))
    ends, rows = as_array(np.cumsum(sizes))[:, None, None], hlo.iota((1, len(x), 1), 1)
    return where((ends - sizes[:, None, None] <= rows) & (rows < ends), x, np.zeros((), x.dtype))


def general_ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    contracting: Sequence[Axes],
    batch: Sequence[Axes],
    ragged: int,
    group: Axes,
    result: Format,
    precision: Precision,
) -> Array:
    """XLA's ragged dot. The `ragged` axis of `lhs` may be a free, a contracted or a batch axis.

    `group` has the axis of `rhs` that tells the groups apart, in the first case.
    """
    if ragged in batch[0]:  # each batch has its own matrices, whatever its group
        return general_dot(lhs, rhs, contracting, batch, result, precision)
    sizes = _as_sizes(group_sizes)
    left = [i for i in range(lhs.ndim) if i not in (*batch[0], *contracting[0])]
    right = [i for i in range(rhs.ndim) if i not in (*batch[1], *contracting[1], *group)]
    batches, columns = _lengths(lhs, batch[0]), _lengths(rhs, right)
    # The axes before the ragged one have sizes of their own, and those after it share its rows.
    own = list(contracting[0]) if ragged in contracting[0] else left
    before, after = own[: own.index(ragged)], own[own.index(ragged) + 1 :]
    outer, count = batches + _lengths(lhs, before), sizes.shape[-1]
    sizes = reshape(broadcast_to(sizes, (*outer, count)), (-1, count))
    if (share := math.prod(_lengths(lhs, after))) > 1:
        sizes = as_array(np.clip(sizes, 0, lhs.shape[ragged]) * share)

    if ragged in contracting[0]:
        a = _matrices(lhs, [*batch[0], *contracting[0]], left)
        b = _matrices(rhs, [*batch[1], *contracting[1]], right)
        sizes, masked = _end_to_end(sizes, len(a))
        repeats = math.prod(_lengths(lhs, before))
        fmt = result.wide if repeats > 1 else result
        sums = _transposed_dot(masked(a), masked(b), sizes, fmt, precision)
        sums = reshape(sums, (-1, repeats, count, *sums.shape[1:]))
        sums = convert(as_array(sums.sum(axis=1)), result) if repeats > 1 else as_array(sums[:, 0])
        return reshape(
            transpose(sums, (1, 0, 2, 3)), (count, *batches, *_lengths(lhs, left), *columns)
        )

    x = _matrices(lhs, [*batch[0], *left], contracting[0])
    is_turned = bool(right and contracting[1]) and max(right) < min(contracting[1])
    minor = (right, contracting[1]) if is_turned else (contracting[1], right)
    w = _matrices(rhs, [*batch[1], *group], *minor)
    if (repeats := math.prod(_lengths(lhs, before))) > 1:
        shape = math.prod(batches), repeats, count, *w.shape[1:]
        w = broadcast_to(reshape(w, (-1, 1, *shape[2:])), shape).reshape(-1, *w.shape[1:])
    sizes, masked = _end_to_end(sizes, len(x))
    product = masked(ragged_dot(x, w, sizes, result, precision, transposed=is_turned))
    return reshape(product, (*batches, *_lengths(lhs, left), *columns))


def _lengths(x: Array, axes: Axes) -> list[int]:
    return [x.shape[axis] for axis in axes]


def _matrices(x: Array, *runs: Axes) -> Array:
    """`x` with each run of axes made one."""
    turned = transpose(x, [axis for run in runs for axis in run])
    return reshape(turned, [math.prod(_lengths(x, run)) for run in runs])


def _end_to_end(sizes: Array, rows: int) -> tuple[Array, Callable[[Array], Array]]:
    """The sizes of several batches as one list, in which each batch's last group also takes the
    rows that are left over; and a function that zeroes those rows of a matrix."""
    batches, count = sizes.shape
    if batches == 1:
        return reshape(sizes, (count,)), lambda x: x
    each = rows // batches
    sizes = as_array(np.clip(sizes, 0, each))
    ends = as_array(np.cumsum(sizes, axis=1))
    starts, is_last = np.minimum(ends - sizes, each), hlo.iota((1, count), 1) == count - 1
    filled = where(is_last, each, np.minimum(ends, each)) - starts

    def masked(x: Array) -> Array:
        is_used = hlo.iota((1, each, 1), 1) < ends[:, -1:, None]
        zero = np.zeros((), x.dtype)
        return reshape(where(is_used, reshape(x, (batches, each, -1)), zero), x.shape)

    return reshape(filled, (-1,)), masked
