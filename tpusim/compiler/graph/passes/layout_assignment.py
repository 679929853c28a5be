"""Layout assignment: the order of axes that leaves the fewest elements to transpose.

Most ops work as well in any order. Those that are joined by their arrays form a *group*, which
takes one order: that of a transpose at its edge, or the one that it was written in. A transpose
then cancels, sinks to the group's other edge, or becomes a choice of a dot's axes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tpusim.compiler.graph.passes import movement_simplifier
from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.graph_ops import free_axes
from tpusim.ir.ops import ELEMENTWISE

Order = tuple[int, ...]  # as a transpose's axes

# Not `reduce`: the order of its sum, and so its bits, depend on where its axis is.
_IN_ANY_ORDER = ELEMENTWISE | {"convert", "bitcast", "select"}
_IN_ANY_ORDER |= {"pad", "slice", "concatenate", "reduce_window"}
_FOR_EACH_AXIS = ("widths", "starts", "steps", "shape", "window", "strides", "padding", "dilations")
_MOST_CANDIDATES = 8


def assign_layouts(region: Region) -> Region:
    if not any(op.name == "transpose" for op in region.walk()):
        return region
    return _Transposer(_Planner(region).orders).run(region)


class _Planner:
    """Chooses for each group in turn, taking those to come as they are written."""

    def __init__(self, region: Region) -> None:
        ops = list(region.walk())
        self.makers = {result: op for op in ops for result in op.results}
        self.readers: defaultdict[Value, list[Op | None]] = defaultdict(list)  # None returns it
        for op in ops:
            for value in op.operands:
                self.readers[value].append(op)
        for inner in (region, *(inner for op in ops for inner in op.regions)):
            for value in inner.results:
                self.readers[value].append(None)
        self.orders: dict[Value, Order] = {}
        for op in ops:
            if _is_flexible(op) and op.result not in self.orders:
                group = self.group(op)
                self.orders.update(dict.fromkeys((op.result for op in group), self.best(group)))

    def group(self, first: Op) -> dict[Op, None]:
        group, waiting = {first: None}, [first]
        while waiting:
            op = waiting.pop()
            for other in (*map(self.makers.get, op.operands), *self.readers[op.result]):
                if other and other not in group and _is_flexible(other):
                    group[other] = None
                    waiting.append(other)
        return group

    def best(self, group: dict[Op, None]) -> Order:
        written = tuple(range(next(iter(group)).result.type.ndim))
        inputs = {x: None for op in group for x in op.operands if self.makers.get(x) not in group}
        arriving = [edge for x in inputs for edge in self.arriving(x)]
        leaving = [edge for op in group for edge in self.leaving(op.result, group)]
        saved: Counter[Order] = Counter()
        for value, order in arriving + leaving:
            saved[order] += value.type.size

        def cost(order: Order) -> int:
            return sum(
                value.type.size
                for value, free in arriving + leaving
                if _longer(value, order) != _longer(value, free)
            )

        # Of equals, the first wins. So a transpose sinks, and the group stays beside its producer.
        likely = dict(saved.most_common(_MOST_CANDIDATES))
        sinking = [order for _, order in arriving if order in likely and order != written]
        candidates = dict.fromkeys([*sinking, written, *likely])
        return min((o for o in candidates if all(_keeps_bits(op, o) for op in group)), key=cost)

    def arriving(self, value: Value) -> Iterator[tuple[Value, Order]]:
        """An input, and the order in which it needs no transpose. One that any suits has none."""
        maker = self.makers.get(value)
        if maker and maker.name == "broadcast":
            (value,) = maker.operands
            maker = self.makers.get(value)
        if maker and maker.name == "transpose":
            (source,), axes = maker.operands, maker.attributes["axes"]
            yield value, tuple(map(axes.index, self.orders.get(source, sorted(axes))))
        elif not value.is_scalar and not (maker and maker.name == "iota"):
            readers = (op for op in self.readers[value][:_MOST_CANDIDATES] if op)
            existing = (op.attributes["axes"] for op in readers if op.name == "transpose")
            if not any(existing):  # or else it is likely at hand both ways
                yield value, self.orders.get(value, tuple(range(value.type.ndim)))

    def leaving(self, value: Value, group: dict[Op, None]) -> Iterator[tuple[Value, Order]]:
        """A result, and each order in which it is wanted outside."""
        written = tuple(range(value.type.ndim))
        outside = (op for op in self.readers[value] if op not in group)
        orders = (
            op.attributes["axes"] if op and op.name == "transpose" else written for op in outside
        )
        return ((value, order) for order in dict.fromkeys(orders))


def _is_flexible(op: Op) -> bool:
    return op.name in _IN_ANY_ORDER and op.result.type.ndim > 1


def _longer(value: Value, order: Order) -> list[int]:
    return [axis for axis in order if value.type.shape[axis] > 1]


def _keeps_bits(op: Op, order: Order) -> bool:
    """A window must meet its elements in the same order."""
    return op.name != "reduce_window" or movement_simplifier.is_reshape(
        op.attributes["window"], order
    )


class _Transposer(Rewriter):
    def __init__(self, orders: dict[Value, Order]) -> None:
        super().__init__()
        self.orders = orders

    def replace(self, op: Op) -> Value | None:
        if op.name in ("transpose", "reshape"):
            return movement_simplifier.RULES[op.name](self, op)
        if op.name == "dot_general":
            return self.dot(op)
        order = self.orders.get(op.result, ()) if op.results else ()
        if list(order) == sorted(order):
            return None
        operands = [
            x if x.is_scalar else self.emit("transpose", x, axes=order) for x in op.operands
        ]
        attributes = {key: _permuted(key, value, order) for key, value in op.attributes.items()}
        result = self.emit(op.name, *operands, **attributes)
        return self.emit("transpose", result, axes=tuple(map(order.index, sorted(order))))

    def dot(self, op: Op) -> Value | None:
        """Takes in a transpose that keeps the order of the axes that reach the result."""
        for side, x in enumerate(op.operands):
            if not (inner := self.maker(x, "transpose")):
                continue
            axes = inner.attributes["axes"]
            if (free := [axes[axis] for axis in free_axes(op, side)]) == sorted(free):
                attributes = {
                    key: _with(pair, side, tuple(axes[axis] for axis in pair[side]))
                    for key, pair in op.attributes.items()
                }
                return self.emit(op.name, *_with(op.operands, side, *inner.operands), **attributes)
        return None


def _permuted(key: str, value: Any, order: Order) -> Any:
    if key in _FOR_EACH_AXIS:
        return tuple(value[axis] for axis in order)
    return order.index(value) if key == "axis" else value


def _with(pair: Sequence[Any], side: int, item: Any) -> tuple[Any, Any]:
    return (pair[0], item) if side else (item, pair[1])
