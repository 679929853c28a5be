"""Finds the user's line, for ops to remember and for errors and warnings to start with."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import cache, lru_cache, wraps
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from tpusim.errors import Error, PortabilityWarning
from tpusim.ir.graph import Source

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Finding(NamedTuple):
    """What a portability warning says."""

    problem: str
    source: Source

    def __str__(self) -> str:
        return f"{self.source}: {self.problem}"


SCOPE: ContextVar[str] = ContextVar("scope", default="")

_COLLECTED: ContextVar[list[Finding] | None] = ContextVar("collected", default=None)
_IGNORED: ContextVar[bool] = ContextVar("ignored", default=False)
_NOWHERE = Source("tpusim", 0)
_NOT_USER_CODE = ("tpusim.", "numpy.", "jax._src.", "contextlib.", "inspect.")
_PACKAGE, _STANDARD_LIBRARY = Path(__file__).parents[1], Path(os.__file__).parent
_INSTALLED = ("site-packages", "dist-packages")
_GENERATED = ("<frozen ", "<eval_with_key>")
_TRACERS = ("jax/_src/pallas/", "torch/export/", "torch/_export/")
_PLUMBING = ("numpy/", "jax/_src/", "jaxlib/", "torch/_", "torch/fx/", "torch/utils/")
# What Python and NumPy raise when a function is called wrongly.
_MISUSE = (TypeError, AttributeError, ValueError, LookupError, ArithmeticError)
_warned: dict[Any, Any] = {}  # so that a line in a loop warns once


class _Author(Enum):
    USER = auto()
    LIBRARY = auto()  # of layers or kernels: its line is better than none
    PLUMBING = auto()  # whose lines explain nothing
    TRACER = auto()  # plumbing that calls a program or a kernel's body
    COMMAND_LINE = auto()  # above which nothing is the user's


def cited_frame(frames: Iterable[tuple[str, T]]) -> tuple[str, T] | None:
    """Which frame of a stack an op cites. Each is a path and a line, with the innermost first.

    That is the innermost of the user's own or, if there is none, of a library's. The stack ends
    where tracing began, so an op in a library's kernel cites the kernel's line.
    """
    library = None
    for frame in frames:
        author = _author_of(frame[0])
        if author is _Author.USER:
            return frame
        if author is _Author.LIBRARY:
            library = library or frame
        elif author is _Author.COMMAND_LINE or (author is _Author.TRACER and library):
            break
    return library


@cache
def _author_of(path: str) -> _Author:
    file = Path(path)
    kernels = find_spec("tpusim.kernels")  # which a clone keeps beside the package
    if kernels and kernels.origin and file.is_relative_to(Path(kernels.origin).parent):
        return _Author.LIBRARY
    if file.is_relative_to(_PACKAGE / "cli"):
        return _Author.COMMAND_LINE
    if file.is_relative_to(_PACKAGE):
        return _Author.PLUMBING if file.stem == "module_scopes" else _Author.TRACER
    installed = [at for at, part in enumerate(file.parts) if part in _INSTALLED]
    if not installed:
        is_python = file.is_relative_to(_STANDARD_LIBRARY) or path.startswith(_GENERATED)
        return _Author.PLUMBING if is_python else _Author.USER
    module = "/".join(file.parts[installed[-1] + 1 :])
    if module.startswith(_TRACERS):
        return _Author.TRACER
    return _Author.PLUMBING if module.startswith(_PLUMBING) else _Author.LIBRARY


def is_user_code(frame: FrameType) -> bool:
    """The kernel library counts as the user's."""
    module = frame.f_globals.get("__name__", "") + "."
    return not module.startswith(_NOT_USER_CODE) or module.startswith("tpusim.kernels.")


def user_source() -> Source | None:
    """The running line that an op cites.

    The kernel language asks on behalf of a kernel's grid and blocks, which are inside that kernel.
    """
    asker = sys._getframe(1)
    frames = _stack(asker)
    if asker.f_globals["__name__"].startswith("tpusim.lang."):
        frames = islice((frame for frame in frames if cited_frame([frame])), 1)
    found = cited_frame(frames)
    return Source(found[0], found[1].f_lineno, SCOPE.get()) if found else None


def _stack(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith("<") or is_user_code(frame):  # or a dataclass of ours generated it
            yield path, frame
        frame = frame.f_back


def located(error: Error, source: Source | None) -> Error:
    """Start an error's message with a line, unless it has one."""
    if source and not vars(error).get("cited"):
        error.args, vars(error)["cited"] = (f"{source}: {error}",), True
    return error


def warn(problem: str, source: Source | None = None, category: type[Warning] = UserWarning) -> None:
    """Of something that runs, though perhaps not as its author meant."""
    path, line, _ = source = source or user_source() or _NOWHERE
    text = problem if source is _NOWHERE else f"{source}: {problem}"
    warnings.warn_explicit(text, category, path, line, registry=_warned)


def warn_portability(problem: str, source: Source | None = None) -> None:
    """Of something that a real TPU would refuse, or for which it may give garbage."""
    if (collected := _COLLECTED.get()) is None:
        warn(problem, source, PortabilityWarning)
    else:
        collected.append(Finding(problem, source or user_source() or _NOWHERE))


@contextmanager
def collected_warnings() -> Iterator[list[Finding]]:
    """Portability warnings inside go to this list, and are not shown."""
    token = _COLLECTED.set(found := list[Finding]())
    try:
        yield found
    finally:
        _COLLECTED.reset(token)


@contextmanager
def ignored_warnings() -> Iterator[None]:
    """Nobody will read the portability warnings inside, so costly checks can be skipped."""
    token = _IGNORED.set(True)
    try:
        with collected_warnings():
            yield
    finally:
        _IGNORED.reset(token)


def warnings_are_ignored() -> bool:
    return _IGNORED.get()


class Cached(Protocol[T_co]):
    def __call__(self, *args: object, **keywords: object) -> T_co: ...
    def cache_clear(self) -> None: ...


def cache_with_warnings(maxsize: int) -> Callable[[Callable[..., T]], Cached[T]]:
    """A typed `lru_cache` whose hits repeat the portability warnings of the first call."""

    def decorate(function: Callable[..., T]) -> Cached[T]:
        @lru_cache(maxsize, typed=True)
        def cached(*args: object, **keywords: object) -> tuple[T, list[Finding]]:
            with collected_warnings() as found:
                return function(*args, **keywords), found

        @wraps(function)
        def repeating(*args: object, **keywords: object) -> T:
            result, found = cached(*args, **keywords)
            for finding in found:
                warn_portability(*finding)
            return result

        vars(repeating)["cache_clear"] = cached.cache_clear
        return cast(Cached[T], repeating)

    return decorate


@contextmanager
def located_errors(fallback: Source | None = None) -> Iterator[None]:
    """Whatever misuse of the language happens inside becomes an `Error` with the user's line."""
    try:
        yield
    except (Error, *_MISUSE) as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        lines = [Source(f.f_code.co_filename, line) for f, line in frames if is_user_code(f)]
        source = lines[-1] if lines else fallback or user_source()
        if isinstance(error, Error) and not isinstance(error, AttributeError):
            located(error, source)
            raise
        if type(error) is ValueError and isinstance(error.__cause__, Error):  # NumPy wraps it
            raise located(error.__cause__, source) from None
        # A call that does not suit its function fails in the caller's frame, with one of these.
        if is_user_code(frames[-1][0]) and not isinstance(error, TypeError | AttributeError):
            raise
        raise located(Error(str(error).partition("\n")[0]), source) from error
