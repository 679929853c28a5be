"""The rules of the operations with a region of scalars: reductions, scatter, sort and map.

They recognise the regions that the IR has a direct form for, and trace any other on whole arrays.
"""

from collections.abc import Sequence
from typing import Any

from tpusim.importers.stablehlo.data_movement_rules import or_empty
from tpusim.importers.stablehlo.module import Block, Operation
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import indexed_ops, reduction_ops, sort_network, window_ops
from tpusim.importers.xla.reduction_ops import Reducer
from tpusim.importers.xla.window_ops import Window
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.tracer import Array, ArrayLike

_UFUNCS = {name: name for name in ("add", "multiply", "maximum", "minimum")}
_UFUNCS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_COMPARISONS = {"GE(0,1)": "greater_equal", "LE(0,1)": "less_equal"}
_COMPARISONS |= {"GT(0,1)": "greater", "LT(0,1)": "less"}
_LONGEST = 9  # the most operations in a region that is recognised


def reduce(ctx: Translator, op: Operation, *operands: Array | None) -> list[Array]:
    (body,), axes = op.blocks, op.attributes["dimensions"]
    xs, initials = _operands_and_initials(ctx, body, operands)
    if xs[0] is None:
        return [broadcast_to(initial, op.type.shape) for initial in initials]
    if names := ufuncs_of(body):
        apart = zip(xs, initials, names, strict=True)
        return [reduction_ops.reduce([x], [initial], name, axes)[0] for x, initial, name in apart]
    if function := _arg_extremum(body):
        xs, axes = reduction_ops.extremum_and_index(xs[0], xs[1], function, axes), []
    return reduction_ops.reduce(xs, initials, _reducer_of(ctx, body), axes)


def reduce_window(ctx: Translator, op: Operation, *operands: Array | None) -> list[Array]:
    (body,) = op.blocks
    xs, initials = _operands_and_initials(ctx, body, operands)
    window = window_of(op, op.attributes["window_dimensions"])
    if xs[0] is None:  # every window holds padding alone
        shape = [n + size - 1 for n, size in zip(op.type.shape, window.sizes, strict=True)]
        xs, ones = [broadcast_to(x, shape) for x in initials], [1] * len(shape)
        window = Window(window.sizes, ones, [[0, 0]] * len(shape), ones, ones)
    return window_ops.reduce_window(xs, initials, _reducer_of(ctx, body), window)


def select_and_scatter(
    ctx: Translator, op: Operation, x: Array, source: Array | None, initial: Array
) -> Array:
    def select(held: Array, other: Array) -> Array:
        return ctx.run_vectorized(op.blocks[0], [held, other])[0]

    if source is None:
        return broadcast_to(initial, op.type.shape)
    source, reducer = source.astype(op.type.format), _reducer_of(ctx, op.blocks[1])
    window = window_of(op, op.attributes.get("window_dimensions", []))
    comparison = _COMPARISONS.get("".join(_expressions(op.blocks[0])))
    start = ctx.constant_or_traced(initial)
    return window_ops.select_and_scatter(x, source, start, comparison or select, reducer, window)


def window_of(op: Operation, sizes: Sequence[int]) -> Window:
    """The window of a reduction or a convolution, with defaults for absent attributes."""
    get, ones = op.attributes.get, [1] * len(sizes)
    padding = op.attributes["padding"].tolist() if "padding" in op.attributes else []
    return Window(
        sizes,
        get("window_strides") or ones,
        padding or [[0, 0]] * len(sizes),
        get("base_dilations") or get("lhs_dilation") or ones,
        get("window_dilations") or get("rhs_dilation") or ones,
        get("window_reversal", ()),
    )


def scatter(ctx: Translator, op: Operation, *operands: Array | None) -> list[Array]:
    (body,), count = op.blocks, len(op.results)
    promoted = _promoted(body, [*operands[:count], *operands[count + 1 :]])
    xs, updates = promoted[:count], promoted[count:]
    if updates[0] is None:
        return xs
    indices = or_empty(operands[count], op.operands[count])
    numbers = op.attributes["scatter_dimension_numbers"]
    reducer = "copy" if _is_copy(body) else _reducer_of(ctx, body)
    unique = op.attributes.get("unique_indices", False)
    return indexed_ops.scatter(xs, indices, updates, numbers, reducer, "trim", unique)


