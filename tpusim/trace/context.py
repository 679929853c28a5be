"""What a program is being traced for, and how to set such context for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from tpusim.chips import Chip
from tpusim.ici.topology import Slice

Setting = TypeVar("Setting")


class Target(NamedTuple):
    chip: Chip
    cores: int  # that the run may use


TARGET: ContextVar[Target] = ContextVar("target")
SLICE: ContextVar[Slice | None] = ContextVar("slice", default=None)  # of a run with a topology
# While code for one chip is traced, as in a `shard_map`: the sizes of its mesh's axes, in order.
MESH_AXES: ContextVar[Mapping[str, int]] = ContextVar("mesh_axes")


@contextmanager
def setting(variable: ContextVar[Setting], value: Setting) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
