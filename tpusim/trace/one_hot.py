"""Lets `np.eye(n)[labels]` trace.

NumPy has no protocol by which an index can take over `array[index]`. So for as long as a program is
being traced, `np.eye` and `np.identity` give it a subclass that does.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np

from tpusim.ir.builder import is_tracing
from tpusim.numerics.formats import HostArray
from tpusim.trace.dispatch import call
from tpusim.trace.tracer import Array

_MAKERS = ("eye", "identity")

_lock = threading.Lock()
_originals: list[dict[str, Callable[..., HostArray]]] = []  # one for each trace in progress


class _Table(np.ndarray[Any, Any]):
    def __getitem__(self, index: Any) -> Any:
        if any(isinstance(x, Array) for x in (index if isinstance(index, tuple) else [index])):
            return call("getitem", self, index)
        return super().__getitem__(index)

    def take(self, indices: Any, *args: Any, **options: Any) -> Any:
        if isinstance(indices, Array):
            return call("take", self, indices, *args, **options)
        return super().take(indices, *args, **options)

    def __array_wrap__(self, array: HostArray, _: object = None, is_scalar: bool = False) -> Any:
        """A subclass would otherwise give an array where NumPy gives a scalar."""
        return array[()] if is_scalar else array.view(_Table)


def _wrapped(factory: Callable[..., HostArray]) -> Callable[..., HostArray]:
    @wraps(factory)
    def make(*args: object, **options: object) -> HostArray:
        made = factory(*args, **options)
        return made.view(_Table) if is_tracing() and type(made) is np.ndarray else made

    return make


@contextmanager
def indexable_tables() -> Iterator[None]:
    with _lock:
        _originals.append(_originals[0] if _originals else {x: getattr(np, x) for x in _MAKERS})
        vars(np).update({name: _wrapped(factory) for name, factory in _originals[0].items()})
    try:
        yield
    finally:
        with _lock:
            originals = _originals.pop()
            if not _originals:
                vars(np).update(originals)
