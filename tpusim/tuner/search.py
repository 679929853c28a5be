"""Chooses which points of a grid to try.

A search gives a batch at a time and sees all of its times before the next, so its path does not
depend on the order in which trials finish.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse, islice, permutations, product

Point = tuple[int, ...]  # a place in each keyword's values

MAX_REFUSALS = 3  # for each trial of the budget
_MAX_DRAWS = 10_000  # after which a random search takes it that no point is left


def search(
    lengths: Sequence[int],
    seconds: Mapping[Point, float],
    budget: int | None,
    seed: int,
    start: Point | None = None,
    is_hopeless: Callable[[Point], bool] = lambda _: False,
) -> Iterator[list[Point]]:
    """Batches of points. The caller adds each to `seconds`, as infinity if it cannot run.

    A budget is spent beside the fastest points so far. A tile that spans its whole dimension saves
    a grid axis and its copies, which no smaller tile hints at, so each *face*, where one keyword
    has its last value, gets a search of its own too. With a `start` that is known to
    run, the search climbs from there instead, and so keeps away from sizes that are far too large.

    Only points that run count against the budget.
    """
    if budget is None or budget >= math.prod(lengths):
        yield list(product(*map(range, lengths)))
        return
    chance, faces = random.Random(seed), [axis for axis, n in enumerate(lengths) if n > 1]

    def anywhere() -> Iterator[Point]:
        for _ in range(_MAX_DRAWS):  # only `random` promises the same numbers in every Python
            yield tuple(int(chance.random() * length) for length in lengths)

    def promising(face: int | None) -> Iterator[Point]:
        def is_on(point: Point) -> bool:
            return face is None or point[face] == lengths[face] - 1

        if face is None and min(seconds.values()) == math.inf:
            yield (0,) * len(lengths)  # the smallest tiles are the likeliest to fit
        for point in sorted(filter(is_on, seconds), key=seconds.__getitem__):
            if start is not None and seconds[point] < math.inf:
                yield _all_larger(point, lengths)
            yield from filter(is_on, _neighbours(point, lengths, seconds[point] < math.inf))
        yield from anywhere()

    middle = tuple(length // 2 for length in lengths)
    largest = tuple(length - 1 for length in lengths)  # a small problem is best in one block
    centres = [
        tuple(n - 1 if axis == face else (n - 1) // 2 for axis, n in enumerate(lengths))
        for face in faces
    ]
    first = _untried(chain([middle, largest], centres, anywhere()), set())
    if start is None:
        yield list(islice(first, min(2 + len(faces) + budget // 10, budget)))
    else:
        yield list(islice(_untried(iter([start, _all_larger(start, lengths)]), set()), budget))
    searches = [None, None, *(faces if start is None else [])]
    while True:
        refused = [*seconds.values()].count(math.inf)
        left, seen = budget - len(seconds) + refused, set(seconds)
        hopeful = (filterfalse(is_hopeless, _untried(promising(x), seen)) for x in searches[:left])
        batch = [point for points in hopeful for point in islice(points, 1)]
        if not batch or refused >= MAX_REFUSALS * budget:
            return
        yield batch


def _untried(points: Iterator[Point], seen: set[Point]) -> Iterator[Point]:
    for point in points:
        if point not in seen:
            seen.add(point)
            yield point


def _all_larger(point: Point, lengths: Sequence[int]) -> Point:
    return tuple(min(place + 1, n - 1) for place, n in zip(point, lengths, strict=True))


def _neighbours(point: Point, lengths: Sequence[int], runs: bool) -> Iterator[Point]:
    """A step along one axis; then a trade between two, which follows the edge of what fits."""
    axes = range(len(point))
    moves = [{axis: step} for step in ((1, -1) if runs else (-1,)) for axis in axes]
    if runs:
        moves += [{up: 1, down: -1} for up, down in permutations(axes, 2)]
        moves += [{axis: step} for step in (2, -2) for axis in axes]
    for move in moves:
        moved = tuple(place + move.get(axis, 0) for axis, place in enumerate(point))
        if all(0 <= place < length for place, length in zip(moved, lengths, strict=True)):
            yield moved
