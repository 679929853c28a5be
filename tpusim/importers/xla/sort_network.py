"""Sorting, as a network of comparisons: the machine has no instruction for it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tpusim.importers.xla import bit_ops
from tpusim.ir.builder import literal
from tpusim.numerics.formats import INT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import along, concatenate, reshape
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.float_bits import SIGN
from tpusim.trace.tracer import Array

_MAX_COUNTED = 4096  # elements of a row that is sorted by counting

# Whether the elements of one list of arrays come strictly before those of another.
Comparator = Callable[[Sequence[Array], Sequence[Array]], Array]


def by_keys(count: int) -> Comparator:
    """JAX's lexicographic order on the first `count` operands: zeros are equal, and NaN is last."""

    def precedes(lefts: Sequence[Array], rights: Sequence[Array]) -> Array:
        *keys, (x, y) = zip(map(_key, lefts[:count]), map(_key, rights), strict=False)
        less = x < y
        for x, y in reversed(keys):
            less = (x < y) | (x == y) & less
        return less

    return precedes


def _key(x: Array) -> Array:
    """Adding zero turns -0 into +0, and every NaN into the same one."""
    return bit_ops.to_total_order(x + 0.0 if x.type.format.is_float else x)


def sort(
    operands: Sequence[Array], axis: int, precedes: Comparator, stable: bool = True
) -> list[Array]:
    """Batcher's odd-even merge sort.

    The length of the runs is read from memory, so that all stages of one gap share a kernel.
    """
    xs = list(operands)
    count, shape, axis = len(xs), xs[0].shape, axis % xs[0].ndim
    place = hlo.iota(shape, axis)
    xs += [place] * stable
    for length, gap in _exchanges(shape[axis]):
        run = Array(literal(np.full([1] * len(shape), length, np.int32)))
        later = [hlo.pad_axis(x, axis, 0, (-gap, gap)) for x in xs]
        swap = precedes(later[:count], xs[:count])
        if stable:
            swap = swap | ~precedes(xs[:count], later[:count]) & (later[-1] < xs[-1])
        is_lower = ((place ^ run) & gap != 0) & ((place ^ (place + gap)) >> 1 < run)
        swap = swap & is_lower & (place < shape[axis] - gap)
        swapped = hlo.pad_axis(swap, axis, 0, (gap, -gap))
        xs = [
            where(swap, high, where(swapped, hlo.pad_axis(x, axis, 0, (gap, -gap)), x))
            for x, high in zip(xs, later, strict=True)
        ]
    return xs[:count]


def _exchanges(size: int) -> Iterator[tuple[int, int]]:
    """For each stage, the length of the sorted runs that it merges in pairs, and the gap between
    the elements that it compares."""
    powers = [2**n for n in range((size - 1).bit_length())]
    return ((run, gap) for run in powers for gap in reversed(powers) if gap <= run)


def sort_with_places(x: Array, axis: int, *, descending: bool = False) -> list[Array]:
    """A stable sort, and where each element came from.

    For one short row, as of a mixture's experts, it counts the elements before each. That takes
    about a network's cycles, and a tenth of its kernels to compile.
    """
    key, size = ~_key(x) if descending else _key(x), x.size
    if not x.shape[axis] == size <= _MAX_COUNTED:
        return sort([key, x, hlo.iota(x.shape, axis % x.ndim)], axis, by_keys(1))[1:]
    row, column = (hlo.iota((size, size), side) for side in (0, 1))
    ours, theirs = reshape(key, (1, size)), reshape(key, (size, 1))
    ranks = where(row < column, theirs <= ours, theirs < ours).astype(INT32).sum(axis=0)
    goes, words = ranks[:, None] == column, reshape(bit_ops.to_total_order(x), (size, 1))
    words, places = (reshape(where(goes, y, SIGN).max(axis=0), x.shape) for y in (words, row))
    return [bit_ops.from_total_order(words, x.type.format), places]


def top_k(x: Array, k: int, axis: int = -1, *, largest: bool = True) -> list[Array]:
    """The `k` greatest, or least, along an axis, and their indices. Ties keep their order."""
    keys = bit_ops.to_total_order(x)
    keys, places = _greatest(keys if largest else ~keys, k, axis % x.ndim)
    return [bit_ops.from_total_order(keys if largest else ~keys, x.type.format), places]


def _greatest(key: Array, k: int, axis: int) -> list[Array]:
    size = key.shape[axis]
    place = hlo.iota(key.shape, axis)
    if k > len(list(_exchanges(size))):
        ranked = sort([key, place], axis, _greater_or_earlier, stable=False)
        return [along(part, axis, slice(k)) for part in ranked]
    found = []
    for _ in range(k):  # fewer passes than a sort has stages
        best = key.max(axis=axis, keepdims=True)
        first = where(key == best, place, size).min(axis=axis, keepdims=True)
        found.append((best, first))
        key, place = where(place == first, SIGN, key), where(place == first, size, place)
    return [concatenate(parts, axis) for parts in zip(*found, strict=True)]


def _greater_or_earlier(lefts: Sequence[Array], rights: Sequence[Array]) -> Array:
    return (lefts[0] > rights[0]) | (lefts[0] == rights[0]) & (lefts[1] < rights[1])
