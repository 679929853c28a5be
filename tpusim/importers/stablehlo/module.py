"""A StableHLO module as plain data, which needs no MLIR to walk or to send to another process."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tpusim.errors import Error
from tpusim.ir import Source
from tpusim.numerics.formats import Format


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    format: Format

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape


Type: TypeAlias = Tensor | list["Type"] | None  # a list for a tuple, and `None` for a token


@dataclass(frozen=True, eq=False)
class Variable:
    type: Type
    sharding: str = ""  # as `sharding_attributes` gives it

    @property
    def tensor(self) -> Tensor:
        if not isinstance(self.type, Tensor):
            raise Error("a tensor is needed here, not a tuple or a token")
        return self.type


@dataclass(frozen=True)
class Operation:
    name: str  # without "stablehlo."; a custom call's is "@" and its target
    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]
    attributes: dict[str, Any]
    blocks: tuple[Block, ...]  # its regions, or the function that it calls
    source: Source

    @property
    def type(self) -> Tensor:
        return self.results[0].tensor


@dataclass(frozen=True)
class Devices:
    """Those that a module is for."""

    replicas: int = 1
    partitions: int = 1
    tilings: tuple[str, ...] = ()  # all its shardings in HLO's form, which together imply a mesh

    @property
    def count(self) -> int:
        return self.replicas * self.partitions


@dataclass(frozen=True, eq=False)
class Block:
    parameters: tuple[Variable, ...]
    operations: tuple[Operation, ...]
    results: tuple[Variable, ...]
    size: int  # its operations, with those of the regions and the functions under them
    donated: frozenset[Variable] = frozenset()  # the parameters whose memory it may reuse
    result_shardings: tuple[str, ...] = ()  # of a function
    devices: Devices = Devices()  # of the main function


def tensors(kind: Type) -> Iterator[Tensor]:
    """The tensors of a type, in order."""
    if isinstance(kind, list):
        for part in kind:
            yield from tensors(part)
    elif kind is not None:
        yield kind
