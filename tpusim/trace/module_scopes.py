"""Gives the ops of Flax NNX's and Equinox's modules their paths, as Flax linen does for its own.

Those modules do not know their names, so while a program is traced, each call of one looks itself
up among its caller's attributes. Neither library is imported here.
"""

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from tpusim.trace.context import setting

_LIBRARIES = ("flax.nnx", "equinox")


@dataclass
class _Paths:
    """Of the modules within others, for one trace."""

    kinds: tuple[type, ...]
    running: list[object] = field(default_factory=list)  # the outermost first
    _inside: dict[int, dict[int, tuple[object, str]]] = field(default_factory=dict)  # by ids

    def is_layer(self, kind: type) -> bool:
        """Equinox's bound methods and transformed functions are modules too."""
        return issubclass(kind, self.kinds) and not kind.__module__.startswith("equinox._")

    def name_of(self, module: object, *within: object) -> str:
        """A copy, such as `scan` makes, has no path, and is named for its class."""
        if self.running:
            return self._path(self.running[-1], module) or type(module).__name__
        # A function, or a method other than `__call__`, has the model among its variables.
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            for owner in frame.f_locals.values():
                is_new = self.is_layer(type(owner)) and all(owner is not x for x in within)
                if is_new and (path := self._path(owner, module)):
                    return f"{self.name_of(owner, module, *within)}/{path}"
        return type(module).__name__

    def _path(self, owner: object, module: object) -> str:
        if id(owner) not in self._inside:
            found = self._inside[id(owner)] = {id(owner): (owner, "")}  # held, so ids stay theirs
            waiting = deque(found.values())
            while waiting:
                parent, path = waiting.popleft()
                for key, child in self._children(parent):
                    if id(child) not in found:
                        found[id(child)] = child, f"{path}.{key}".lstrip(".")
                        waiting.append(found[id(child)])
        return self._inside[id(owner)].get(id(module), (None, ""))[1]

    def _children(self, parent: object) -> Iterable[tuple[object, object]]:
        if isinstance(parent, self.kinds):
            return vars(parent).items()
        if isinstance(parent, list | tuple):
            return enumerate(parent)
        return parent.items() if isinstance(parent, Mapping) else ()


_PATHS: ContextVar[_Paths | None] = ContextVar("module paths", default=None)
_originals: dict[type, Any] = {}  # each class's own `__call__`, while any thread traces
_tracers: list[_Paths] = []
_lock = threading.Lock()


@contextmanager
def module_scopes() -> Iterator[None]:
    kinds = (getattr(sys.modules.get(name), "Module", None) for name in _LIBRARIES)
    paths = _Paths(tuple(filter(None, kinds)))
    with _lock:
        _tracers.append(paths)
        for kind in filter(paths.is_layer, _subclasses(paths.kinds)):
            if kind not in _originals and hasattr(call := vars(kind).get("__call__"), "__get__"):
                _originals[kind] = call
                type.__setattr__(kind, "__call__", _in_scope(call))
    try:
        with setting(_PATHS, paths):
            yield
    finally:
        with _lock:
            _tracers.pop()
            while _originals and not _tracers:
                kind, call = _originals.popitem()
                type.__setattr__(kind, "__call__", call)


def _subclasses(kinds: Iterable[type]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _subclasses(type.__subclasses__(kind))


def _in_scope(original: Any) -> Callable[..., object]:
    @wraps(original, updated=())
    def call(module: object, /, *args: object, **keywords: object) -> object:
        method, paths = original.__get__(module, type(module)), _PATHS.get()
        if paths is None or any(x is module for x in paths.running[-1:]):  # as from `super()`
            return method(*args, **keywords)
        name = paths.name_of(module)
        paths.running.append(module)
        try:
            with sys.modules["jax"].named_scope(name):
                return method(*args, **keywords)
        finally:
            paths.running.pop()

    return call
