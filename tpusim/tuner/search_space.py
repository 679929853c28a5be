"""The values to try for each keyword: the user's, checked, or a default found by tracing.

Nothing here knows a kernel by name. A tile keyword is known by its spelling, and the program
itself says which sizes it takes, which of them change its kernels, and what they need of VMEM.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tpusim.chips import Chip
from tpusim.compiler.vliw.symbols import plan_buffers
from tpusim.errors import Error
from tpusim.io.json_values import to_json
from tpusim.ir import Kernel
from tpusim.memory.layout import LANES, SUBLANES, ceil_div
from tpusim.tuner.trials import Params

Space = dict[str, list[Any]]  # the values to try for each name

MAX_VALUES = 100_000  # for one keyword
MAX_DEFAULT_CHOICES = 600

_TILE_KEYWORD = re.compile(r"b[a-z](_\w+)?|t[mnk]|(\w+_)?(block|tile|chunk)(size|_\w+)?", re.I)
_MAX_PADDING = 1.03  # worth paying for a size that is no power of two


class Traced(NamedTuple):
    kernels: list[Kernel]
    digest: str


Tracer = Callable[[Params], Traced]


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


def tile_keywords(fn: Callable[..., object], inputs: int) -> dict[str, bool]:
    """The tile keywords that no `partial` has fixed, and whether each needs a value."""
    fixed = fn.keywords if isinstance(fn, partial) else {}
    return {
        name: p.default is p.empty
        for name, p in free_keywords(fn, inputs).items()
        if _TILE_KEYWORD.fullmatch(name) and name not in fixed
        if p.default is None or p.default is p.empty or type(p.default) is int
    }


def default_space(
    trace: Tracer, keywords: dict[str, bool], shapes: Sequence[tuple[int, ...]], chip: Chip
) -> Space:
    """Raises the program's own error if it takes no size at all."""
    sizes = _candidates({size for shape in shapes for size in shape}, chip)
    base = _base(trace, keywords, sizes)
    accepted = {name: _accepted_sizes(trace, name, base, keywords, sizes) for name in keywords}
    space, own = {name: [*found.values()] for name, found in accepted.items() if found}, trace(base)
    floors = {name: min(values[-1] // 16, LANES, chip.mxu_size) for name, values in space.items()}
    small = base | {name: min(x for x in space[name] if x >= floors[name]) for name in space}
    if _overflows(_try_trace(trace, small), chip):  # a small VMEM
        small = base | {name: values[0] for name, values in space.items()}
    for name, values in space.items():
        while len(values) > 1 and _overflows(_try_trace(trace, small | {name: values[-1]}), chip):
            values.pop()
        if len(space) > 1:
            space[name] = _worth_trying(values, accepted[name].get(own.digest), chip)
    while math.prod(map(len, space.values())) > MAX_DEFAULT_CHOICES:
        longest = max(space.values(), key=len)
        longest.remove(next((x for x in longest[:-1] if not _is_power_of_two(x)), longest[0]))
    return {name: [size] for name, size in base.items()} | space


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
            if whole % size == 0 or (unit == LANES and _is_power_of_two(parts)):
                sizes.add(size)
        if whole % LANES:  # then only rows can be cut evenly
            sizes |= {whole // n for n in range(2, 65) if whole % (n * SUBLANES) == 0}
    return sorted(sizes)


def _base(trace: Tracer, keywords: dict[str, bool], sizes: list[int]) -> Params:
    """Keywords with which the program traces: none, if its own defaults will do."""
    needed = [name for name in keywords if keywords[name]]
    nearest = sorted(sizes, key=lambda size: abs(math.log(size / LANES)))
    problems = []
    for names, size in [(needed, LANES), *((list(keywords), x) for x in nearest)]:
        base: Params = dict.fromkeys(names, size)
        try:
            trace(base)
            return base
        except Exception as problem:
            problems.append(problem)
    raise problems[0]


def _accepted_sizes(
    trace: Tracer, name: str, base: Params, keywords: Iterable[str], sizes: list[int]
) -> dict[str, int]:
    """The smallest size that gives each distinct kernel, by the kernel's digest."""
    accepted: dict[str, int] = {}
    for size in sizes:
        # One keyword may have to divide another, so a size gets a second try with all alike.
        traced = _try_trace(trace, base | {name: size})
        traced = traced or _try_trace(trace, dict.fromkeys(keywords, size), name)
        if traced and _tiles_well(traced.kernels, size):
            accepted.setdefault(traced.digest, size)
    return accepted


def _worth_trying(sizes: list[int], own: int | None, chip: Chip) -> list[int]:
    """Tiny tiles are slow to simulate, and seldom win unless the program's `own` is one."""
    least = max(min(sizes[-1] // 16, LANES, chip.mxu_size), sizes[-1] // 128)
    return [size for size in sizes if size >= min(least, (own or sizes[-1]) // 2)]


def _try_trace(trace: Tracer, params: Params, name: str | None = None) -> Traced | None:
    """Given `name`, a size that the program cuts down to a smaller one does not count."""
    try:
        traced = trace(params)
    except Exception:  # a kernel refuses a size with an assert as often as with an Error
        return None
    if name and not any(params[name] in x.block_sizes for k in traced.kernels for x in k.operands):
        return None
    return traced


def _tiles_well(kernels: list[Kernel], size: int) -> bool:
    for kernel in kernels:
        for operand in kernel.operands:
            for whole, block in zip(operand.array.type.shape, operand.block_sizes, strict=True):
                if block != size or whole % size == 0:
                    continue
                blocks = ceil_div(whole, size)
                # A grid of `whole // size` drops the tail, and would win by doing less.
                if blocks not in kernel.grid and blocks - 1 in kernel.grid:
                    return False
                if not _is_power_of_two(size) and blocks * size > _MAX_PADDING * whole:
                    return False
    return True


def _overflows(traced: Traced | None, chip: Chip) -> bool:
    return traced is not None and any(
        plan_buffers(kernel).used_bytes > (kernel.vmem_limit_bytes or chip.vmem_limit_bytes)
        for kernel in traced.kernels
    )


def _is_power_of_two(size: int) -> bool:
    return size.bit_count() == 1
