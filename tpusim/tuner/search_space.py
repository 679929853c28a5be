"""The values to try for each keyword: the user's, checked, or a default found by tracing.

Nothing here knows a kernel by name. A tile keyword is known by its spelling, and the program
itself says which sizes it takes, which of them change its kernels, and what they need of VMEM.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.io.json_values import to_json
from tpusim.memory.layout import LANES, SUBLANES, ceil_div
from tpusim.tuner.size_probes import Axis, Prober, Sizes, Traced, is_power_of_two, probe_sizes

Space = dict[str, list[Any]]  # the values to try for each name

MAX_VALUES = 100_000  # for one keyword
MAX_DEFAULT_CHOICES = 600

_TILE_KEYWORD = re.compile(r"b[a-z](_\w+)?|t[mnk]|(\w+_)?(block|tile|chunk)(size|_\w+)?", re.I)


def distinct_values(name: str, values: object) -> list[Any]:
    """The values given for `name`, each once. A lone value stands for a list of one."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [values]
    found: dict[object, Any] = {}
    for count, value in enumerate(sorted(values, key=str) if isinstance(values, set) else values):
        if count == MAX_VALUES:
            raise Error(f"{name} has over {MAX_VALUES:,} values; give fewer")
        is_simple = isinstance(to_json(value), int | float) or isinstance(value, str)
        value = to_json(value) if is_simple else value
        found.setdefault((type(value), value) if is_simple else id(value), value)
    if not found:
        raise Error(f"{name} has no values; give at least one")
    # A search takes values that lie side by side to be alike.
    return sorted(found.values()) if {*map(type, found.values())} == {int} else [*found.values()]


def free_keywords(fn: Callable[..., object], inputs: int) -> dict[str, inspect.Parameter]:
    """The parameters that the inputs leave over. Those that take any keyword are under `**`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # written in C, or a partial with a wrong keyword, as tracing will say
        return {}
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {
        "**" if p.kind is p.VAR_KEYWORD else p.name: p
        for p in parameters
        if p not in positional[:inputs] and p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)
    }


def is_tile_keyword(name: str) -> bool:
    return _TILE_KEYWORD.fullmatch(name) is not None


def tile_keywords(fn: Callable[..., object], inputs: int) -> dict[str, inspect.Parameter]:
    """The tile keywords that no `partial` has fixed."""
    fixed = fn.keywords if isinstance(fn, partial) else {}
    return {
        name: p
        for name, p in free_keywords(fn, inputs).items()
        if is_tile_keyword(name) and name not in fixed
        if p.default is None or p.default is p.empty or type(p.default) is int
    }


def default_space(
    tracer: Callable[[Sizes], Traced],
    keywords: Mapping[str, inspect.Parameter],
    shapes: Sequence[tuple[int, ...]],
    chip: Chip,
    budget: int | None,
) -> tuple[Space, Sizes]:
    """The space, and those of the program's own sizes that are known.

    It raises the program's own error if that takes no size at all.
    """
    sizes = _candidates({size for shape in shapes for size in shape}, chip)
    defaults = {name: p.default for name, p in keywords.items() if type(p.default) is int}
    trace = Prober(tracer, defaults)
    base, own = _base(trace, keywords, sizes)
    starts = {name: size for name, size in (defaults | base).items() if size > 0}
    axes = probe_sizes(trace, base, dict.fromkeys(keywords) | starts, sizes, budget)
    axes = [axis for axis in axes if axis.accepted]
    space = {axis.name: [*axis.distinct.values()] for axis in axes}
    floors = {name: min(values[-1] // 16, LANES, chip.mxu_size) for name, values in space.items()}
    usual = base | {name: min(x for x in space[name] if x >= floors[name]) for name in space}
    least = base | {name: values[0] for name, values in space.items()}

    def overflows(axis: Axis, size: int) -> bool:
        """Even while the other tiles are small."""
        if axis.accepted[size].fits:
            return False
        small = least if _overflows(trace(usual)) else usual  # for a small VMEM
        return _overflows(trace(small | {axis.name: size}))

    for axis in axes:
        values = space[axis.name]
        while len(values) > 1 and overflows(axis, values[-1]):
            values.pop()
        if len(space) > 1:
            space[axis.name] = _worth_trying(values, axis.distinct.get(own.digest), chip)
    while math.prod(map(len, space.values())) > MAX_DEFAULT_CHOICES:
        longest = max(space.values(), key=len)
        longest.remove(next((x for x in longest[:-1] if not is_power_of_two(x)), longest[0]))
    return {name: [size] for name, size in base.items()} | space, starts


def _candidates(dimensions: set[int], chip: Chip) -> list[int]:
    """Powers of two, multiples of the MXU, and the sizes that cut a dimension evenly."""
    largest = max(dimensions, default=1)
    sizes = {1 << power for power in range((largest - 1).bit_length() + 1)}
    sizes |= {chip.mxu_size << power for power in range(4) if chip.mxu_size << power < largest}
    for whole in dimensions:
        sizes.add(whole)
        for parts in (2, 3, 4, 5, 6, 8, 12, 16, 32, 64):
            unit = LANES if whole >= parts * LANES else SUBLANES if whole > LANES else 1
            size = ceil_div(whole, parts * unit) * unit
            if whole % size == 0 or (unit == LANES and is_power_of_two(parts)):
                sizes.add(size)
        if whole % LANES:  # then only rows can be cut evenly
            sizes |= {whole // n for n in range(2, 65) if whole % (n * SUBLANES) == 0}
    return sorted(sizes)


def _base(
    trace: Prober, keywords: Mapping[str, inspect.Parameter], sizes: list[int]
) -> tuple[Sizes, Traced]:
    """Keywords with which the program traces: none, if its own defaults will do."""
    needed = [name for name, p in keywords.items() if p.default is p.empty]
    nearest = sorted(sizes, key=lambda size: abs(math.log(size / LANES)))
    for names, size in [(needed, LANES), *((list(keywords), x) for x in nearest)]:
        if traced := trace(base := dict.fromkeys(names, size)):
            return base, traced
    raise trace.problems[0]


def _worth_trying(sizes: list[int], own: int | None, chip: Chip) -> list[int]:
    """Tiny tiles are slow to simulate, and seldom win unless the program's `own` is one."""
    least = max(min(sizes[-1] // 16, LANES, chip.mxu_size), sizes[-1] // 128)
    return [size for size in sizes if size >= min(least, (own or sizes[-1]) // 2)]


def _overflows(traced: Traced | None) -> bool:
    return traced is not None and not traced.fits
