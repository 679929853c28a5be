"""Groups of chips as factors of a slice's axes, and the layout of a logical mesh on a slice."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.ici.topology import AXIS_NAMES, Ints, Slice
from tpusim.numerics.integers import is_integer


class Factor(NamedTuple):
    """`size` chips along a physical axis, `stride` apart.

    On an axis of 16, `Factor(0, 4)` groups four neighbours and `Factor(0, 4, 4)` every fourth chip.
    Several factors make groups that are their product, with members in row-major order.
    """

    axis: int
    size: int
    stride: int = 1

    @property
    def span(self) -> int:
        return self.size * self.stride

    def position(self, places: Ints) -> Ints:
        """Where along this factor the chips at `places` are."""
        return places[..., self.axis] // self.stride % self.size


Factors = tuple[Factor, ...]


def named_factors(slice_: Slice, axes: object) -> Factors:
    """The factors for `0`, `(0, 1)`, `"xy"`, `"x:4,y"`, `"x:2:4"`, or None for all axes."""
    count = len(slice_.shape)
    numbers = {name: axis for axis in range(count) for name in (AXIS_NAMES[axis], str(axis))}
    if isinstance(axes, str):
        axes = re.findall(r"[a-zA-Z][\d:]*|[^\s,]+", axes)
    given = range(count) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    choices = f"choose from {', '.join(AXIS_NAMES[:count])}, or a part of one, such as x:2"
    factors = []
    for text in map(str, given):
        name, *parts = text.lower().split(":")
        if name not in numbers or not re.fullmatch(r"\w(:[1-9]\d{0,5}){0,2}", text):
            raise Error(f"the {slice_.name} slice has no axis {text!r:.40}; {choices}")
        sizes = [int(part) for part in parts] or [slice_.shape[numbers[name]]]
        factors.append(Factor(numbers[name], *sizes))
    if not factors:
        raise Error(f"no axis is given; {choices}")
    return tuple(factors)


def factor_name(slice_: Slice, factor: Factor) -> str:
    """As `named_factors` reads it."""
    whole = factor.size == slice_.shape[factor.axis] and factor.stride == 1
    parts = () if whole else factor[1:] if factor.stride > 1 else factor[1:2]
    return ":".join([AXIS_NAMES[factor.axis], *map(str, parts)])


def check_factors(slice_: Slice, factors: Sequence[Factor]) -> None:
    """Refuse factors that do not divide the slice into equal groups."""
    for factor in factors:
        if slice_.shape[factor.axis] % factor.span:
            raise Error(
                f"{factor_name(slice_, factor)} spans {factor.span} chips, and that axis has "
                f"{slice_.shape[factor.axis]}; choose groups that divide it"
            )
    for inner, outer in pairwise(_in_order(factors)):
        if inner.axis == outer.axis and outer.stride % inner.span:
            names = " and ".join(factor_name(slice_, each) for each in (inner, outer))
            raise Error(f"the axes {names} overlap; name each part of an axis once")


def merged(factors: Sequence[Factor]) -> Factors:
    """The same groups from the fewest factors, in the order of the axes."""
    result: list[Factor] = []
    for factor in _in_order(factors):
        if result and (result[-1].axis, result[-1].span) == (factor.axis, factor.stride):
            result[-1] = result[-1]._replace(size=result[-1].size * factor.size)
        else:
            result.append(factor)
    return tuple(result)


def is_ring(slice_: Slice, factor: Factor, factors: Factors) -> bool:
    """Whether a step past the factor's end leads back into the same group."""
    if not slice_.wraps[factor.axis] or factor.span != slice_.shape[factor.axis]:
        return False
    strides = {each.axis: each.stride for each in factors if each.span == slice_.shape[each.axis]}
    return all(
        shift == 0 or (axis in strides and shift % strides[axis] == 0)
        for axis, shift in enumerate(slice_.twist(factor.axis))
    )


def groups(slice_: Slice, factors: Sequence[Factor]) -> Ints:
    """The chips of each group, as `[group, member]`."""
    chips = np.arange(slice_.chips)
    places, first, member = slice_.places(chips), chips.copy(), np.zeros_like(chips)
    for factor in factors:
        position = factor.position(places)
        first -= position * factor.stride * math.prod(slice_.shape[factor.axis + 1 :])
        member = member * factor.size + position
    return np.lexsort((member, first)).reshape(-1, math.prod(each.size for each in factors))