def sort(ctx: Translator, op: Operation, *xs: Array) -> list[Array]:
    def precedes(lefts: Sequence[Array], rights: Sequence[Array]) -> Array:
        pairs = zip(lefts, rights, strict=True)
        return ctx.run_vectorized(op.blocks[0], [x for pair in pairs for x in pair])[0]

    axis, stable = op.attributes.get("dimension", -1), op.attributes.get("is_stable", False)
    return sort_network.sort(xs, axis, precedes, stable)


def top_k(ctx: Translator, op: Operation, x: Array) -> list[Array]:
    return sort_network.top_k(x, op.attributes["k"], largest=op.attributes.get("largest", True))


def _map(ctx: Translator, op: Operation, *xs: Array) -> Array:
    return broadcast_to(ctx.run_vectorized(op.blocks[0], xs)[0], op.type.shape)


def _promoted(body: Block, operands: Sequence[Array | None]) -> list[Any]:
    """Cast to the formats of the region, which may be wider. An empty tensor stays `None`."""
    pairs = zip(operands, body.parameters, strict=True)
    return [None if x is None else x.astype(to.tensor.format) for x, to in pairs]


def _operands_and_initials(
    ctx: Translator, body: Block, operands: Sequence[Array | None]
) -> tuple[list[Any], list[ArrayLike]]:
    promoted, count = _promoted(body, operands), len(operands) // 2
    return promoted[:count], list(map(ctx.constant_or_traced, promoted[count:]))


def _reducer_of(ctx: Translator, block: Block) -> Reducer:
    names = set(ufuncs_of(block) or ())
    if len(names) == 1:
        return names.pop()
    return lambda lefts, rights: ctx.run_vectorized(block, [*lefts, *rights])


def ufuncs_of(block: Block) -> list[str] | None:
    """The ufunc of each result, if each depends on its own pair of operands alone."""
    count, names = len(block.results), []
    for i, expression in enumerate(_expressions(block)):
        name, _, operands = expression.partition("(")
        if name not in _UFUNCS or operands not in (f"{i},{count + i})", f"{count + i},{i})"):
            return None
        names.append(_UFUNCS[name])
    return names or None


def _is_copy(block: Block) -> bool:
    count = len(block.results)
    return _expressions(block) == [str(count + i) for i in range(count)]


def _arg_extremum(block: Block) -> str | None:
    """The extremum that the region finds, if it is that of JAX's argmax or argmin."""
    for name, direction in (("maximum", "GT"), ("minimum", "LT")):
        wins = f"or({direction}(0,2),NE(0,0))"
        usual = [f"select({wins},0,2)", f"select(or({wins},and(EQ(0,2),LT(1,3))),1,3)"]
        if _expressions(block) == usual:
            return name
    return None


def _expressions(block: Block) -> list[str]:
    """Each result as text, such as `add(0,1)` with parameters by number. A long region has none."""
    expressions = {parameter: str(number) for number, parameter in enumerate(block.parameters)}
    for op in block.operations:
        is_plain = len(op.results) == 1 and op.attributes.get("compare_type") != "TOTALORDER"
        if block.size > _LONGEST or not is_plain or len(op.operands) > 3:
            return []
        name = op.attributes.get("comparison_direction", op.name)
        operands = ",".join(expressions.get(x, "?") for x in op.operands)
        expressions[op.results[0]] = f"{name}({operands})"
    return [expressions.get(result, "?") for result in block.results]


RULES = {
    **{r.__name__: Rule(r) for r in (reduce, reduce_window, select_and_scatter, scatter, sort)},
    **dict.fromkeys(("chlo.top_k", "@mhlo.topk"), Rule(top_k)),
    "map": Rule(_map),
}
