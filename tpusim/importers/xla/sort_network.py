"""Sorting, as a network of comparisons: the machine has no instruction for it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpusim.importers.xla import bits
from tpusim.trace import hlo
from tpusim.trace.data_movement import concatenate
from tpusim.trace.promotion import as_array

# Whether the elements of one list of arrays go strictly before those of another.
Before = Callable[[Sequence[Any], Sequence[Any]], Any]


def by_keys(count: int) -> Before:
    """JAX's order, by the first `count` operands: zeros are equal, and NaN is last."""

    def before(lefts: Sequence[Any], rights: Sequence[Any]) -> Any:
        less = None
        for x, y in reversed(list(zip(map(_key, lefts[:count]), map(_key, rights), strict=False))):
            less = x < y if less is None else (x < y) | (x == y) & less
        return less

    return before


def _key(x: Any) -> Any:
    return bits.ordered(x + 0.0 if x.type.format.is_float else x)  # adding makes -0 and NaN plain


def sort(operands: Sequence[Any], axis: int, before: Before, stable: bool = True) -> list[Any]:
    """By Batcher's merge exchange (Knuth, The Art of Computer Programming, algorithm 5.2.2M)."""
    xs: list[Any] = list(map(as_array, operands))
    count, shape, axis = len(xs), xs[0].shape, axis % xs[0].ndim
    place = hlo.iota(shape, axis)
    xs += [place] * stable

    def shifted(x: Any, by: int) -> Any:
        return hlo.pad(x, 0, [(by, -by) if i == axis else (0, 0) for i in range(len(shape))])

    for bit, wanted, gap in _exchanges(shape[axis]):
        later = [shifted(x, -gap) for x in xs]
        swap = before(later[:count], xs[:count])
        if stable:
            swap = swap | ~before(xs[:count], later[:count]) & (later[-1] < xs[-1])
        swap = swap & (place & bit == wanted) & (place < shape[axis] - gap)
        swapped = shifted(swap, gap)
        xs = [
            np.where(swap, high, np.where(swapped, shifted(x, gap), x))
            for x, high in zip(xs, later, strict=True)
        ]
    return xs[:count]


def _exchanges(size: int) -> Iterator[tuple[int, int, int]]:
    """In each stage, element `i` meets element `i + gap` where `i & bit == wanted`."""
    powers = [2**n for n in reversed(range((size - 1).bit_length()))]
    for bit in powers:
        yield bit, 0, bit
        yield from ((bit, bit, higher - bit) for higher in powers if higher > bit)


def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """The `k` greatest, or least, along an axis, and their indices. Equals keep their order."""
    x = as_array(x)
    keys, places = _greatest(bits.ordered(x) if largest else ~bits.ordered(x), k, axis % x.ndim)
    return bits.from_ordered(keys if largest else ~keys, x.dtype), places


def _greatest(key: Any, k: int, axis: int) -> list[Any]:
    size = key.shape[axis]
    place: Any = hlo.iota(key.shape, axis)
    if k > len(list(_exchanges(size))):
        ranked = sort([key, place], axis, _greater_or_earlier, stable=False)
        return [part[(*[slice(None)] * axis, slice(k))] for part in ranked]
    found = []
    for _ in range(k):  # fewer passes than a sort has stages
        best = np.max(key, axis=axis, keepdims=True)
        first = np.min(np.where(key == best, place, size), axis=axis, keepdims=True)
        found.append((best, first))
        key, place = np.where(place == first, bits.SIGN, key), np.where(place == first, size, place)
    return [concatenate(parts, axis) for parts in zip(*found, strict=True)]


def _greater_or_earlier(lefts: Sequence[Any], rights: Sequence[Any]) -> Any:
    return (lefts[0] > rights[0]) | (lefts[0] == rights[0]) & (lefts[1] < rights[1])
