"""Ops that read or write at places which are known only when the program runs."""

from collections.abc import Sequence
from dataclasses import field

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import Error
from tpusim.ir.graph import Op, Source, Value
from tpusim.ir.ops.reductions import REDUCERS, require_function
from tpusim.ir.source_locations import warn
from tpusim.ir.traits import Trait
from tpusim.ir.types import Box, Ints, Shape, permuted
from tpusim.numerics.formats import INT32, HostArray

_MOVES = frozenset({Trait.GRAPH_ONLY, Trait.DATA_MOVEMENT})
_UPDATES = (*REDUCERS, "copy")


class Indexed(Op):
    """Takes an array, perhaps updates to it, and then an index for each of its leading axes."""

    variadic = True
    first_index = 1

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.operands[self.first_index :]

    @property
    def indexed_axes(self) -> Ints:
        return tuple(range(len(self.indices)))

    @property
    def lengths(self) -> Ints:
        """Of the axis that each index is for."""
        return permuted(self.operands[0].type.shape, self.indexed_axes)

    def _require_box(self, part: Shape) -> None:
        whole = self.operands[0].type
        fits = all(size <= most for size, most in zip(part.shape, whole.shape, strict=False))
        if not fits or part.ndim != whole.ndim or part.format is not whole.format:
            raise Error(f"{part} cannot be a slice of {whole}")
        if [start.type for start in self.indices] != [Shape((), INT32)] * whole.ndim:
            raise Error(f"a slice of {whole} needs {whole.ndim} starts, each one int32")

    def _picked(self) -> Shape:
        """What vectors of indices pick. Single elements make a column."""
        x, count = self.operands[0].type, len(self.indices)
        kind, *others = {index.type for index in self.indices}
        if others or kind.ndim != 1 or kind.format is not INT32 or count > x.ndim:
            raise Error(
                f"{x} takes up to {x.ndim} indices, each an int32 vector of the same length"
            )
        return Shape((kind.size, *(x.shape[count:] or (1,))), x.format)


class DynamicSlice(Indexed):
    """A start is moved, if need be, so that the slice lies inside the array."""

    opcode = "dynamic_slice"
    traits = _MOVES | {Trait.NUMPY_VIEW, Trait.CHEAP}
    shape: Ints

    def result_types(self) -> list[Shape]:
        self._require_box(part := Shape(self.shape, self.operands[0].type.format))
        return [part]

    def evaluate(self, *operands: HostArray) -> HostArray:
        return dynamic_slice(operands[0], operands[1:], self.shape)


class DynamicUpdateSlice(Indexed):
    opcode, arity, first_index = "dynamic_update_slice", 2, 2
    traits = _MOVES

    def result_types(self) -> list[Shape]:
        self._require_box(self.operands[1].type)
        return [self.operands[0].type]

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, update, *starts = operands
        return dynamic_update_slice(x, update, starts)


class Gather(Indexed):
    """Each index is clamped to its axis."""

    opcode, arity = "gather", 2
    traits = _MOVES | {Trait.INDIRECT}

    def result_types(self) -> list[Shape]:
        return [self._picked()]

    def evaluate(self, *operands: HostArray) -> HostArray:
        picked = gather(operands[0], operands[1:])
        return picked[:, None] if picked.ndim == 1 else picked


class Scatter(Indexed):
    """Combines the updates with the array in turn. Those outside it are dropped."""

    opcode, arity, first_index = "scatter", 3, 2
    traits = frozenset({Trait.GRAPH_ONLY, Trait.INDIRECT, Trait.PASSES_ZERO_SIGN})
    function: str = field(metadata={"choices": _UPDATES})
    # 1 if, to a maximum or a minimum of floats, −0 is less than +0. Otherwise the later one wins.
    orders_zeros: int | None = field(default=None, metadata={"range": (0, 1)})

    def result_types(self) -> list[Shape]:
        x, updates, *_ = self.operand_types
        require_function(self, _UPDATES)
        is_extremum = self.function in ("maximum", "minimum") and x.format.is_float
        self.require(is_extremum or not self.orders_zeros, "an extremum of floats to order zeros")
        if updates != (needed := self._picked()):
            raise Error(f"a scatter to {x} needs updates of {needed}, not {updates}")
        return [x]

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, updates, *indices = operands
        rows = updates[:, 0] if len(indices) == x.ndim else updates
        return self._applied(x, indices, rows)

    def _applied(self, x: HostArray, indices: Sequence[HostArray], rows: HostArray) -> HostArray:
        updated = scatter(x, indices, rows, self.function)
        if not self.orders_zeros:
            return updated
        old, new = (np.copysign(1, y.astype(np.float64)) for y in (x, rows))
        zeros = (0 * scatter(old, indices, new, self.function)).astype(x.dtype)
        return np.where(updated == 0, zeros, updated)

    @property
    def scalar_function(self) -> str:
        return self.function


