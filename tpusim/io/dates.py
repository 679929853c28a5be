"""Dates as logs and spreadsheets write them. One with no zone is in UTC."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from dateutil import parser

from tpusim.errors import Error

_MAX_CHARACTERS = 100  # dateutil takes quadratic time
_FIX = "write it like 2025-01-31 14:05:00"


class _Strict(parser.parserinfo):  # type: ignore[misc]
    """Stops dateutil from filling in parts of a date from today's, or guessing at a zone."""

    JUMP = (" ", ",", "utc")  # the only tokens that it may skip
    HMS = UTCZONE = ()  # if it knew the zone UTC, it would put UTC+1 an hour behind, as POSIX does

    def validate(self, res: Any) -> bool:
        is_utc = res.tzname in ("UTC", "GMT", "Z") and not res.tzoffset
        return bool(res.century_specified and res.month and res.day and (is_utc or not res.tzname))


_STRICT = _Strict()


def is_day_first(texts: Iterable[str]) -> bool | None:
    """Whether 01/02/2025 is in February, if the other dates of its file tell."""
    orders = {pair[0] > 12 for pair in map(_leading_pair, texts) if pair and max(pair) > 12}
    return orders.pop() if len(orders) == 1 else None


def date_seconds(text: str, day_first: bool | None) -> float:
    """Seconds since 1970. `day_first` is what `is_day_first` says of the file."""
    pair = _leading_pair(text)
    if pair and day_first is None and "." not in text[:3]:  # 01.02.2025 is day-first by custom
        raise Error(f"the file's dates do not tell day from month in {text[:40]!r}; {_FIX}")
    day_first = bool(pair) and day_first is not False
    # After 2025-01-31, logs put all kinds of marks before the time.
    is_iso = set(text[4:8:3]) <= set("-/") and not text[10:11].isdigit()
    spaced = f"{text[:10].replace('/', '-')} {text[11:]}" if is_iso else text
    spaced = re.sub(r"(?<= \d\d:\d\d:\d\d):", ".", spaced)  # some put a colon before milliseconds
    if len(text) <= _MAX_CHARACTERS:
        with suppress(ValueError, ArithmeticError):
            date = parser.parse(spaced, _STRICT, dayfirst=day_first, tzinfos=lambda _, s: s or 0)
            # `dayfirst` is only a hint, so check that the order was not guessed.
            in_order = pair == ([date.day, date.month] if day_first else [date.month, date.day])
            names_month = _STRICT.MONTHS[date.month - 1][0].lower() in text.lower()
            if in_order or names_month or text.startswith(f"{date.year:04}"):
                return float(date.timestamp())
    raise Error(f"{text[:40]!r} is no clear date; {_FIX}")


def _leading_pair(text: str) -> list[int]:
    """The 1 and the 2 of 01/02/2025. Empty if the year comes first, or the month is a word."""
    fields = text[:6].replace("-", "/").replace(".", "/").split("/")[:-1]
    return list(map(int, fields)) if len(fields) == 2 and all(map(str.isdecimal, fields)) else []
