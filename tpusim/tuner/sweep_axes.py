"""A sweep's settings: each combination of shapes, dtype, chip and chip figures."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from tpusim import chips
from tpusim.chips import ChipLike
from tpusim.chips.model import FIGURES, Chip
from tpusim.errors import Error
from tpusim.ir.types import Shape
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import Format, format_of
from tpusim.runtime.compiled import Argument
from tpusim.runtime.timing_inputs import holds_indices, may_affect_timing
from tpusim.tuner.search_space import Space

AXES = ("shapes", "dtype", "chip", *FIGURES)
MAX_SETTINGS = 10_000
_MAX_HASHED_ELEMENTS = 1 << 20  # fixed by the format of a tuning record


Shapes = Sequence[Any]  # an entry of the `shapes` axis: a shape or a file's name for each input


class Inputs(NamedTuple):
    arguments: list[Argument]  # shapes, but for the arrays that may affect timing
    load: Callable[[], list[Argument]] | None  # gives every array, for timing that needs values


@dataclass(frozen=True, eq=False)
class Setting:
    labels: dict[str, object]  # its value on each axis of the sweep
    inputs: Inputs
    chip: Chip

    def identity(self, *, only_chosen: bool = False) -> dict[str, object]:
        """All that its timings depend on. `only_chosen` keeps just the figures the user set."""
        chosen = [name for name in FIGURES if self.chip.sources[name].basis == "user"]
        if "vmem_bytes" in self.labels:  # a record may hold the swept size in place of the limit
            chosen = [name for name in chosen if name != "vmem_limit_bytes"]
        names = chosen if only_chosen else (*FIGURES, "dtypes")
        figures = {name: getattr(self.chip, name) for name in names}
        inputs = list(map(_fingerprint, self.inputs.arguments))
        labels = [[name, value] for name, value in sorted(self.labels.items())]
        return {"inputs": inputs, "chip": self.chip.name, "figures": figures, "labels": labels}


def settings_of(
    axes: Space, chip: ChipLike, inputs_for: Callable[[Shapes | None, Format | None], Inputs]
) -> list[Setting]:
    """`inputs_for` takes an entry of `shapes` and a format, each None if it is not swept."""
    if (count := math.prod(map(len, axes.values()))) > MAX_SETTINGS:
        raise Error(f"the sweep has {count:,} settings; split it into {MAX_SETTINGS:,} or fewer")
    formats: list[Format | None] = [*dict.fromkeys(map(format_of, axes.get("dtype", [])))] or [None]
    figures = {name: values for name, values in axes.items() if name in FIGURES}
    machines = [
        ({"chip": name} if "chip" in axes else {}, base, dict(zip(figures, values, strict=True)))
        for name, base in _named(axes.get("chip", [chip])).items()
        for values in product(*figures.values())
    ]
    changed = [(named | change, chips.chip(base, **change)) for named, base, change in machines]
    settings = {}
    for shapes, fmt in product(axes.get("shapes", [None]), formats):
        inputs, labels = inputs_for(shapes, fmt), dict[str, object]()
        if shapes is not None:
            labels["shapes"] = ",".join(_sizes(x, shapes) for x in inputs.arguments)
        if fmt is not None:
            if all(format_of(x.dtype) is not fmt for x in inputs.arguments):
                raise Error(
                    f"a dtype of {fmt} applies to no input, since each holds indices or names a "
                    "dtype of its own; drop a suffix such as :bf16"
                )
            labels["dtype"] = fmt.name
        for more, machine in changed:
            settings[str(labels | more)] = Setting(labels | more, inputs, machine)
    return list(settings.values())


def array_inputs(arguments: list[Argument], shapes: Shapes | None, fmt: Format | None) -> Inputs:
    """The arguments of a call from Python, with other shapes or another dtype."""
    if shapes is not None:
        if not isinstance(shapes, Sequence) or len(shapes) != len(arguments):
            raise Error(
                f"each entry of shapes needs a shape for each of the {len(arguments)} inputs, such "
                f"as [(512, 768), (768, 256)], not {shapes!r}"
            )
        arguments = list(map(_reshaped, arguments, shapes))
    formats = [format_of(x.dtype) for x in arguments]
    formats = [own if holds_indices(own) else fmt or own for own in formats]
    pairs = list(zip(arguments, formats, strict=True))
    light = [
        _converted(x, own) if may_affect_timing(x.shape, own) else Shape(x.shape, own)
        for x, own in pairs
    ]
    if any(isinstance(x, Shape) for x in arguments):
        return Inputs(light, None)
    return Inputs(light, lambda: [_converted(x, own) for x, own in pairs])


def _converted(argument: Argument, fmt: Format) -> Argument:
    if isinstance(argument, Shape):
        return Shape(argument.shape, fmt)
    return argument if argument.dtype == fmt.dtype else cast(argument, fmt)


def _reshaped(argument: Argument, shape: Shape | Sequence[int]) -> Argument:
    if isinstance(shape, Shape):
        return shape
    wanted = Shape(shape, argument.dtype)
    return argument if wanted.shape == argument.shape else wanted


def _sizes(argument: Argument, entry: Shapes) -> str:
    """An entry that names its own dtypes may differ from another in nothing else."""
    typed = any(isinstance(x, Shape) or (isinstance(x, str) and ":" in x) for x in entry)
    return "x".join(map(str, argument.shape)) + (f":{format_of(argument.dtype)}" if typed else "")


def _named(given: list[ChipLike]) -> dict[str, Chip]:
    named, counts = {}, Counter[str]()
    for chip in dict.fromkeys(map(chips.chip, given)):
        counts[chip.name] += 1
        named[chip.name + (f" #{counts[chip.name]}" if counts[chip.name] > 1 else "")] = chip
    return named


def _fingerprint(argument: Argument) -> str:
    kind = Shape(argument.shape, argument.dtype)
    is_hashed = holds_indices(kind.format) and kind.size <= _MAX_HASHED_ELEMENTS
    if isinstance(argument, Shape) or not is_hashed:
        return repr(kind)
    return f"{kind} {hashlib.sha256(argument.tobytes()).hexdigest()[:16]}"
