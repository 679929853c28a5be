"""What a program is being traced for, and how to set such context for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from tpusim.chips import Chip

Setting = TypeVar("Setting")


class Target(NamedTuple):
    chip: Chip
    cores: int  # that the run may use


TARGET: ContextVar[Target] = ContextVar("target")


@contextmanager
def setting(variable: ContextVar[Setting], value: Setting) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
