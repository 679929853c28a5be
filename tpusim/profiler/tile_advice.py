"""A local search over the keywords that set a program's tile sizes."""

import re
from collections.abc import Callable, Mapping
from functools import reduce

from tpusim.profiler.trials import Timed, beats

_TILE_KEYWORD = re.compile(r"b[a-z](_\w+)?|\w*(block|tile|chunk)\w*")
_MAX_DOUBLINGS = 6
_MAX_GUESSES = 6
_MANY_STEPS = 50_000  # past this, smaller tiles are slow to simulate and hardly ever win

_Trial = tuple[dict[str, int], Timed]
_Attempt = Callable[[Mapping[str, object]], Timed | None]


def better_tiles(keywords: Mapping[str, object], base: Timed, attempt: _Attempt) -> list[_Trial]:
    """The best size near each tile keyword's own, and the best found for several at once."""

    def better(best: _Trial, sizes: dict[str, int]) -> _Trial:
        timed = attempt(sizes)
        return (sizes, timed) if timed and beats(timed, best[1]) else best

    def grown(best: _Trial) -> _Trial:
        for _ in range(_MAX_DOUBLINGS if best[0] else 0):
            last, best = best, better(best, {name: 2 * size for name, size in best[0].items()})
            if best is last:
                break
        return best

    singles, defaults = [], {}
    for name, size in keywords.items():
        if _TILE_KEYWORD.fullmatch(name) and (size is None or type(size) is int):
            defaults[name] = size
            nothing: _Trial = {}, base
            near = ({name: each} for each in _neighbours(size, base))
            singles.append(grown(reduce(better, near, nothing)))
    singles = sorted((each for each in singles if each[0]), key=lambda each: each[1].cycles)
    if len(singles) < 2:
        return singles

    # Sizes that are best alone may not fit together, so all of them also grow in step.
    combined = reduce(lambda best, other: better(best, best[0] | other[0]), singles)
    given = {name: n for sizes, _ in singles for name in sizes if (n := defaults[name])}
    best = min(combined, grown((given, base)), key=lambda each: each[1].cycles)
    return [best, *singles] if len(best[0]) > 1 else singles


def _neighbours(size: int | None, base: Timed) -> list[int]:
    """Where the program chose a size itself, it is likely one of its blocks' dimensions."""
    if size is None and all(row.members for row in base.rows):
        return []  # the blocks are the compiler's, so the keyword means something else
    sizes = base.block_sizes if size is None else {size}
    near = {2 * each for each in sizes}
    if base.steps < _MANY_STEPS:
        near |= {each // 2 for each in sizes if each > 1}
    return sorted(near)[-_MAX_GUESSES:]
