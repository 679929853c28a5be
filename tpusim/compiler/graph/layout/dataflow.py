"""A graph as layouts see it: who makes and who reads each array, through loops and branches too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from tpusim.ir import Op, Region, Trait, Value, ops

_SPARSE = 8  # elements of an array for each that a scatter updates


class Carry(Op):
    """Stands for one value that a loop carries or a branch gives, under all of its names."""


class Reductions(Op):
    """Stands for a chain of reductions, so that the axes which it takes can be merged."""

    steps: tuple[ops.Reduce, ...]


class Dataflow:
    """Who makes and who reads each array of a graph."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.producers: dict[Value, Op] = {}
        self.readers: defaultdict[Value, list[Op]] = defaultdict(list)
        self._add(region)
        for op in [x for x in self.producers.values() if isinstance(x, ops.Reduce)]:
            if self.producers.get(op.result) is op:
                self._chain(op)

    def neighbours(self, value: Value) -> list[Op]:
        return [op for op in (self.producers.get(value), *self.readers[value]) if op]

    @cached_property
    def carried_tables(self) -> set[Op]:
        """The carries of arrays that are touched a few rows at a time, and so as they are written.

        In another layout, all of such an array would be converted in each iteration.
        """
        found, waiting = set[Op](), [x for op in self.producers.values() for x in _tables(op)]
        while waiting:
            for op in self.neighbours(waiting.pop()):
                if isinstance(op, Carry) and op not in found:
                    found.add(op)
                    waiting += *op.operands, *op.results
        return found

    def feeds_dot(self, value: Value, depth: int = 6) -> bool:
        """Whether a dot reads it, after at most so many casts and moves."""
        return depth > 0 and any(
            isinstance(op, ops.DotGeneral)
            or (
                (op.has(Trait.DATA_MOVEMENT) or isinstance(op, ops.Convert))
                and op.operands[0] is value
                and self.feeds_dot(op.result, depth - 1)
            )
            for op in self.readers[value]
        )

    def _add(self, region: Region) -> None:
        for op in region.ops:
            for inner in op.open_regions:
                self._add(inner)
            for node in _nodes(op):
                self.producers.update(dict.fromkeys(node.results, node))
                for value in dict.fromkeys(node.operands):
                    self.readers[value].append(node)

    def _chain(self, first: ops.Reduce) -> None:
        steps = [first]
        while (value := steps[-1].result) not in self.region.results:
            after = self.readers[value][0] if len(self.readers[value]) == 1 else None
            if not isinstance(after, ops.Reduce) or after.function != first.function:
                break
            steps.append(after)
            del self.producers[value], self.readers[value]
        node = self.producers[value] = Reductions(
            first.operands, results=(value,), steps=tuple(steps), source=first.source
        )
        readers = self.readers[first.operands[0]]
        readers[readers.index(first)] = node


def _tables(op: Op) -> Sequence[Value]:
    if isinstance(op, ops.BagOp):
        return *op.tables, *(op.results if isinstance(op, ops.TableUpdate) else ())
    if isinstance(op, ops.Scatter) and _SPARSE * op.operands[1].type.size <= op.result.type.size:
        return op.operands[0], op.result
    return ()


def _nodes(op: Op) -> Iterator[Op]:
    if isinstance(op, ops.Loop):
        taken = zip(op.operands[1:], op.body.results[1:], strict=True)
        given = zip(op.results, op.body.parameters, strict=True)
        yield from (Carry(x, results=y) for x, y in zip(taken, given, strict=True))
    elif isinstance(op, ops.Cond):
        taken = zip(*(side.results for side in op.regions), strict=True)
        yield from (Carry(x, results=(y,)) for x, y in zip(taken, op.results, strict=True))
    else:
        yield op
