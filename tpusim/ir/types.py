"""The type of an array: its shape and its element format."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import Format, format_of

Axes = Sequence[int]
Box = tuple[slice, ...]
Ints = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]  # before and after, for each axis
Widths = Sequence[Sequence[int]]  # padding as a caller gives it

Item = TypeVar("Item")


def permuted(items: Sequence[Item], order: Axes) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


@lru_cache(maxsize=1024)
def row_major(shape: Ints) -> Ints:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class EmptyError(Error):
    """An array would have no elements."""


@dataclass(frozen=True, init=False, repr=False)
class Shape:
    """Stands for an array. A run on shapes gives timing alone."""

    shape: tuple[int, ...]
    format: Format

    def __init__(self, shape: int | Iterable[int], dtype: Any) -> None:
        object.__setattr__(self, "shape", dimensions(shape, "a shape"))
        object.__setattr__(self, "format", dtype if type(dtype) is Format else format_of(dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.format.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shape, (self.shape, self.format.name)  # formats are compared by identity

    def __repr__(self) -> str:
        return f"{self.format}[{','.join(map(str, self.shape))}]"


def dimensions(sizes: Any, what: str) -> tuple[int, ...]:
    """`sizes` as a tuple of positive ints."""
    if sizes.__class__ is tuple and not sizes:  # most values are scalars
        return ()
    if sizes.__class__ is int and sizes > 0:
        return (sizes,)
    try:
        found = tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else (sizes,)))
    except TypeError:
        raise Error(f"{what} is made of whole numbers, not {sizes!r}") from None
    if found and min(found) < 0:
        raise Error(f"{what} cannot be {found}; every dimension must be at least 1")
    if found and min(found) < 1:
        raise EmptyError(f"{what} of {found} is empty; every dimension must be at least 1")
    return found