def factors_of(slice_: Slice, members: Ints) -> Factors | None:
    """The factors whose groups are the rows of `members`, in any order, if there are any."""
    factors = []
    for axis, places in enumerate(slice_.places(members[0]).T):
        offsets = np.unique(places - places.min())
        while len(offsets) > 1:
            stride = int(offsets[1])
            size = int(np.cumprod(offsets == stride * np.arange(len(offsets))).sum())
            factors.append(Factor(axis, size, stride))
            offsets = offsets[::size]
    try:
        check_factors(slice_, factors)
    except Error:
        return None
    given = np.sort(members, axis=1)
    same = np.array_equal(np.sort(groups(slice_, factors), axis=1), given[given[:, 0].argsort()])
    return tuple(factors) if same else None


def lay_mesh(slice_: Slice, sizes: Mapping[str, int]) -> dict[str, Factors]:
    """Give each axis of a logical mesh its factors. Join those of several for a collective on all.

    The last name chooses first, so it should be the one that communicates most. Each takes whole
    axes if it can; otherwise it splits as few as possible, and takes the nearest chips on them.
    """
    for name, size in sizes.items():
        if not (is_integer(size) and size > 0):
            raise Error(f"mesh axis {name} has size {size!r:.40}; give a whole number from 1")
    if math.prod(sizes.values()) != slice_.chips:
        raise Error(
            f"the mesh has {math.prod(sizes.values()):,} chips and the {slice_.name} slice has "
            f"{slice_.chips:,}; make the mesh's sizes multiply to that"
        )
    strides, layout = [1] * len(slice_.shape), {}
    for name, size in reversed(list(sizes.items())):
        left = [length // stride for length, stride in zip(slice_.shape, strides, strict=True)]
        divisors = [[part for part in range(1, n + 1) if n % part == 0] for n in left]
        choices = [
            tuple(Factor(axis, part, strides[axis]) for axis, part in enumerate(parts) if part > 1)
            for parts in product(*divisors)
            if math.prod(parts) == size
        ]
        layout[name] = min(choices, key=lambda factors: _layout_cost(slice_, factors))
        for factor in layout[name]:
            strides[factor.axis] = factor.span
    return {name: layout[name] for name in sizes}


def device_chips(slice_: Slice, sizes: Mapping[str, int]) -> Ints:
    """The chip of each device of a mesh, in row-major order.

    A mesh axis that has several factors winds through them so that each device is next to the one
    before, and the last is next to the first where that can be.
    """
    places = np.zeros((1, len(slice_.shape)), np.int64)
    for factors in lay_mesh(slice_, sizes).values():
        places = (places[:, None] + winding(slice_, factors)).reshape(-1, len(slice_.shape))
    return np.asarray(np.ravel_multi_index(tuple(places.T), slice_.shape))


def winding(slice_: Slice, factors: Factors) -> Ints:
    """A path from neighbour to neighbour through a group, as moves from its first chip."""
    units = np.eye(len(slice_.shape), dtype=np.int64)
    path = units[:1] * 0
    for factor in factors:
        path = _wound(path, np.arange(factor.size)[:, None] * factor.stride * units[factor.axis])
    return path


def _wound(first: Ints, second: Ints) -> Ints:
    """A path through the product of two paths. It closes if either has an even length."""
    rows, columns = (second, first) if len(first) % 2 else (first, second)
    closes = len(rows) % 2 == 0 and len(columns) > 1
    inner = columns[closes:]  # the first column is kept for the way back
    lines = [row + inner[:: -1 if number % 2 else 1] for number, row in enumerate(rows)]
    return np.concatenate([rows[:1], *lines, rows[:0:-1]] if closes else lines)


def _layout_cost(slice_: Slice, factors: Factors) -> tuple[float, ...]:
    """Least is best: the axes split, then the links per chip negated, then the hops in a group."""
    splits = sum(factor.span < slice_.shape[factor.axis] for factor in factors)
    links = sum((1 + is_ring(slice_, factor, factors)) / factor.stride for factor in factors)
    return splits, -links, sum(factor.span - factor.stride for factor in factors)


def _in_order(factors: Sequence[Factor]) -> list[Factor]:
    moving = (factor for factor in factors if factor.size > 1)
    return sorted(moving, key=lambda factor: (factor.axis, factor.stride))
