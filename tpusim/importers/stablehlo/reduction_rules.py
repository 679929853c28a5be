"""The rules of the operations with a region of scalars: reductions, scatter, sort and map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.importers.stablehlo import reducer_patterns
from tpusim.importers.stablehlo.data_movement_rules import or_empty
from tpusim.importers.stablehlo.module import Block, Operation
from tpusim.importers.stablehlo.reducer_patterns import reducer_of
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import indexed_ops, reduction_ops, sort_network, window_ops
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
    (body,), window = op.blocks, op.attributes["window_dimensions"]
    xs, initials = _operands_and_initials(ctx, body, operands)
    strides, padding = strides_and_padding(op, len(window))
    dilations = [op.attributes.get(name, ()) for name in ("base_dilations", "window_dilations")]
    if xs[0] is None:  # every window holds padding alone
        spans = zip(op.type.shape, window, strict=True)
        xs = [broadcast_to(x, shape) for shape in [[n + w - 1 for n, w in spans]] for x in initials]
        strides, padding, dilations = [1] * len(window), [[0, 0]] * len(window), []
    reducer = reducer_of(ctx, body)
    return window_ops.reduce_window(xs, initials, reducer, window, strides, padding, *dilations)


def select_and_scatter(
    ctx: Translator, op: Operation, x: Array, source: Array | None, initial: Array
) -> Array:
    select, body = op.blocks
    if source is None:
        return broadcast_to(initial, op.type.shape)
    window = op.attributes.get("window_dimensions", [])
    return window_ops.select_and_scatter(
        x,
        source.astype(op.type.format),
        initial,
        lambda held, other: ctx.run_vectorized(select, [held, other])[0],
        reducer_of(ctx, body),
        window,
        *strides_and_padding(op, len(window)),
    )


def strides_and_padding(op: Operation, ndim: int) -> tuple[list[int], list[list[int]]]:
    padding = op.attributes.get("padding", np.zeros((ndim, 2), int)).tolist()
    return op.attributes.get("window_strides") or [1] * ndim, padding or [[0, 0]] * ndim


def scatter(ctx: Translator, op: Operation, *operands: Array | None) -> list[Array]:
    (body,), count = op.blocks, len(op.results)
    promoted = _promoted(body, [*operands[:count], *operands[count + 1 :]])
    xs, updates = promoted[:count], promoted[count:]
    if updates[0] is None:
        return xs
    return indexed_ops.scatter(
        xs,
        or_empty(operands[count], op.operands[count]),
        updates,
        op.attributes["scatter_dimension_numbers"],
        "copy" if reducer_patterns.is_copy(body) else reducer_of(ctx, body),
        out_of_bounds="trim",
        unique=op.attributes.get("unique_indices", False),
    )


def sort(ctx: Translator, op: Operation, *xs: Array) -> list[Array]:
    def precedes(lefts: Sequence[Array], rights: Sequence[Array]) -> Array:
        pairs = zip(lefts, rights, strict=True)
        return ctx.run_vectorized(op.blocks[0], [x for pair in pairs for x in pair])[0]

    axis, stable = op.attributes.get("dimension", -1), op.attributes.get("is_stable", False)
    return sort_network.sort(xs, axis, precedes, stable)


def top_k(ctx: Translator, op: Operation, x: Array) -> list[Array]:
    return sort_network.top_k(x, op.attributes["k"], largest=op.attributes.get("largest", True))


def map_scalars(ctx: Translator, op: Operation, *xs: Array) -> Array:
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
    "map": Rule(map_scalars),
}
