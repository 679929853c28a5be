"""Reads a text file of bounded size, in any usual encoding."""

import os
from pathlib import Path

from tpusim.errors import Error, format_bytes

# Any bytes decode as Latin-1, so trying it last stops UnicodeDammit from guessing at binary data.
_NOT_TEXT = "latin-1"
# UnicodeDammit takes a file with no characters for one that it could not decode.
_EMPTY = {b"", *("\ufeff".encode(f"utf-{form}") for form in ("8", "16le", "16be", "32le", "32be"))}


def read_text(path: str | Path, most_bytes: int) -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32 with a byte order mark, or Windows-1252."""
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            data = stream.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > most_bytes:
        raise Error(f"{path} is larger than the limit of {format_bytes(most_bytes)}; shorten it")
    if data in _EMPTY:
        return ""
    from bs4 import UnicodeDammit  # slow to import

    decoded = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", _NOT_TEXT])
    text = decoded.unicode_markup
    if text is None or decoded.original_encoding == _NOT_TEXT or "\0" in text:
        raise Error(f"{path} is not text in a known encoding; unpack it, or save it as UTF-8 text")
    return text
