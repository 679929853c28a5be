"""Dates as logs and spreadsheets write them. One with no zone is in UTC.

The accepted formats are listed here because dateutil's parser would guess at the order of day and
month, fill in missing parts from today's date, and ignore a zone that it does not know.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from tpusim.errors import Error

_YEAR_FIRST = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})(?!\d)")
_DAYS = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d %Y", "%B %d %Y")
_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p")
_FIX = "write it like 2025-01-31 14:05:00"


def is_day_first(texts: Iterable[str]) -> bool | None:
    """Whether 01/02/2025 is in February, if the other dates of its file tell."""
    orders = {
        int(found[1]) > 12
        for text in texts
        if (found := _YEAR_LAST.match(text)) and max(int(found[1]), int(found[3])) > 12
    }
    return orders.pop() if len(orders) == 1 else None


def date_seconds(text: str, day_first: bool | None) -> float:
    """Seconds since 1970. `day_first` is what `is_day_first` says of the file."""
    rest, days = text.removesuffix(" UTC").replace(",", ""), list(_DAYS)
    if _YEAR_FIRST.match(text):
        with suppress(ValueError):
            return _seconds(datetime.fromisoformat(text.removesuffix(" UTC").replace("/", "-")))
        rest, days = rest.replace("/", "-"), ["%Y-%m-%d"]
    elif found := _YEAR_LAST.match(text):
        mark = found[2]
        if day_first is None and mark != ".":
            raise Error(f"the file's dates do not tell day from month in {text[:40]!r}; {_FIX}")
        days = [mark.join(("%m", "%d", "%Y") if day_first is False else ("%d", "%m", "%Y"))]
    for day in days:
        for clock in _CLOCKS:
            with suppress(ValueError):
                return _seconds(datetime.strptime(rest, day + clock))
    raise Error(f"{text[:40]!r} is no clear date; {_FIX}")


def _seconds(date: datetime) -> float:
    return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
