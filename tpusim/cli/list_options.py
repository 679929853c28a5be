"""Options that take several values, as `NAME=A,B`."""

import os
import re
from collections.abc import Sequence

from tpusim.cli.program_loader import parse_settings
from tpusim.errors import Error

_BYTES = {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def parse_spaces(flag: str, texts: list[str]) -> dict[str, list[object]]:
    from tpusim.tuner.search_space import distinct_values

    found: dict[str, list[object]] = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        if not name or not values:
            raise Error(f"{flag} takes a name, =, and values with commas between, not {text!r}")
        found.setdefault(name, []).extend(map(_value, split_values(flag, [values])))
    return {name: distinct_values(name, values) for name, values in found.items()}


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
