"""The numbers and switches of a `config.json`, which may be written as strings."""

import math
from collections.abc import Mapping

from tpusim.errors import Error

MAX_SIZE = 2**24


def size_in(
    config: Mapping[str, object], key: str, default: int | None = None, least: int = 1
) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise Error(f"the config has no {key}; add it")
    digits = str(value).strip().removesuffix(".0")
    if not (len(digits) < 10 and digits.isdecimal() and least <= int(digits) <= MAX_SIZE):
        raise Error(f"{key} is {value!r:.40}; give a whole number from {least} to {MAX_SIZE:,}")
    return int(digits)


def flag_in(config: Mapping[str, object], key: str, default: bool) -> bool:
    word = str(default if config.get(key) is None else config[key]).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise Error(f"{key} is {config[key]!r:.40}; give true or false")
    return word in ("true", "1")


def cap_in(config: Mapping[str, object], key: str) -> float | None:
    """A soft cap, or None if there is none."""
    if (value := config.get(key)) is None:
        return None
    try:
        cap = float(str(value))
    except ValueError:
        cap = math.nan
    if not 0 < cap < math.inf:
        raise Error(f"{key} is {value!r:.40}; give a positive number, or null")
    return cap
