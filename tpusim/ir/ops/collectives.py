"""The ops of one chip's program that involve the other chips of its mesh."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tpusim.ir.graph import Op
from tpusim.ir.traits import Trait
from tpusim.ir.types import Ints, Shape
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import INT32, HostArray

_IN_GRAPHS = frozenset({Trait.GRAPH_ONLY})


class AxisIndex(Op):
    """This chip's place among those along `axes`, in row-major order."""

    opcode, arity = "axis_index", 0
    traits = _IN_GRAPHS
    axes: tuple[str, ...]

    def result_types(self) -> list[Shape]:
        return [Shape((), INT32)]


class Collective(Op):
    """Among the chips along `axes`. It combines their shards, and may split the result."""

    traits = _IN_GRAPHS
    axes: tuple[str, ...]
    members: int  # of a group
    groups: tuple[Ints, ...] | None = None  # places along `axes`, if those make several groups
    fold: str | None = None  # the reducer that combines the shards
    join: int | None = None  # or else the dimension along which they are concatenated
    split: int | None = None  # the dimension along which the result is shared out

    def result_types(self) -> list[Shape]:
        shape = list(self.operands[0].type.shape)
        if self.join is not None:
            shape[self.join] *= self.members
        if self.split is not None:
            shape[self.split] //= self.members
        return [Shape(shape, self.operands[0].type.format)]

    @property
    def array_bytes(self) -> int:
        """The whole array of one group."""
        shard = self.operands[0].type
        return shard.format.nbytes(shard.size) * (1 if self.fold else self.members)

    def exchange(self, sent: Sequence[HostArray]) -> list[HostArray]:
        """What each member receives. A reduction is in 32 bits and in order, and rounds once."""
        if self.fold:
            fmt, reducer = self.result.type.format, getattr(np, self.fold)
            with np.errstate(all="ignore"):
                wide = np.asarray(reduce(reducer, (x.astype(fmt.wide.dtype) for x in sent)))
            combined = cast(wide, fmt) if fmt.is_float else wide.astype(fmt.dtype)
        else:
            combined = np.concatenate(sent, self.join)
        if self.split is not None:
            return np.split(combined, len(sent), self.split)
        return [combined] * len(sent)


class AllReduce(Collective):
    opcode = "all_reduce"


class ReduceScatter(Collective):
    opcode = "reduce_scatter"


class AllGather(Collective):
    opcode = "all_gather"


class AllToAll(Collective):
    opcode = "all_to_all"


class Permute(Collective):
    """A member that nobody sends to receives zeros."""

    opcode = "permute"
    pairs: tuple[Ints, ...]  # of members: a sender and its receiver

    def exchange(self, sent: Sequence[HostArray]) -> list[HostArray]:
        received = {target: sent[source] for source, target in self.pairs}
        return [received.get(member, np.zeros_like(x)) for member, x in enumerate(sent)]
