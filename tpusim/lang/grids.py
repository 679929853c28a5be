"""A kernel's grid, as it is traced. A dynamic axis has its size in an input, in SMEM."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tpusim.errors import Error, suggest
from tpusim.ir import Buffer, Operand, Region, Shape, Source, Space, Value
from tpusim.ir.builder import recording
from tpusim.ir.graph import DYNAMIC
from tpusim.ir.types import dimensions
from tpusim.lang.operands import INDEX, resident
from tpusim.lang.primitives import GRID
from tpusim.lang.refs import Ref
from tpusim.trace.context import setting
from tpusim.trace.control_flow import as_index
from tpusim.trace.tracer import Array

MAX_GRID_STEPS = 1 << 28

_SEMANTICS = ("parallel", "arbitrary")

GridLike = int | Array | Sequence[int | Array]


class Grid:
    def __init__(
        self, given: GridLike, semantics: Sequence[str] | None, source: Source | None
    ) -> None:
        is_scalar = isinstance(given, Array) and not given.ndim
        sizes: list[Any] = [*given] if isinstance(given, Iterable) and not is_scalar else [given]
        self.inputs: dict[int, Operand] = {}  # by axis
        self.values: list[Value] = []  # of those inputs, in the graph
        for axis, size in enumerate(sizes):
            if not isinstance(size, Array):
                continue
            value = as_index(size, "a grid's size")
            sizes[axis] = DYNAMIC if value.constant is None else max(value.constant, 0)
            if value.constant is None:
                array = Buffer(f"(size of axis {axis})", Shape(1, INDEX.format), Space.HBM, "input")
                self.inputs[axis] = resident(array, Space.SMEM, len(sizes), source)
                self.values.append(value)
        # An axis may have no steps, though a shape's dimension cannot be 0.
        stated = [
            1 if axis in self.inputs or size == 0 else size for axis, size in enumerate(sizes)
        ]
        require_few_steps(dimensions(stated, "a grid"))
        self.sizes, self.source = tuple(map(int, sizes)), source
        self.parallel = _parallel_axes(semantics, len(sizes))

    @contextmanager
    def recording(self) -> Iterator[Region]:
        """Trace a function of the grid's indices: the body, or an index map."""
        with recording([INDEX] * len(self.sizes)) as region:
            sizes: list[Any] = list(self.sizes)
            for axis, operand in self.inputs.items():
                sizes[axis] = Ref(operand.block)[0]
            with setting(GRID, list(zip(region.parameters, sizes, strict=True))):
                yield region


def require_few_steps(sizes: Sequence[int]) -> None:
    if math.prod(sizes) > MAX_GRID_STEPS:
        raise Error(
            f"the grid {tuple(sizes)} has more than {MAX_GRID_STEPS:,} steps; use larger blocks"
        )


def _parallel_axes(semantics: Sequence[str] | None, axes: int) -> tuple[bool, ...]:
    if semantics is None:
        return (False,) * axes
    if isinstance(semantics, str) or len(semantics) != axes:
        raise Error(f"dimension_semantics lists one word for each of the grid's {axes} axes")
    for word in semantics:
        if word not in _SEMANTICS:
            raise Error(f"unknown dimension semantics {word!r}; {suggest(str(word), _SEMANTICS)}")
    return tuple(word == "parallel" for word in semantics)
