"""What programs are made of: values, refs, ops, regions and kernels."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from tpusim.errors import Error
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape, row_major
from tpusim.memory import layout
from tpusim.numerics.formats import HostArray

# These are shown with their folders, to tell one from another.
_COMMON_FILE_NAMES = {"kernel", "kernels", "__init__", "ops", "util", "utils", "common", "base"}


class Source(NamedTuple):
    """The line of the user's code that traced an op."""

    path: str
    line: int
    scope: str = ""  # the `named_scope`s around it, joined by slashes

    def __str__(self) -> str:
        return f"{_short_path(self.path)}:{self.line}"


@lru_cache(maxsize=1024)
def _short_path(text: str) -> str:
    path = Path(text)
    return str(Path(*path.parts[-3 if path.stem in _COMMON_FILE_NAMES else -1 :]))


class IndexingSource(Source):
    """A line that indexes as NumPy does, where an index out of bounds is a mistake to report."""


class Space(IntEnum):
    HBM = layout.HBM
    VMEM = layout.VMEM
    SMEM = layout.SMEM
    CMEM = layout.CMEM
    SEMAPHORE = layout.SEMAPHORE
    DMA_SEMAPHORE = layout.DMA_SEMAPHORE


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
    """A named area of memory."""

    name: str
    type: Shape
    space: Space
    role: str  # as messages name it: input, output, scratch or temporary

    @property
    def is_semaphore(self) -> bool:
        return self.space in (Space.SEMAPHORE, Space.DMA_SEMAPHORE)


class View(NamedTuple):
    """A buffer's memory, seen as another array.

    The strides count elements of the view's format, in row-major order. In another format the
    buffer keeps its last dimension, and its rows are packed together or taken apart.
    """

    type: Shape
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """A box within a buffer or a view. Axes that are not `kept` have size 1, and are dropped."""

    buffer: Buffer
    starts: tuple[Value, ...]
    sizes: tuple[int, ...]
    kept: tuple[int, ...]
    view: View | None = None
    lengths: tuple[tuple[int, Value], ...] = ()  # axes whose size is traced, and at most `sizes`

    @property
    def seen(self) -> View:
        return self.view or View(self.buffer.type, row_major(self.buffer.type.shape))

    @property
    def type(self) -> Shape:
        return Shape(
            [self.sizes[axis] for axis in self.kept], (self.view or self.buffer).type.format
        )

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.starts, *(x for _, x in self.lengths)) if self.lengths else self.starts

    def renamed(self, values: Mapping[Value, Value]) -> Window:
        starts = tuple([values.get(start, start) for start in self.starts])
        lengths = self.lengths and tuple((axis, values.get(x, x)) for axis, x in self.lengths)
        return Window(self.buffer, starts, self.sizes, self.kept, self.view, lengths)


# An op's attribute with one of these names states the type of its result.
IN_THE_RESULT_TYPE = ("type", "shape", "format")


