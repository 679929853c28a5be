"""How a kernel describes its blocks, its scratch memory and its work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpusim.errors import Error
from tpusim.ir import Source, Space
from tpusim.ir.builder import active, is_tracing
from tpusim.ir.source_locations import located_errors, user_source
from tpusim.ir.types import Shape
from tpusim.numerics.formats import INT32
from tpusim.trace.tracer import DTypeLike

MAX_BUFFERS = 256


@dataclass(frozen=True)
class Scratch:
    type: Shape
    space: Space


@dataclass(frozen=True)
class MemorySpace:
    """A `memory_space` for a block. Called with a shape and a dtype, it describes scratch."""

    space: Space

    @located_errors()
    def __call__(self, shape: int | Iterable[int], dtype: DTypeLike) -> Scratch:
        return Scratch(Shape(shape, dtype), self.space)


HBM = ANY = MemorySpace(Space.HBM)
VMEM, SMEM, CMEM = MemorySpace(Space.VMEM), MemorySpace(Space.SMEM), MemorySpace(Space.CMEM)


class _Semaphores(Scratch):
    @located_errors()
    def __call__(self, shape: int | Iterable[int]) -> Scratch:
        return Scratch(Shape(1 if shape == () else shape, INT32), self.space)


class SemaphoreType:
    """Scratch for one semaphore or, called with a shape, for several."""

    DMA = _Semaphores(Shape(1, INT32), Space.DMA_SEMAPHORE)
    REGULAR = _Semaphores(Shape(1, INT32), Space.SEMAPHORE)


@dataclass(frozen=True)
class Buffered:
    """A `pipeline_mode`. An input's blocks are fetched `buffer_count - 1` steps ahead.

    With `revisit`, an output's block is fetched whenever its index changes, so steps that share it
    need not be consecutive. It then has one buffer.
    """

    buffer_count: int
    revisit: bool = field(default=False, kw_only=True)

    @located_errors()
    def __post_init__(self) -> None:
        count = self.buffer_count
        if isinstance(count, float) or count not in range(1, MAX_BUFFERS + 1):
            raise Error(f"a block can have from 1 to {MAX_BUFFERS} buffers, not {count}")


@dataclass(frozen=True)
class Element:
    """A size in a `block_shape`, along which the index map counts elements."""

    block_size: int


def current_source() -> Source | None:
    """The line that an importer or a pass is tracing for, or else the user's own."""
    pinned = active().pinned if is_tracing() else []
    return pinned[-1] if pinned and pinned[-1] else user_source()


@dataclass(frozen=True)
class BlockSpec:
    """The block of an array that each grid step sees.

    `block_shape` defaults to the whole array, and `None` in it is a dimension of size 1 that the
    body does not see. `index_map` takes the grid indices, then the prefetched refs, and gives the
    block's indices, 0 by default. With `memory_space=tl.HBM` nothing is copied: the body gets the
    whole array, to copy from or to by itself.
    """

    block_shape: Sequence[int | Element | None] | None = None
    index_map: Callable[..., Any] | None = None
    memory_space: MemorySpace = field(default=VMEM, kw_only=True)
    pipeline_mode: Buffered = field(default=Buffered(2), kw_only=True)
    source: Source | None = field(init=False, repr=False, compare=False, default=None)

    @located_errors()
    def __post_init__(self) -> None:
        object.__setattr__(self, "source", current_source())
        if not isinstance(self.block_shape, Iterable | None) or not callable(self.index_map or id):
            raise Error("a block spec is a shape, then a function: tl.BlockSpec((8,), lambda i: i)")
        if self.memory_space not in (VMEM, SMEM, HBM):
            raise Error("a block's memory_space is tl.VMEM, tl.SMEM or tl.HBM")
        if not isinstance(self.pipeline_mode, Buffered):
            raise Error("a block's pipeline_mode is tl.Buffered(count)")
        if self.memory_space == HBM and (self.block_shape is not None or self.index_map):
            raise Error("an array that stays in HBM has no block shape or index map; slice it")


@dataclass(frozen=True)
class CostEstimate:
    """The useful work of a whole kernel. Without it, utilisation counts padding as useful.

    Only `flops` is used: the simulation finds the rest, which is here because Pallas has it.
    """

    flops: int
    transcendentals: int = 0
    bytes_accessed: int = 0