class _AlongAxes(Indexed):
    """As its kernel takes it: with an index for each of any `axes`, so that the array needs no
    transpose. Single elements make a vector, which memory holds with no padding."""

    axes: Ints

    @property
    def indexed_axes(self) -> Ints:
        return self.axes

    @property
    def order(self) -> list[int]:
        """The transpose that would put the indexed axes first."""
        return [*self.axes, *(i for i in range(self.operands[0].type.ndim) if i not in self.axes)]

    def _picked(self) -> Shape:
        x, count = self.operands[0].type, super()._picked().shape[0]
        holds = len(self.axes) == len(self.indices) and sorted(self.order) == [*range(x.ndim)]
        self.require(holds, "an axis of its own for each index")
        holds = len(self.axes) == x.ndim or x.ndim - 1 not in self.axes
        self.require(holds, "indices for all axes, or none for the last")
        return Shape((count, *permuted(x.shape, self.order[len(self.axes) :])), x.format)


class GatherAlong(_AlongAxes, Gather):
    opcode = "gather_along"
    traits = Gather.traits | {Trait.PHYSICAL}
    axes: Ints

    def evaluate(self, *operands: HostArray) -> HostArray:
        return gather(operands[0].transpose(self.order), operands[1:])


class ScatterAlong(_AlongAxes, Scatter):
    opcode = "scatter_along"
    traits = Scatter.traits | {Trait.PHYSICAL}
    axes: Ints

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, updates, *indices = operands
        updated = self._applied(x.transpose(self.order), indices, updates)
        return updated.transpose(np.argsort(self.order))


class CheckedIndex(Op):
    """Gives its operand, and warns if that is outside an axis of `length`. The host does this."""

    opcode = "checked_index"
    traits = frozenset({Trait.GRAPH_ONLY, Trait.PHYSICAL})
    length: int

    def result_types(self) -> list[Shape]:
        self.require(self.operands[0].type.format is INT32, "int32")
        return self.operand_types

    def evaluate(self, *operands: HostArray) -> HostArray:
        check_index(operands[0], self.length, self.source)
        return operands[0].copy()


def out_of_bounds(index: int, size: int) -> str:
    return (
        f"index {index} is out of bounds for a dimension of {size}, where NumPy would fail; here a "
        "read takes the nearest element and a write is dropped. Correct the index, or np.clip it"
    )


def check_index(index: HostArray, size: int, source: Source | None) -> None:
    """Warn of the first that is out of bounds. Tracing has added the size to a negative one."""
    for wrong in np.asarray(index)[(index < 0) | (index >= size)][:1].tolist():
        warn(out_of_bounds(wrong - size * (wrong < 0), size), source)


def dynamic_slice(x: HostArray, starts: Sequence[ArrayLike], shape: Sequence[int]) -> HostArray:
    return x[_box(x, starts, shape)]


def dynamic_update_slice(x: HostArray, update: ArrayLike, starts: Sequence[ArrayLike]) -> HostArray:
    x = np.array(x)
    x[_box(x, starts, np.shape(update))] = update
    return x


def _box(x: HostArray, starts: Sequence[ArrayLike], shape: Sequence[int]) -> Box:
    firsts = np.clip(np.asarray(starts), 0, np.subtract(x.shape, shape)).astype(int).tolist()
    return tuple(slice(first, first + size) for first, size in zip(firsts, shape, strict=True))


def gather(x: HostArray, indices: Sequence[ArrayLike]) -> HostArray:
    clamped = (np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=False))
    return np.asarray(x[tuple(clamped)])


def scatter(
    x: HostArray, indices: Sequence[HostArray], updates: ArrayLike, function: str = "add"
) -> HostArray:
    x, indices = np.array(x), np.broadcast_arrays(*indices)
    inside = np.all([(i >= 0) & (i < size) for i, size in zip(indices, x.shape, strict=False)], 0)
    at = tuple(index[inside] for index in indices)
    rows = np.broadcast_to(updates, inside.shape + x.shape[len(indices) :])[inside]
    if function == "copy":
        x[at] = rows
    else:
        getattr(np, function).at(x, at, rows.astype(x.dtype))
    return x
