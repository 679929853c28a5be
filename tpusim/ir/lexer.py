"""The words of one line of a graph's text: names, numbers, types and lists."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from tpusim.errors import Error, suggest
from tpusim.ir.types import Item, Shape
from tpusim.numerics.formats import FORMATS

MAX_ITEMS = 100_000
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40

_TOKEN = re.compile(r'\s*+(#.*|"(?:[^"\\]++|\\.)*+"|%?[\w.+-]++|\S)', re.ASCII)
_WHOLE = re.compile(r"[-+]?[0-9]+")
_REAL = re.compile(r"[-+]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[-+]?[0-9]++)?|inf|nan)", re.I)
_FORMATS = {fmt.name: fmt for fmt in FORMATS}
_LONGEST_NUMBER = 64


def shown(token: str) -> str:
    """For a message."""
    return ascii(token[:40] + "..." * (len(token) > 40)) if token else "the end of the line"


class Tokens:
    """Taken from left to right. The line ends with an empty token."""

    def __init__(self, line: str) -> None:
        found = (match[1] for match in _TOKEN.finditer(line.strip()))
        self._rest = (token for token in found if token[0] != "#")
        self.next = next(self._rest, "")

    def take(self) -> str:
        token, self.next = self.next, next(self._rest, "")
        return token

    def accept(self, token: str) -> bool:
        if found := self.next == token:
            self.take()
        return found

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                self.fail(shown(token))

    def fail(self, wanted: str) -> NoReturn:
        raise Error(f"expected {wanted}, and found {shown(self.next)}")

    def separated(self, item: Callable[[], Item], end: str) -> tuple[Item, ...]:
        """Items with commas between them, and then `end`."""
        items: list[Item] = []
        while not self.accept(end):
            if items and not self.accept(","):
                self.fail(f"',' or {shown(end)}")
            if len(items) == MAX_ITEMS:
                raise Error(f"a list has at most {MAX_ITEMS:,} items; write a literal in base64")
            items.append(item())
        return tuple(items)

    def listed(self, item: Callable[[], Item]) -> tuple[Item, ...]:
        self.expect("[")
        return self.separated(item, "]")

    def whole(self, least: int = -(2**31), most: int = 2**31 - 1) -> int:
        is_whole = len(self.next) <= _LONGEST_NUMBER and _WHOLE.fullmatch(self.next)
        if not is_whole or not least <= int(self.next) <= most:
            self.fail(f"a whole number from {least} to {most}")
        return int(self.take())

    def wholes(self) -> tuple[int, ...]:
        return self.listed(self.whole)

    def pair(self, item: Callable[[], Item]) -> tuple[Item, ...]:
        if len(items := self.listed(item)) != 2:
            raise Error(f"expected a pair, and found a list of {len(items)}")
        return items

    def real(self) -> float:
        if len(self.next) > _LONGEST_NUMBER or not _REAL.fullmatch(self.next):
            self.fail("a number")
        return float(self.take())

    def truth(self) -> bool:
        if self.next.lower() not in ("true", "false"):
            self.fail("True or False")
        return self.take().lower() == "true"

    def scalar(self) -> Any:
        """A bool, an int or a float, by how it is written."""
        if self.next.lower() in ("true", "false"):
            return self.truth()
        return self.whole() if _WHOLE.fullmatch(self.next) else self.real()

    def is_scalar(self) -> bool:
        return self.next.lower() in ("true", "false") or bool(_REAL.fullmatch(self.next))

    def string(self) -> str:
        try:
            text: str = json.loads(self.next if self.next.startswith('"') else "")
        except ValueError:
            self.fail("text in double quotes")
        self.take()
        return text

    def type(self) -> Shape:
        if self.next not in _FORMATS:
            raise Error(f"unknown format {shown(self.next)}; {suggest(self.next[:40], _FORMATS)}")
        fmt, sizes = _FORMATS[self.take()], self.listed(lambda: self.whole(1))
        if len(sizes) > MAX_RANK or Shape(sizes, fmt).size > MAX_ELEMENTS:
            raise Error(f"an array has at most {MAX_RANK} axes and {MAX_ELEMENTS:,} elements")
        return Shape(sizes, fmt)
