"""What the reports share in plain text: layout, units and labels."""

import math
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from tpusim.io.json_values import to_json

Record = Mapping[str, Any]  # a result's `to_dict()`, or a part of it

WIDTH, LABEL_WIDTH = 80, 13
TOGETHER = "\N{NO-BREAK SPACE}"  # a space at which no line breaks

_BAR_WIDTH = 16
_EIGHTHS = " ▏▎▍▌▋▊▉"
_MAX_NAME_CHARACTERS = 48
_MAX_RANGES = 8


def labelled(label: str, text: str) -> list[str]:
    first, indent = label.ljust(LABEL_WIDTH), " " * LABEL_WIDTH
    lines = textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=indent)
    return [line.replace(TOGETHER, " ") for line in lines]


def listed(items: Iterable[str]) -> str:
    return ", ".join(item.replace(" ", TOGETHER) for item in items)


def column_widths(rows: Iterable[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def aligned(rows: Sequence[Sequence[str]], name_width: int | None = None) -> list[str]:
    """Right-aligned columns. `name_width` left-aligns the first, and is its least width."""
    first, *widths = column_widths(rows)
    spec = f">{first}" if name_width is None else f"<{max(first, name_width)}"
    return ["  ".join([f"{name:{spec}}", *map(str.rjust, rest, widths)]) for name, *rest in rows]


def shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME_CHARACTERS else f"{name[: _MAX_NAME_CHARACTERS - 3]}..."


def elided(path: str, width: int) -> str:
    """Printable, and without its start if it is too long, since a path's end says the most."""
    path = printable(path)
    if len(path) <= width:
        return path
    end = path[len(path) - max(width - 3, 1) :]
    whole_parts = re.search(r"(?<=[./])[^./].*", end.partition(": ")[0])
    return f"...{end[whole_parts.start() :] if whole_parts else end}"


def title(run: Record) -> str:
    """A stored result may have only its kernels' names."""
    kernels = dict.fromkeys(kernel["name"] for kernel in run.get("kernels", ()))
    return printable(run.get("name") or shortened(", ".join(kernels)) or "A program")


def machine(run: Record) -> str:
    """Such as `v5e`, or `v5e 2x4`."""
    return f"{run['chip']} {run.get('topology', '')}".rstrip()


def can_print_bars() -> bool:
    return (getattr(sys.stdout, "encoding", None) or "utf-8").lower().startswith("utf")


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, break_on_hyphens=False)


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def text_bar(share: float, ascii_only: bool) -> str:
    if ascii_only:
        return ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH)
    whole, eighths = divmod(round(share * _BAR_WIDTH * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths].strip()).ljust(_BAR_WIDTH)


def scaled(value: float, units: tuple[str, ...]) -> str:
    """Four figures of `value`, given in the first of `units`, each 1000 times the one before."""
    value = float(f"{value:.4g}")
    step = min(int(math.log10(max(value, 1))) // 3, len(units) - 1)
    return f"{value / 1000**step:g} {units[step]}"


def number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds_text(seconds: float) -> str:
    return scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def joules_text(joules: float) -> str:
    return scaled(float(f"{joules * 1e12:.2g}"), ("pJ", "nJ", "uJ", "mJ", "J", "kJ"))


def assignments(values: Mapping[str, object]) -> str:
    """Such as `bm=256 bk=512`."""
    return " ".join(f"{name}={label(value)}" for name, value in values.items())


def label(value: object) -> str:
    is_round = isinstance(value, float) and float(f"{value:g}") == value
    return f"{value:g}" if is_round else str(to_json(value))


def chips_text(chips: Iterable[int]) -> str:
    """Such as `chip 3`, or `chips 0, 2 and 4-7`."""
    ranges = []
    for _, pairs in groupby(enumerate(sorted(chips)), lambda pair: pair[1] - pair[0]):
        run = [str(chip) for _, chip in pairs]
        ranges += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    *others, last = ranges if len(ranges) <= _MAX_RANGES else [*ranges[:_MAX_RANGES], "more"]
    return (
        f"chips {', '.join(others)} and {last}" if others else f"chip{'s' * ('-' in last)} {last}"
    )
