"""Reads a text file of bounded size, in any usual encoding."""

import logging
import os
from pathlib import Path

from tpusim.errors import Error, format_bytes

# UnicodeDammit logs a warning for an empty file, which each reader reports in its own words.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def read_text(path: str | Path, max_bytes: int) -> str:
    """A file's text: UTF-8, UTF-16 or UTF-32 with a byte order mark, or Windows-1252."""
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            data = stream.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > max_bytes:
        raise Error(f"{path} is larger than the limit of {format_bytes(max_bytes)}; shorten it")
    from bs4 import UnicodeDammit  # slow to import

    # Any bytes decode as Latin-1, so listing it stops the library from guessing at others.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"])
    text = decoded.unicode_markup
    if text is None or "\0" in text or (text and decoded.original_encoding == "latin-1"):
        raise Error(f"{path} is not text in a known encoding; unpack it, or save it as UTF-8 text")
    return text
