"""The errors that a user can cause, and the wording that they share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base of every error that a user can cause. The message names the cause and the fix."""


class CheckFailed(Error):
    """A program's own check of its results did not hold."""


class PortabilityWarning(UserWarning):
    """This runs here, but a real TPU would refuse it or may give garbage."""


@contextmanager
def prefixing_errors(origin: object) -> Iterator[None]:
    """Start any error's message with its origin, such as the file at fault."""
    try:
        yield
    except Error as error:
        raise Error(f"{origin}: {error}") from None


def suggest(name: str, known: Iterable[str], most: int = 12) -> str:
    """The end of a message about an unknown name: the nearest known one, and the choices."""
    choices = list(known)
    listed = ", ".join(choices[:most])
    if len(choices) > most:
        listed += f", ... ({len(choices)} in all)"
    nearest = difflib.get_close_matches(name, choices, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}? Choose from {listed}"
    return f"choose from {listed}" if choices else "there are none"


def format_bytes(count: float) -> str:
    """A size in binary units, such as `18.36 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.2f}".rstrip("0").rstrip(".") + f" {unit}"
