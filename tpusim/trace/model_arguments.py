"""Which of a program's arguments are the parameters of a model that was passed to it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tpusim.ir import Value
from tpusim.trace.context import setting

_OBSERVERS: ContextVar[tuple[set[Value], ...]] = ContextVar("model arguments", default=())


@contextmanager
def model_arguments() -> Iterator[set[Value]]:
    """Gathers those that importers report while a program is traced."""
    found: set[Value] = set()
    with setting(_OBSERVERS, (*_OBSERVERS.get(), found)):
        yield found


def report_model_arguments(find: Callable[[], Iterable[Value]]) -> None:
    """`find` is called only if someone is gathering them."""
    for found in _OBSERVERS.get():
        found.update(find())
