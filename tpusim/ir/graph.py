"""What programs are made of: values, refs, ops, regions and kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from tpusim.ir.types import Shape
from tpusim.memory import windows


class Source(NamedTuple):
    """The line of the user's code that traced an op."""

    path: str
    line: int
    scope: str = ""  # the `named_scope`s around it, joined by slashes

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.line}"


class IndexingSource(Source):
    """A line that indexes as NumPy does, where an index out of bounds is a mistake to report."""


class Space(IntEnum):
    HBM = windows.HBM
    VMEM = windows.VMEM
    SMEM = windows.SMEM
    CMEM = windows.CMEM
    SEMAPHORE = windows.SEMAPHORE
    DMA_SEMAPHORE = windows.DMA_SEMAPHORE


@dataclass(eq=False)
class Value:
    """A scalar, which the scalar unit holds, or a block, which lives in vregs."""

    type: Shape
    constant: int | None = None  # its word, where that is known

    @property
    def is_scalar(self) -> bool:
        return not self.type.shape


@dataclass(frozen=True, eq=False)
class Buffer:
    """A named piece of memory."""

    name: str
    type: Shape
    space: Space
    role: str  # as messages name it: input, output, scratch or temporary


@dataclass(frozen=True)
class Window:
    """A box within a buffer. Dimensions that are not `kept` have size 1 and are dropped."""

    buffer: Buffer
    starts: tuple[Value, ...]
    sizes: tuple[int, ...]
    kept: tuple[int, ...]

    @property
    def type(self) -> Shape:
        return Shape([self.sizes[axis] for axis in self.kept], self.buffer.type.format)


@dataclass(eq=False)
class Op:
    name: str
    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    windows: tuple[Window, ...] = ()
    regions: tuple[Region, ...] = ()
    source: Source | None = None

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def uses(self) -> tuple[Value, ...]:
        return (*self.operands, *(start for window in self.windows for start in window.starts))

    @property
    def reads(self) -> Iterator[Value]:
        """What it uses, and all that its regions use or give."""
        yield from self.uses
        for region in self.regions:
            yield from region.results
            for op in region.ops:
                yield from op.reads

    def rename(self, values: Mapping[Value, Value]) -> None:
        """Use other values in place of some that it uses."""
        self.operands = tuple(values.get(value, value) for value in self.operands)
        self.windows = tuple(
            Window(w.buffer, tuple(values.get(start, start) for start in w.starts), w.sizes, w.kept)
            for w in self.windows
        )


@dataclass(eq=False)
class Region:
    """Ops in order, as a function from `parameters` to `results`."""

    parameters: tuple[Value, ...]
    ops: list[Op] = field(default_factory=list)
    results: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(frozen=True, eq=False)
class Operand:
    """An input or output of a kernel: an array in HBM, seen one block at a time."""

    array: Buffer
    block: Buffer  # what the body reads or writes; the array itself, if that stays in HBM
    block_sizes: tuple[int, ...]  # along each of the array's dimensions, dropped ones too
    index_map: Region  # from grid indices to block indices
    depth: int  # its buffers; 0 if it stays in HBM, or is copied once before the grid starts
    source: Source | None
    by_element: bool = False  # its index map counts elements, and an input may overhang any edge


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    grid: tuple[int, ...]
    parallel: tuple[bool, ...]  # for each grid axis
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scratch: tuple[Buffer, ...]
    body: Region  # its parameters are the grid indices
    vmem_limit_bytes: int | None
    useful_flops: int | None
    aliases: tuple[tuple[int, int], ...]  # an input and the output that shares its memory
    source: Source | None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs
