"""Ops that make a value from nothing."""

from dataclasses import field

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op, Region, Source, Value
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics.formats import INT32, HostArray


class Nullary(Op):
    arity = 0
    type: Shape

    def result_types(self) -> list[Shape]:
        return [self.type]


class Constant(Nullary):
    """A scalar, given as the word that holds it."""

    opcode = "constant"
    word: int

    def evaluate(self, *operands: HostArray) -> HostArray:
        return np.array(self.word, np.int32).view(self.type.format.wide.dtype)


class Preloaded(Nullary):
    """An array that is in HBM before the program starts."""

    traits = frozenset({Trait.GRAPH_ONLY, Trait.READS_MEMORY})


class Literal(Preloaded):
    """An array that the program captured."""

    opcode = "literal"
    array: HostArray

    def evaluate(self, *operands: HostArray) -> HostArray:
        return self.array


class Weight(Preloaded):
    """A model's parameter. As with an argument, the compiler never reads its values.

    One that has no values makes the run give timing alone.
    """

    opcode = "weight"
    name: str
    array: HostArray | None = None

    def evaluate(self, *operands: HostArray) -> HostArray:
        if self.array is None:
            raise Error(f"the weight {self.name} has no values; load the model with its weights")
        return self.array


class Empty(Nullary):
    """An array in HBM that nothing has written. A run tracks it as poison, over zeros."""

    opcode = "empty"
    traits = frozenset({Trait.GRAPH_ONLY, Trait.READS_MEMORY})
    # 1 if all of it is sure to be written before it is used, so that it need not be tracked.
    filled: int | None = field(default=None, metadata={"range": (1, 1)})

    def evaluate(self, *operands: HostArray) -> HostArray:
        return np.zeros(self.type.shape, self.type.dtype)


class Iota(Nullary):
    """Each element's index along `axis`."""

    opcode = "iota"
    traits = frozenset({Trait.CHEAP})
    axis: int

    def verify(self) -> None:
        holds = self.type.format is INT32 and 0 <= self.axis < self.type.ndim
        self.require(holds, "an int32 result, and one of its axes")

    def evaluate(self, *operands: HostArray) -> HostArray:
        indices = np.indices(self.type.shape, np.int32, sparse=True)[self.axis]
        return np.broadcast_to(indices, self.type.shape)


def constant_op(value: Value, source: Source | None = None) -> Constant:
    """The op that gives a value whose word is known."""
    assert value.constant is not None
    return Constant(results=(value,), type=value.type, word=value.constant, source=source)


def lacks_weights(region: Region) -> bool:
    return any(isinstance(op, Weight) and op.array is None for op in region.walk())