def attributes_of_type(kind: Shape) -> dict[str, Any]:
    return dict(zip(IN_THE_RESULT_TYPE, (kind, kind.shape, kind.format), strict=True))


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(field,))
@dataclass(eq=False)
class Op:
    """One operation. Each subclass in `tpusim.ir.ops` is a kind, with a field per attribute."""

    opcode: ClassVar[str]  # its name in text and in messages
    arity: ClassVar[int] = 1
    variadic: ClassVar[bool] = False  # it may take more operands than its `arity`
    region_titles: ClassVar[tuple[str, ...]] = ()
    traits: ClassVar[Set[Trait]] = frozenset()
    attribute_names: ClassVar[tuple[str, ...]] = ()

    operands: tuple[Value, ...] = ()
    _: KW_ONLY
    results: tuple[Value, ...] = ()
    windows: tuple[Window, ...] = ()
    regions: tuple[Region, ...] = ()
    source: Source | None = None

    def __init_subclass__(cls) -> None:
        if inspect.get_annotations(cls):
            dataclass(eq=False, repr=False, kw_only=True)(cls)
            cls.attribute_names = tuple(x.name for x in fields(cls)[len(fields(Op)) :])

    def result_types(self) -> list[Shape]:
        """The type rule. It raises `Error` for operands that a user's program got wrong."""
        return []

    def verify(self) -> None:
        """Check what the tracer always gets right, but a pass or a file might not."""

    def evaluate(self, *operands: HostArray) -> HostArray:
        """The reference semantics. It computes in the dtypes that it is given, and never rounds."""
        problem = f"a {self.opcode} op runs only on the machine: use tpusim.run"
        raise Error(f"{self.source}: {problem}" if self.source else problem)

    def transposed(self, order: tuple[int, ...]) -> Self:
        """For an op with `ANY_LAYOUT`: the same, for operands whose axes are in this order."""
        return self

    @property
    def scalar_function(self) -> str:
        """The function of the ALU that it applies to elements, or combines them with, if any."""
        return ""

    @classmethod
    def has(cls, trait: Trait) -> bool:
        return trait in cls.traits

    @property
    def attributes(self) -> dict[str, object]:
        """Those that are set, for code that treats all ops alike."""
        return {key: x for key in self.attribute_names if (x := getattr(self, key)) is not None}

    def on(self, *operands: Value) -> Self:
        """A copy that takes other operands."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, operands=operands)
        return copy

    def giving(self, kind: Shape) -> Self:
        """A copy whose attributes that state its result's type, if it has any, state this one."""
        stated = attributes_of_type(kind)
        return replace(self, **{x: stated[x] for x in self.attribute_names if x in stated})

    def require(self, holds: bool, needs: str) -> None:
        if not holds:
            raise Error(f"{self.opcode} needs {needs}; it has {self.operand_types}")

    @property
    def operand_types(self) -> list[Shape]:
        return [operand.type for operand in self.operands]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def uses(self) -> tuple[Value, ...]:
        return (*self.operands, *(value for window in self.windows for value in window.values))

    @property
    def reads(self) -> Iterator[Value]:
        """What it uses, and all that its open regions use or give."""
        yield from self.operands
        for window in self.windows:
            yield from window.values
        for region in self.open_regions:
            yield from region.results
            for op in region.ops:
                yield from op.reads

    @property
    def open_regions(self) -> tuple[Region, ...]:
        """Those that may use the values around them."""
        return () if self.has(Trait.ISOLATED) else self.regions

    def rename(self, values: Mapping[Value, Value]) -> None:
        """Use other values in place of some that it uses."""
        self.operands = tuple(values.get(value, value) for value in self.operands)
        self.windows = tuple(window.renamed(values) for window in self.windows)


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


def last_reads(region: Region) -> dict[Op, list[Value]]:
    """For each op, the region's own values that nothing needs after it."""
    last: dict[Value, Op | None] = dict.fromkeys(region.parameters)
    for op in region.ops:
        last.update((value, op) for value in op.reads if value in last)
        last.update(dict.fromkeys(op.results, op))
    last.update(dict.fromkeys(region.results))
    dying = defaultdict(list)
    for value, reader in last.items():
        if reader:
            dying[reader].append(value)
    return dying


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
    overlaps: bool = False  # an output whose blocks may start anywhere
    reloads: bool = False  # an output whose block is fetched at each visit

    @property
    def is_tiled(self) -> bool:
        """For an output: whether the pipeline only writes it, in blocks that tile the array."""
        return bool(self.depth) and not self.overlaps and not self.reloads


DYNAMIC = -1  # the size of a grid axis that is not known until the kernel is launched


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    grid: tuple[int, ...]
    parallel: tuple[bool, ...]  # for each grid axis
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]  # then any arrays in HBM that are scratch
    scratch: tuple[Buffer, ...]
    body: Region  # its parameters are the grid indices
    vmem_limit_bytes: int | None
    useful_flops: int | None
    aliases: tuple[tuple[int, int], ...]  # an input and the output that shares its memory
    source: Source | None
    grid_inputs: tuple[tuple[int, int], ...] = ()  # a dynamic axis and the input that has its size
    skips_device_barrier: bool = False  # each chip starts it without waiting for the others

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs
