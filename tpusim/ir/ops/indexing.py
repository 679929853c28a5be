"""Ops that read or write at places which are known only when the program runs."""

from collections.abc import Sequence
from dataclasses import field

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import Error
from tpusim.ir.graph import Op, Value
from tpusim.ir.ops.reductions import REDUCERS, require_function
from tpusim.ir.traits import Trait
from tpusim.ir.types import Box, Ints, Shape
from tpusim.numerics.formats import BF16, F16, F32, INT32, HostArray

TABLE_FORMATS = (F32, BF16, F16)  # of a lookup

_MOVES = frozenset({Trait.GRAPH_ONLY, Trait.DATA_MOVEMENT})
_UPDATES = (*REDUCERS, "copy")


class Indexed(Op):
    """Takes an array, perhaps updates to it, and then an index for each of its leading axes."""

    variadic = True
    first_index = 1

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.operands[self.first_index :]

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

    def result_types(self) -> list[Shape]:
        x, updates, *_ = self.operand_types
        require_function(self, _UPDATES)
        if updates != (needed := self._picked()):
            raise Error(f"a scatter to {x} needs updates of {needed}, not {updates}")
        return [x]

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, updates, *indices = operands
        rows = updates[:, 0] if len(indices) == x.ndim else updates
        return scatter(x, indices, rows, self.function)

    @property
    def scalar_function(self) -> str:
        return self.function


class Lookup(Op):
    """Embedding bags. Takes a table, ids, offsets and perhaps weights, and gives a row a bag."""

    opcode, arity, variadic = "lookup", 3, True
    traits = frozenset({Trait.GRAPH_ONLY})
    combiner: str
    options: str  # as `tpusim.sparsecore.graph_op` reads them

    def result_types(self) -> list[Shape]:
        table, ids, offsets, *weights = self.operand_types
        if self.combiner not in ("sum", "mean", "sqrtn"):
            raise Error(f"a lookup takes sum, mean or sqrtn, not {self.combiner!r:.40}")
        if table.ndim != 2 or table.format not in TABLE_FORMATS:
            raise Error(f"a lookup's table is a matrix of f32, bf16 or f16, not {table}")
        if any(x.ndim != 1 or x.format is not INT32 for x in (ids, offsets)) or offsets.size < 2:
            raise Error(
                f"a lookup has ids of {ids} and offsets of {offsets}; pass flat arrays of "
                "integers, with one offset more than there are bags"
            )
        if weights not in ([], [Shape(ids.shape, F32)]):
            raise Error(f"a lookup of {ids} ids takes one f32 weight for each, not {weights}")
        return [Shape((offsets.size - 1, table.shape[1]), F32)]

    def evaluate(self, *operands: HostArray) -> HostArray:
        table, ids, offsets, *weights = operands
        bags = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        gains = weights[0] if weights else np.ones(len(ids), table.dtype)
        if self.combiner != "sum":
            is_mean = self.combiner == "mean"
            totals = np.bincount(bags, gains) if is_mean else np.bincount(bags, gains**2) ** 0.5
            gains = np.where(totals[bags] == 0, 0, gains / totals[bags]).astype(table.dtype)
        sums = np.zeros((len(offsets) - 1, table.shape[1]), table.dtype)
        return scatter(sums, [bags], gains[:, None] * table[ids])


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
