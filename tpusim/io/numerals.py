"""Numbers as spreadsheets write them: with a decimal comma, or with groups of thousands."""

import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal

from tpusim.errors import Error

_MAX_CHARACTERS = 100
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)  # 1,234 or 1.234
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group} '_]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}


def is_number(text: str) -> bool:
    """Whether the text is a number, with either decimal mark."""
    return bool(_marks_that_fit(text))


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The decimal mark of a file: "" if nothing shows it but a point is usual, None if in doubt."""
    fitting = (_marks_that_fit(cell) for cell in cells if "." in cell or "," in cell)
    shown = {marks[0] for marks in fitting if len(marks) == 1}
    if len(shown) == 1:
        return shown.pop()
    return None if shown or separator == ";" else ""


def parse_number(text: str, file_mark: Callable[[], str | None], whole: bool) -> float:
    """A finite number, or an exact integer if `whole`. `file_mark` settles the likes of 1,234."""
    if len(text) < 16 and text.isascii() and text.isdigit():
        return int(text)
    marks = _marks_that_fit(text)
    if not marks:
        raise Error(f"{text[:40]!r} is not a number; write one like 12 or 0.5")
    mark = marks[0]
    if _EITHER_WAY.fullmatch(text):
        shown = file_mark()
        if shown:
            mark = shown
        elif shown is None or "," in text:
            digits, fraction = re.sub("[.,]", "", text), text.replace(",", ".")
            raise Error(f"{text!r} is ambiguous; write {digits}, or {fraction}0 for a fraction")
    plain = re.sub(rf"[^\deE+\-{mark}]", "", text.replace("\N{MINUS SIGN}", "-")).replace(",", ".")
    if not math.isfinite(value := float(plain)):
        raise Error(f"{text} is too large to hold; give a smaller number")
    if not whole:
        return value
    exact = Decimal(plain)
    if exact != int(exact):
        raise Error(f"{text} is a fraction; give a whole number")
    return int(exact)


def _marks_that_fit(text: str) -> list[str]:
    if len(text) > _MAX_CHARACTERS:
        return []
    text = text.replace("\N{MINUS SIGN}", "-")
    return [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
