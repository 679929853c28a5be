"""The ops of one chip's program that involve the other chips of its mesh."""

from collections.abc import Sequence
from dataclasses import field
from functools import reduce
from typing import ClassVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.traits import Trait
from tpusim.ir.types import Ints, Shape
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import INT32, HostArray

_IN_GRAPHS = frozenset({Trait.GRAPH_ONLY})
_FOLDS = ("add", "multiply", "maximum", "minimum")
_BITWISE_FOLDS = ("bitwise_and", "bitwise_or", "bitwise_xor")
_DIMENSION = {"range": (0, 64)}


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
    needs: ClassVar[tuple[str, ...]] = ()  # which of `fold`, `join` and `split` it has
    axes: tuple[str, ...]
    members: int  # of a group
    groups: tuple[Ints, ...] | None = None  # places along `axes`, if those make several groups
    fold: str | None = None  # the ufunc that combines the shards
    join: int | None = field(default=None, metadata=_DIMENSION)  # or else where they concatenate
    split: int | None = field(default=None, metadata=_DIMENSION)  # where the result is shared out

    def result_types(self) -> list[Shape]:
        shape = list(self.operands[0].type.shape)
        if self.join is not None:
            shape[self.join] *= self.members
        if self.split is not None:
            shape[self.split] //= self.members
        return [Shape(shape, self.operands[0].type.format)]

    def verify(self) -> None:
        kind, places = (
            self.operands[0].type,
            sorted(x for group in self.groups or () for x in group),
        )
        given = tuple(name for name in ("fold", "join", "split") if name in self.attributes)
        self.require(given == self.needs, " and ".join(self.needs) or "no fold, join or split")
        self.require(
            self.members > 0 and 0 < len(self.axes) == len(set(self.axes)), "axes and members"
        )
        self.require(
            places == list(range(len(places)))
            and all(len(group) == self.members for group in self.groups or ()),
            f"groups of {self.members} that hold each place once",
        )
        folds = (*_FOLDS, *(() if kind.format.is_float else _BITWISE_FOLDS))
        self.require(self.fold in (None, *folds), f"one of the folds {', '.join(folds)}")
        dims = [dim for dim in (self.join, self.split) if dim is not None]
        self.require(all(0 <= dim < kind.ndim for dim in dims), "dimensions that its operand has")
        if self.split is not None and kind.shape[self.split] % self.members:
            raise Error(
                f"{self.opcode} cannot share dimension {self.split} of {kind} among "
                f"{self.members} chips; pad it to a multiple of that"
            )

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
    opcode, needs = "all_reduce", ("fold",)


class ReduceScatter(Collective):
    opcode, needs = "reduce_scatter", ("fold", "split")


class AllGather(Collective):
    opcode, needs = "all_gather", ("join",)


class AllToAll(Collective):
    opcode, needs = "all_to_all", ("join", "split")

    def exchange(self, sent: Sequence[HostArray]) -> list[HostArray]:
        assert self.split is not None
        parts = [np.split(x, len(sent), self.split) for x in sent]
        return [np.concatenate(received, self.join) for received in zip(*parts, strict=True)]


class Permute(Collective):
    """A member that nobody sends to receives zeros. One may send to several."""

    opcode = "permute"
    pairs: tuple[Ints, ...]  # of members: a sender and its receiver

    def verify(self) -> None:
        super().verify()
        are_pairs = all(len(x) == 2 and min(x) >= 0 and max(x) < self.members for x in self.pairs)
        self.require(
            are_pairs and len({target for _, target in self.pairs}) == len(self.pairs),
            f"pairs of its {self.members} members, with no receiver twice",
        )

    def exchange(self, sent: Sequence[HostArray]) -> list[HostArray]:
        received = {target: sent[source] for source, target in self.pairs}
        return [received.get(member, np.zeros_like(x)) for member, x in enumerate(sent)]
