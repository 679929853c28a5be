"""Ops on bags of a table's rows: the lookup, and the optimisers' steps that are its backward pass.

Bag `i` is `ids[offsets[i]:offsets[i + 1]]`. They run on the SparseCores, where a chip has them.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op, Value
from tpusim.ir.ops.indexing import scatter
from tpusim.ir.traits import Trait
from tpusim.ir.types import Ints, Shape
from tpusim.numerics.formats import BF16, F16, F32, INT32, HostArray

TABLE_FORMATS = (F32, BF16, F16)


class BagOp(Op):
    """Takes a table, ids and offsets first. An operand past its `arity` is the ids' weights."""

    variadic = True
    traits = frozenset({Trait.GRAPH_ONLY})
    noun: ClassVar[str]  # in messages
    table_places: ClassVar[Ints] = (0,)  # of the operands that have a row for each of the table's
    combiner: str
    options: str  # as `tpusim.sparsecore.graph_op` reads them

    @property
    def tables(self) -> list[Value]:
        return [self.operands[place] for place in self.table_places]

    def _combined(self) -> Shape:
        """The type of a row for each bag."""
        types, noun = self.operand_types, self.noun
        (table, ids, offsets), weights = types[:3], types[self.arity :]
        if self.combiner not in ("sum", "mean", "sqrtn"):
            raise Error(f"{noun} takes sum, mean or sqrtn, not {self.combiner!r:.40}")
        if table.ndim != 2 or table.format not in TABLE_FORMATS:
            raise Error(f"{noun}'s table is a matrix of f32, bf16 or f16, not {table}")
        if any(x.ndim != 1 or x.format is not INT32 for x in (ids, offsets)) or offsets.size < 2:
            raise Error(
                f"{noun} has ids of {ids} and offsets of {offsets}; pass flat arrays of "
                "integers, with one offset more than there are bags"
            )
        if weights not in ([], [Shape(ids.shape, F32)]):
            raise Error(f"{noun} of {ids} ids takes one f32 weight for each, not {weights}")
        return Shape((offsets.size - 1, table.shape[1]), F32)

    def _bags_and_gains(self, operands: Sequence[HostArray]) -> tuple[HostArray, HostArray]:
        """Each id's bag, and a column with its weight over the combiner's divisor."""
        (table, ids, offsets), weights = operands[:3], operands[self.arity :]
        bags = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        gains = weights[0] if weights else np.ones(len(ids), table.dtype)
        if self.combiner != "sum":
            is_mean = self.combiner == "mean"
            totals = np.bincount(bags, gains) if is_mean else np.bincount(bags, gains**2) ** 0.5
            gains = np.where(totals[bags] == 0, 0, gains / totals[bags]).astype(table.dtype)
        return bags, gains[:, None]


class Lookup(BagOp):
    """Embedding bags. Takes a table, ids, offsets and perhaps weights, and gives a row a bag."""

    opcode, arity, noun = "lookup", 3, "a lookup"

    def result_types(self) -> list[Shape]:
        return [self._combined()]

    def evaluate(self, *operands: HostArray) -> HostArray:
        (table, ids, offsets), (bags, gains) = operands[:3], self._bags_and_gains(operands)
        sums = np.zeros((len(offsets) - 1, table.shape[1]), table.dtype)
        return scatter(sums, [bags], gains * table[ids])


class TableUpdate(BagOp):
    """After the offsets come the gradients of the lookup's result, and the learning rate.

    It gives the new value of each of its `tables`, in which only the ids' rows have changed.
    """

    noun = "an update"

    def result_types(self) -> list[Shape]:
        needed, (gradients, rate) = self._combined(), self.operand_types[3:5]
        table, *others = (value.type for value in self.tables)
        if gradients != needed:
            raise Error(f"an update takes gradients of {needed}, a row a bag, not {gradients}")
        if rate != Shape((), F32):
            raise Error(f"an update's learning rate is one f32 number, not {rate}")
        if others not in ([], [like := Shape(table.shape, F32)]):
            raise Error(f"an accumulator is {like}, like the table, not {others[0]}")
        return [table, *others]

    def by_result(self) -> list[Op]:
        """For each result, an op on the same operands whose `evaluate` gives it."""
        return [self]

    def _row_gradients(self, operands: Sequence[HostArray]) -> tuple[HostArray, HostArray]:
        """The distinct ids, and the gradient of each one's row."""
        (_, ids, _, gradients), (bags, gains) = operands[:4], self._bags_and_gains(operands)
        rows, places = np.unique(ids, return_inverse=True)
        sums = np.zeros((len(rows), gradients.shape[1]), gradients.dtype)
        return rows, scatter(sums, [places], gains * gradients[bags])


class Sgd(TableUpdate):
    opcode, arity = "sgd", 5

    def evaluate(self, *operands: HostArray) -> HostArray:
        rows, gradients = self._row_gradients(operands)
        return scatter(operands[0], [rows], -operands[4] * gradients)


class Adagrad(TableUpdate):
    """After the learning rate comes the accumulator, whose new value is its second result."""

    opcode, arity, table_places = "adagrad", 6, (0, 5)

    def evaluate(self, *operands: HostArray) -> HostArray:
        rows, gradients = self._row_gradients(operands)
        totals = operands[5][rows] + gradients**2
        steps = np.where(totals == 0, 0, gradients / np.sqrt(totals))
        return scatter(operands[0], [rows], -operands[4] * steps)

    def by_result(self) -> list[Op]:
        second = _Accumulation(**vars(self))
        second.results = self.results[1:]
        return [self, second]


class _Accumulation(Adagrad):
    def evaluate(self, *operands: HostArray) -> HostArray:
        rows, gradients = self._row_gradients(operands)
        return scatter(operands[5], [rows], gradients**2)
