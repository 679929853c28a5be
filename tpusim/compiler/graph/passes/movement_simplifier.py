"""Rules that merge chains of ops that only move elements, and drop those that move none.

Each gives the value that stands in for an op, or None.
"""

from collections.abc import Callable, Sequence

from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.ir.graph import Op, Value

Rule = Callable[[Rewriter, Op], Value | None]


def is_reshape(shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether a transpose leaves the elements in their order."""
    longer = [axis for axis in axes if shape[axis] > 1]
    return longer == sorted(longer)


def transpose(graph: Rewriter, op: Op) -> Value | None:
    (x,), axes, shape = op.operands, op.attributes["axes"], op.result.type.shape
    if inner := graph.maker(x, "transpose"):
        merged = tuple(inner.attributes["axes"][axis] for axis in axes)
        return graph.emit("transpose", *inner.operands, axes=merged)
    if inner := graph.maker(x, "broadcast"):
        (small,) = inner.operands
        small = small if small.is_scalar else graph.emit("transpose", small, axes=axes)
        return graph.emit("broadcast", small, shape=shape)
    if inner := graph.maker(x, "iota"):
        return graph.emit("iota", type=op.result.type, axis=axes.index(inner.attributes["axis"]))
    return graph.emit("reshape", x, shape=shape) if is_reshape(x.type.shape, axes) else None


def reshape(graph: Rewriter, op: Op) -> Value | None:
    (x,), shape = op.operands, op.attributes["shape"]
    if x.type.shape == shape:
        return x
    if inner := graph.maker(x, "reshape"):
        return graph.emit("reshape", *inner.operands, shape=shape)
    if not (inner := graph.maker(x, "broadcast")):
        return None
    (small,) = inner.operands
    if not small.is_scalar:
        if [n for n in shape if n > 1] != [n for n in x.type.shape if n > 1]:
            return None
        sizes = (own for own, n in zip(small.type.shape, x.type.shape, strict=True) if n > 1)
        small = graph.emit(
            "reshape", small, shape=tuple(next(sizes) if n > 1 else 1 for n in shape)
        )
    return graph.emit("broadcast", small, shape=shape)


def broadcast(graph: Rewriter, op: Op) -> Value | None:
    (x,), shape = op.operands, op.attributes["shape"]
    if x.type.shape == shape:
        return x
    inner = graph.maker(x, "broadcast") or graph.maker(x, "reshape")
    if inner and (inner.name == "broadcast" or inner.operands[0].is_scalar):
        return graph.emit("broadcast", *inner.operands, shape=shape)
    return None


def slice_(graph: Rewriter, op: Op) -> Value | None:
    (x,) = op.operands
    starts, steps, shape = (op.attributes[key] for key in ("starts", "steps", "shape"))
    if x.type.shape == shape and not any(starts):
        return x
    if inner := graph.maker(x, "slice"):
        firsts, strides = inner.attributes["starts"], inner.attributes["steps"]
        starts = tuple(a + b * c for a, b, c in zip(firsts, strides, starts, strict=True))
        steps = tuple(a * b if n > 1 else 1 for a, b, n in zip(strides, steps, shape, strict=True))
        return graph.emit("slice", *inner.operands, starts=starts, steps=steps, shape=shape)
    if not (inner := graph.maker(x, "broadcast")):
        return None
    (small,) = inner.operands
    if not small.is_scalar:
        axes = zip(small.type.shape, zip(starts, steps, shape, strict=True), strict=True)
        starts, steps, sizes = zip(*(cut if n > 1 else (0, 1, 1) for n, cut in axes), strict=True)
        small = graph.emit("slice", small, starts=starts, steps=steps, shape=sizes)
    return graph.emit("broadcast", small, shape=shape)


def pad(graph: Rewriter, op: Op) -> Value | None:
    (x, fill), widths = op.operands, op.attributes["widths"]
    if (inner := graph.maker(x, "pad")) and inner.operands[1] is fill:
        return graph.emit("pad", *inner.operands, widths=summed(inner.attributes["widths"], widths))
    return x if x.type == op.result.type else None


def summed(*paddings: Sequence[Sequence[int]]) -> tuple[tuple[int, int], ...]:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(*paddings, strict=True))


def dynamic_slice(graph: Rewriter, op: Op) -> Value | None:
    (x, *starts), shape = op.operands, op.attributes["shape"]
    firsts = []
    for start, size, count in zip(starts, x.type.shape, shape, strict=True):
        if start.constant is None and count < size:
            return None
        firsts.append(min(max(start.constant or 0, 0), size - count))
    return graph.emit("slice", x, starts=tuple(firsts), steps=(1,) * len(shape), shape=shape)


def dynamic_update_slice(graph: Rewriter, op: Op) -> Value | None:
    x, update, *_ = op.operands
    return update if update.type == x.type else None


def select(graph: Rewriter, op: Op) -> Value | None:
    condition, x, y = op.operands
    if (chosen := graph.uniform(condition)) is not None:
        return x if chosen else y
    return x if x is y else None


RULES: dict[str, Rule] = {
    **{rule.__name__: rule for rule in (transpose, reshape, broadcast, pad, select)},
    **{rule.__name__: rule for rule in (dynamic_slice, dynamic_update_slice)},
    "slice": slice_,
    "concatenate": lambda graph, op: op.operands[0] if len(op.operands) == 1 else None,
}
