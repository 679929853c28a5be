"""Reads a text file of bounded size, in any usual encoding."""

import codecs
import os
from pathlib import Path

from tpusim.errors import Error, format_bytes


def read_text(path: str | Path, most_bytes: int) -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32 with a byte order mark, or Windows-1252."""
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            data = stream.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > most_bytes:
        raise Error(f"{path} is larger than the limit of {format_bytes(most_bytes)}; shorten it")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise Error(f"{path} is not text in a known encoding; unpack it, or save it as UTF-8 text")
