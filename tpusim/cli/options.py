"""The options that several commands share, and those that take a list, as `NAME=A,B`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tpusim.cli.program_loader import parse_settings
from tpusim.errors import Error

Precision = Annotated[
    str, Option(metavar="default|high|highest", help="1, 3 or 6 passes for f32 operands.")
]
Engine = Annotated[str, Option(metavar="fast|stepped", help="Stepped simulates every clock.")]
Strict = Annotated[bool, Option("--strict", help="Make an error of what a real TPU would refuse.")]
Fuse = Annotated[
    str | None,
    Option(metavar="xla|full", help="Fuse as XLA would, or all that we can; JAX gets xla."),
]
Donate = Annotated[
    list[str] | None,
    Option(metavar="0,2", help="Inputs, counted from 0, whose HBM may be used for results."),
]
Topology = Annotated[
    str | None,
    Option(metavar="2x4", help="Run a sharded program on a slice: its shape, or its chips."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a plot: .png or .svg.")]

Space = dict[str, list[object]]  # the values to try for each name

_BYTES = {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def file_option(description: str) -> object:
    return Option(metavar="FILE", help=description)


def graph_options(
    fuse: str | None, donate: Sequence[str] | None, no_fuse: bool = False
) -> dict[str, Any]:
    """The run's options for `--fuse`, `--donate` and `--no-fuse`."""
    if fuse not in (None, "xla", "full"):
        raise Error(f"--fuse takes xla or full, not {fuse!r}; --no-fuse turns fusion off")
    if fuse and no_fuse:
        raise Error("--fuse and --no-fuse exclude each other; leave one out")
    positions = split_values("--donate", donate)
    for text in (x for x in positions if not re.fullmatch(r"[0-9]{1,9}", x)):
        raise Error(f"--donate takes the positions of inputs, as in --donate 0,2, not {text!r}")
    return {"fuse": fuse or not no_fuse, "donate": tuple(map(int, positions))}


def parse_spaces(flag: str, texts: list[str]) -> Space:
    from tpusim.tuner.search_space import distinct_values

    found: Space = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        if not name or not values:
            raise Error(f"{flag} takes a name, =, and values with commas between, not {text!r}")
        found.setdefault(name, []).extend(map(_value, split_values(flag, [values])))
    return {name: distinct_values(name, values) for name, values in found.items()}


def swept_space(texts: list[str] | None) -> Space:
    """The values of each `--sweep`, by keyword. A name may be spelled as its option is."""
    named = (text.partition("=") for text in texts or [])
    keyed = [name.lstrip("-").replace("-", "_") + sign + rest for name, sign, rest in named]
    return parse_spaces("--sweep", keyed)


def _value(text: str) -> object:
    if size := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([kmg]ib)", text.lower()):
        return int(float(size[1]) * _BYTES[size[2]])
    return parse_settings([f"value={text}"])["value"]


def split_values(flag: str, texts: Sequence[str] | None) -> list[str]:
    """A file's name may hold a comma."""
    parts = [
        part.strip()
        for text in texts or []
        for part in ([text] if os.path.isfile(text) else text.split(","))
    ]
    if not all(parts):
        raise Error(f"{flag} has an empty value; put one comma between values, and no space")
    return parts
