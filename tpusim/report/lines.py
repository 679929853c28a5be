"""Labelled lines of text, as the terminal's reports lay them out."""

import textwrap
from collections.abc import Iterable

WIDTH, LABEL_WIDTH = 80, 13
TOGETHER = "\N{NO-BREAK SPACE}"  # a space at which no line breaks


def labelled(label: str, text: str) -> list[str]:
    first, indent = label.ljust(LABEL_WIDTH), " " * LABEL_WIDTH
    lines = textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=indent)
    return [line.replace(TOGETHER, " ") for line in lines]


def listed(items: Iterable[str]) -> str:
    return ", ".join(item.replace(" ", TOGETHER) for item in items)
