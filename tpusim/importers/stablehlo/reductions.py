"""The rules of the operations that combine or compare elements by a region."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.importers.stablehlo import regions
from tpusim.importers.stablehlo.data_movement import index_vectors
from tpusim.importers.stablehlo.interpreter import Rule, Walk
from tpusim.importers.stablehlo.module import Block, Operation
from tpusim.importers.xla import indexing, reductions, sort_network, window_ops
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.promotion import as_array


def reduce(walk: Walk, op: Operation, *operands: Any) -> list[Any]:
    (body,), axes = op.blocks, op.attributes["dimensions"]
    xs, initials = _operands_and_initials(walk, body, operands)
    if xs[0] is None:
        return [broadcast_to(initial, op.type.shape) for initial in initials]
    if names := regions.folds(body):
        apart = zip(xs, initials, names, strict=True)
        return [reductions.reduce([x], [initial], name, axes)[0] for x, initial, name in apart]
    if function := regions.extreme(body):
        xs, axes = reductions.extreme(xs[0], xs[1], function, axes), []
    return reductions.reduce(xs, initials, regions.reducer(walk, body), axes)


def reduce_window(walk: Walk, op: Operation, *operands: Any) -> list[Any]:
    (body,), window = op.blocks, op.attributes["window_dimensions"]
    xs, initials = _operands_and_initials(walk, body, operands)
    strides, padding = strides_and_padding(op, len(window))
    dilations = [op.attributes.get(name, ()) for name in ("base_dilations", "window_dilations")]
    if xs[0] is None:  # every window holds padding alone
        spans = zip(op.type.shape, window, strict=True)
        xs = [broadcast_to(x, shape) for shape in [[n + w - 1 for n, w in spans]] for x in initials]
        strides, padding, dilations = [1] * len(window), [[0, 0]] * len(window), []
    reducer = regions.reducer(walk, body)
    return window_ops.reduce_window(xs, initials, reducer, window, strides, padding, *dilations)


def select_and_scatter(walk: Walk, op: Operation, x: Any, source: Any, initial: Any) -> Any:
    select, body = op.blocks
    if source is None:
        return broadcast_to(initial, op.type.shape)
    window = op.attributes.get("window_dimensions", [])
    return window_ops.select_and_scatter(
        x,
        source.astype(op.type.format),
        initial,
        lambda held, other: walk.on_arrays(select, [held, other])[0],
        regions.reducer(walk, body),
        window,
        *strides_and_padding(op, len(window)),
    )


def strides_and_padding(op: Operation, ndim: int) -> tuple[list[int], list[list[int]]]:
    padding = op.attributes.get("padding", np.zeros((ndim, 2), int)).tolist()
    return op.attributes.get("window_strides") or [1] * ndim, padding or [[0, 0]] * ndim


def scatter(walk: Walk, op: Operation, *operands: Any) -> list[Any]:
    (body,), count = op.blocks, len(op.results)
    promoted = _promoted(body, [*operands[:count], *operands[count + 1 :]])
    xs, updates = promoted[:count], promoted[count:]
    if updates[0] is None:
        return xs
    return indexing.scatter(
        xs,
        index_vectors(op, count, operands[count]),
        updates,
        op.attributes["scatter_dimension_numbers"],
        "copy" if regions.is_copy(body) else regions.reducer(walk, body),
        overhang="trim",
        unique=op.attributes.get("unique_indices", False),
    )


def sort(walk: Walk, op: Operation, *xs: Any) -> list[Any]:
    def before(lefts: Sequence[Any], rights: Sequence[Any]) -> Any:
        pairs = zip(lefts, rights, strict=True)
        return walk.on_arrays(op.blocks[0], [x for pair in pairs for x in pair])[0]

    axis, stable = op.attributes.get("dimension", -1), op.attributes.get("is_stable", False)
    return sort_network.sort(xs, axis, before, stable)


def top_k(walk: Walk, op: Operation, x: Any) -> list[Any]:
    return list(
        sort_network.top_k(x, op.attributes["k"], largest=op.attributes.get("largest", True))
    )


def map_scalars(walk: Walk, op: Operation, *xs: Any) -> Any:
    return broadcast_to(walk.on_arrays(op.blocks[0], xs)[0], op.type.shape)


def _promoted(body: Block, operands: Sequence[Any]) -> list[Any]:
    """A region may compute in wider formats than its operands have."""
    pairs = zip(operands, body.parameters, strict=True)
    return [None if x is None else as_array(x).astype(to.type.format) for x, to in pairs]


def _operands_and_initials(
    walk: Walk, body: Block, operands: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    promoted, count = _promoted(body, operands), len(operands) // 2
    return promoted[:count], list(map(walk.plainly, promoted[count:]))


RULES = {
    **{r.__name__: Rule(r) for r in (reduce, reduce_window, select_and_scatter, scatter, sort)},
    **dict.fromkeys(("chlo.top_k", "@mhlo.topk"), Rule(top_k)),
    "map": Rule(map_scalars),
}
