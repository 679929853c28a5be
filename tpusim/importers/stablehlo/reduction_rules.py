"""The rules of the operations with a region of scalars: reductions, scatter, sort and map."""

from collections.abc import Sequence
from typing import Any

from tpusim.importers.stablehlo import reducer_patterns
from tpusim.importers.stablehlo.data_movement_rules import or_empty
from tpusim.importers.stablehlo.module import Block, Operation
from tpusim.importers.stablehlo.reducer_patterns import reducer_of
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import indexed_ops, reduction_ops, sort_network, window_ops
from tpusim.importers.xla.window_ops import Window
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.tracer import Array, ArrayLike


def reduce(ctx: Translator, op: Operation, *operands: Array | None) -> list[Array]:
    (body,), axes = op.blocks, op.attributes["dimensions"]
    xs, initials = _operands_and_initials(ctx, body, operands)
    if xs[0] is None:
        return [broadcast_to(initial, op.type.shape) for initial in initials]
    if names := reducer_patterns.ufuncs_of(body):
        apart = zip(xs, initials, names, strict=True)
        return [reduction_ops.reduce([x], [initial], name, axes)[0] for x, initial, name in apart]
    if function := reducer_patterns.arg_extremum(body):
        xs, axes = reduction_ops.extremum_and_index(xs[0], xs[1], function, axes), []
    return reduction_ops.reduce(xs, initials, reducer_of(ctx, body), axes)


def reduce_window(ctx: Translator, op: Operation, *operands: Array | None) -> list[Array]:
    (body,) = op.blocks
    xs, initials = _operands_and_initials(ctx, body, operands)
    window = window_of(op, op.attributes["window_dimensions"])
    if xs[0] is None:  # every window holds padding alone
        shape = [n + size - 1 for n, size in zip(op.type.shape, window.sizes, strict=True)]
        xs, ones = [broadcast_to(x, shape) for x in initials], [1] * len(shape)
        window = Window(window.sizes, ones, [[0, 0]] * len(shape), ones, ones)
    return window_ops.reduce_window(xs, initials, reducer_of(ctx, body), window)


def select_and_scatter(
    ctx: Translator, op: Operation, x: Array, source: Array | None, initial: Array
) -> Array:
    def select(held: Array, other: Array) -> Array:
        return ctx.run_vectorized(op.blocks[0], [held, other])[0]

    if source is None:
        return broadcast_to(initial, op.type.shape)
    source, reducer = source.astype(op.type.format), reducer_of(ctx, op.blocks[1])
    window = window_of(op, op.attributes.get("window_dimensions", []))
    return window_ops.select_and_scatter(x, source, initial, select, reducer, window)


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
    reducer = "copy" if reducer_patterns.is_copy(body) else reducer_of(ctx, body)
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


RULES = {
    **{r.__name__: Rule(r) for r in (reduce, reduce_window, select_and_scatter, scatter, sort)},
    **dict.fromkeys(("chlo.top_k", "@mhlo.topk"), Rule(top_k)),
    "map": Rule(_map),
}
