"""The primitives that move elements without changing them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from jax import lax

from tpusim.importers.jaxpr.interpreter import (
    GRAPH_RULES,
    INDICES,
    MOVES,
    RULES,
    SIGN_BLIND,
    Rule,
    unsupported,
)
from tpusim.importers.jaxpr.reductions import reducer_of
from tpusim.importers.jaxpr.values import format_for, is_empty, is_unsigned, reshaped, zeros
from tpusim.importers.xla import bits, indexing
from tpusim.ir.builder import active
from tpusim.trace import data_movement, hlo
from tpusim.trace.data_movement import along, broadcast_to, expand_dims, getitem, transpose
from tpusim.trace.numpy import manipulation
from tpusim.trace.tracer import Array

_MODE = lax.GatherScatterMode


def broadcast_in_dim(x: Array, broadcast_dimensions: Sequence[int], out: Any, **_: Any) -> Array:
    if not x.ndim:
        return reshaped(x, out.shape)
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        x = transpose(x, np.argsort(broadcast_dimensions).tolist())
    sizes = dict(zip(sorted(broadcast_dimensions), x.shape, strict=True))
    x = reshaped(x, [sizes.get(axis, 1) for axis in range(out.ndim)])
    return x if x.shape == out.shape else broadcast_to(x, out.shape)


def reshape(x: Array, out: Any, dimensions: Sequence[int] | None, **_: Any) -> Array:
    return reshaped(x if dimensions is None else transpose(x, dimensions), out.shape)


def static_slice(x: Array, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Array:
    return getitem(x, tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim)))


def split(x: Array, sizes: Sequence[int], axis: int, **_: Any) -> list[Array | None]:
    edges = pairwise(accumulate(sizes, initial=0))
    return [along(x, axis, slice(start, end)) if end > start else None for start, end in edges]


def concatenate(*parts: Any, dimension: int, **_: Any) -> Array:
    return data_movement.concatenate([part for part in parts if not is_empty(part)], dimension)


def pad(x: Array, fill: Array, padding_config: Any, out: Any, **_: Any) -> Array:
    if is_empty(x):
        return broadcast_to(fill, out.shape)
    if not active().in_kernel:
        return hlo.pad(x, fill, padding_config)
    if any(min(before, after) < 0 or between for before, after, between in padding_config):
        raise unsupported("negative or interior padding in a Pallas kernel", "slice or concatenate")
    return manipulation.pad(x, [widths[:2] for widths in padding_config], constant_values=fill)


def roll(x: Array, shift: Array, axis: int, stride: int | None, stride_axis: int, **_: Any) -> Any:
    """Pallas' roll. A traced shift is a fixed one for each of its bits."""
    if stride:
        parts = enumerate(manipulation.split(x, x.shape[stride_axis], stride_axis))
        x = data_movement.concatenate(
            [manipulation.roll(p, i * stride, axis) for i, p in parts], stride_axis
        )
    if shift.value.constant is not None:
        return manipulation.roll(x, shift.value.constant, axis)
    return manipulation.barrel_shift(x, shift, axis)


def packed_bitcast(x: Array, out: Any, **_: Any) -> Any:
    """Pallas' bitcast, which packs and unpacks rows."""
    fmt = format_for(out.dtype)
    if fmt.itemsize > x.itemsize:
        x = data_movement.reshape(x, (*out.shape[:-1], -1, out.shape[-1])).mT
    cast = bits.bitcast(x, fmt)
    return cast if cast.shape == out.shape else data_movement.reshape(cast.mT, out.shape)


def dynamic_update_slice(x: Array, update: Array, *starts: Array, **_: Any) -> Array:
    return x if is_empty(update) else hlo.dynamic_update_slice(x, update, starts)


def _index_vectors(indices: Any, numbers: Any) -> tuple[Any, indexing.Dimensions]:
    """Vectors with no indices get one that nothing reads."""
    if not indices.shape[-1]:
        indices = broadcast_to(0, (*indices.shape[:-1], 1))
    return indices, indexing.Dimensions(*numbers)


def gather(
    x: Array,
    indices: Any,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
    out: Any,
    **_: Any,
) -> Any:
    fill = None
    if mode == _MODE.FILL_OR_DROP:
        fill = np.array(fill_value, np.uint32).view(np.int32) if is_unsigned(out) else fill_value
    return indexing.gather(x, *_index_vectors(indices, dimension_numbers), slice_sizes, fill)


def _scatter(function: str | None) -> Rule:
    def rule(
        x: Array,
        indices: Any,
        updates: Any,
        *,
        dimension_numbers: Any,
        mode: Any,
        unique_indices: bool,
        update_jaxpr: Any,
        update_consts: Any,
        **_: Any,
    ) -> Any:
        if is_empty(updates):
            return x
        reducer: Any = function or "copy"
        if function is None and update_jaxpr is not None:
            reducer = reducer_of(update_jaxpr, update_consts)
        elif function == "subtract":
            reducer, updates = "add", -updates
        indices, numbers = _index_vectors(indices, dimension_numbers)
        overhang = "clip" if mode == _MODE.CLIP else "drop"
        return indexing.scatter(
            [x], indices, [updates], numbers, reducer, overhang=overhang, unique=unique_indices
        )[0]

    return rule


# They name or place a value, or steer differentiation, which is done by now.
_IDENTITIES = (
    "copy stop_gradient name sharding_constraint layout_constraint reshard multiple_of "
    "random_clone with_memory_space_constraint"
)
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES.split(), lambda x, **_: x),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *operands, **_: operands),
    **{rule.__name__: rule for rule in (broadcast_in_dim, reshape, split, concatenate, pad, roll)},
    "slice": static_slice,
    "squeeze": lambda x, out, **_: reshaped(x, out.shape),
    "broadcast_to": lambda x, out, **_: broadcast_to(x, out.shape),
    "transpose": lambda x, permutation, **_: transpose(x, permutation),
    "rev": lambda x, dimensions, **_: data_movement.flip(x, dimensions),
    "tile": lambda x, reps, **_: manipulation.tile(x, reps, may_broadcast=False),
    "stack": lambda *xs, axis, **_: data_movement.concatenate(
        [expand_dims(x, axis) for x in xs], axis
    ),
    "unstack": lambda x, axis, **_: [along(x, axis, i) for i in range(x.shape[axis])],
    "iota": lambda shape, dimension, **_: hlo.iota(shape, dimension),
    **dict.fromkeys(("empty", "empty2"), lambda out, **_: zeros(out)),
}
_GRAPH_RULES: dict[str, Rule] = {
    "dynamic_slice": lambda x, *starts, out, **_: hlo.dynamic_slice(x, starts, out.shape),
    "dynamic_update_slice": dynamic_update_slice,
    "gather": gather,
    "scatter": _scatter(None),
}
_FOLDS = {"add": "add", "sub": "subtract", "mul": "multiply", "min": "minimum", "max": "maximum"}
RULES.update(_RULES, bitcast=packed_bitcast)
GRAPH_RULES.update(_GRAPH_RULES, **{f"scatter-{n}": _scatter(fold) for n, fold in _FOLDS.items()})
MOVES.update(_RULES, _GRAPH_RULES)
INDICES.update(
    dict.fromkeys(("gather", "scatter", *(f"scatter-{name}" for name in _FOLDS)), slice(1, 2)),
    dynamic_slice=slice(1, None),
    dynamic_update_slice=slice(2, None),
)
SIGN_BLIND.update(("bitcast", "scatter-add", "scatter-sub", "scatter-mul"))
