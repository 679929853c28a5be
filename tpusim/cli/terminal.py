"""Writing to whatever stdout and stderr turn out to be: a terminal, a file, a closed pipe."""

import json
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, TextIO

from tpusim.errors import Error

if TYPE_CHECKING:
    from rich.console import RenderableType

STATUS_INTERVAL_SECONDS = 1.0
FIRST_RUN_NOTE = "(a first run takes some seconds to compile with Numba)"

_ERASE_LINE = "\r\x1b[K"
_IN_ASCII = str.maketrans({"─": "-", "×": "x"})


def show(text: str) -> None:
    """Print a result. A reader that has left, like `head`, is no error."""
    try:
        _write(sys.stdout, f"{text}\n")
    except BrokenPipeError:
        pass
    except OSError as error:
        raise Error(f"cannot write the report: {error.strerror}") from None


def show_json(data: object) -> None:
    show(json.dumps(_without_nan(data), indent=2, allow_nan=False))


def rendered(view: "RenderableType") -> str:
    """A rich view as text, in the width and the characters that stdout has."""
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(view)
    text = "\n".join(line.rstrip() for line in capture.get().splitlines())
    return text if shows_unicode() else text.translate(_IN_ASCII)


def show_error(text: str) -> None:
    """Print an error or a warning."""
    with suppress(OSError):
        _write(sys.stderr, f"{text}\n")


def shows_unicode() -> bool:
    # In the C locale Python writes UTF-8 all the same, by its own choice and not the terminal's.
    locale = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_CTYPE", "LANG"))), None)
    return locale not in ("C", "POSIX") and _encoding(sys.stdout).lower().startswith("utf")


@contextmanager
def status(text: str) -> Iterator[None]:
    """On a terminal, count the seconds of slow work on a line that is erased afterwards."""
    stream, done = sys.stderr, threading.Event()
    if not (stream and stream.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return

    def tick() -> None:
        with suppress(OSError):
            for ticks in count(1):
                if done.wait(STATUS_INTERVAL_SECONDS):
                    break
                # A line that wraps could not be erased.
                columns = os.get_terminal_size(stream.fileno()).columns or 80
                line = f"{ticks * STATUS_INTERVAL_SECONDS:.0f} s: {text}"[: columns - 1]
                _write(stream, _ERASE_LINE + line)
            if ticks > 1:
                _write(stream, _ERASE_LINE)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _encoding(stream: TextIO | None) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed before Python started
        return
    encoding = _encoding(stream)
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python flushes once more as it exits, and would complain of what is left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _without_nan(data: object) -> object:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(data, dict):
        return {key: _without_nan(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_without_nan(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
