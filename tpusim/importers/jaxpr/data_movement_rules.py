"""The rules of JAX's data movement primitives, gathers and scatters included."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from tpusim.importers.jaxpr.pallas_value_rules import gather_along_axis
from tpusim.importers.jaxpr.reduction_rules import reducer_of
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Rule, Traits, Translator, rules
from tpusim.importers.jaxpr.values import (
    JaxValue,
    Reshaped,
    format_for,
    is_empty,
    is_key,
    reshaped,
    zeros,
)
from tpusim.importers.xla import indexed_ops
from tpusim.importers.xla.indexed_ops import DimensionNumbers, OutOfBounds
from tpusim.importers.xla.reduction_ops import Reducer
from tpusim.ir import Shape, ops
from tpusim.ir.builder import active, emit
from tpusim.ir.divisibility import hint_multiple
from tpusim.ir.types import Axes, Widths
from tpusim.trace import data_movement, hlo
from tpusim.trace.data_movement import along, broadcast_to, getitem, transpose
from tpusim.trace.numpy import manipulation
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray


def broadcast_in_dim(x: Array, broadcast_dimensions: Axes, out: ShapedArray, **_: object) -> Array:
    if not x.ndim:
        return reshaped(x, out.shape)
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        x = transpose(x, np.argsort(broadcast_dimensions).tolist())
    sizes = dict(zip(sorted(broadcast_dimensions), x.shape, strict=True))
    x = reshaped(x, [sizes.get(axis, 1) for axis in range(out.ndim)])
    return x if x.shape == out.shape else broadcast_to(x, out.shape)


def reshape(x: Array, out: ShapedArray, dimensions: Axes | None, **_: object) -> Array:
    return reshaped(x if dimensions is None else transpose(x, dimensions), out.shape)


def static_slice(
    x: Array, start_indices: Axes, limit_indices: Axes, strides: Axes | None, **_: object
) -> Array:
    return getitem(x, tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim)))


def split(x: Array, sizes: Axes, axis: int, **_: object) -> list[Array | None]:
    edges = pairwise(accumulate(sizes, initial=0))
    return [along(x, axis, slice(start, end)) if end > start else None for start, end in edges]


def concatenate(*parts: DuckArray, dimension: int, **_: object) -> Array:
    return data_movement.concatenate([part for part in parts if not is_empty(part)], dimension)


def pad(x: Array, fill: Array, padding_config: Widths, out: ShapedArray, **_: object) -> Array:
    if is_empty(x):
        return broadcast_to(fill, out.shape)
    if not active().in_kernel:
        return hlo.pad(x, fill, padding_config)
    if any(min(before, after) < 0 or between for before, after, between in padding_config):
        raise unsupported("negative or interior padding in a Pallas kernel", "slice or concatenate")
    return manipulation.pad(x, [widths[:2] for widths in padding_config], constant_values=fill)


def dynamic_slice(x: Array, *starts: Array, out: ShapedArray, **_: object) -> Array:
    return hlo.dynamic_slice(x, starts, out.shape)


def dynamic_update_slice(x: Array, update: Array, *starts: Array, **_: object) -> Array:
    return x if is_empty(update) else hlo.dynamic_update_slice(x, update, starts)


def gather(
    x: DuckArray,
    indices: DuckArray,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Axes,
    mode: lax.GatherScatterMode,
    fill_value: float,
    out: ShapedArray,
    **_: object,
) -> Array:
    fill = np.array(fill_value, x.dtype) if mode == lax.GatherScatterMode.FILL_OR_DROP else None
    if active().in_kernel:
        places = indices if isinstance(indices, Reshaped) else as_array(indices)
        return gather_along_axis(as_array(x), places, dimension_numbers, out, fill)
    numbers = DimensionNumbers(*dimension_numbers)
    return indexed_ops.gather(x, indices, numbers, slice_sizes, fill)


def _scatter(
    function: str,
    x: Array,
    indices: DuckArray,
    updates: Array,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    unique_indices: bool,
    update_jaxpr: Jaxpr | None,
    update_consts: Sequence[jax.Array],
    translator: Translator,
    **_: object,
) -> Array:
    if is_empty(updates):
        return x
    reducer: Reducer = function
    if function == "copy" and update_jaxpr is not None:
        reducer = reducer_of(translator, update_jaxpr, update_consts)
    elif function == "subtract":
        reducer, updates = "add", -updates
    numbers = DimensionNumbers(*dimension_numbers)
    policy: OutOfBounds = "clip" if mode == lax.GatherScatterMode.CLIP else "drop"
    return indexed_ops.scatter([x], indices, [updates], numbers, reducer, policy, unique_indices)[0]


def _scatter_rule(function: str, traits: Traits = Traits.NONE) -> Rule:
    return Rule(partial(_scatter, function), Traits.GRAPH_ONLY | traits)


def multiple_of(x: Array, values: Sequence[int], **_: object) -> Array:
    hint_multiple(x.value, math.lcm(*values))
    return x


def empty(out: ShapedArray, **_: object) -> JaxValue:
    """Uninitialised HBM. A kernel's vregs, and the scalars, start as zeros."""
    if active().in_kernel or is_key(out.dtype) or not out.ndim:
        return zeros(out)
    return Array(emit(ops.Empty(type=Shape(out.shape, format_for(out)))))


# These name or place a value, or direct differentiation, which JAX has already done.
_IDENTITIES = (
    "copy stop_gradient name layout_constraint relayout "
    "random_clone stage with_memory_space_constraint"
)
_IN_A_GRAPH = Traits.GRAPH_ONLY | Traits.DATA_MOVEMENT
RULES = {
    **rules(Traits.DATA_MOVEMENT, broadcast_in_dim, reshape, split, concatenate, pad),
    **rules(
        Traits.DATA_MOVEMENT,
        **dict.fromkeys(_IDENTITIES.split(), lambda x, **_: x),
        optimization_barrier=lambda *operands, **_: operands,
        empty=empty,
        empty2=empty,
        multiple_of=multiple_of,
        slice=static_slice,
        squeeze=lambda x, out, **_: reshaped(x, out.shape),
        broadcast_to=lambda x, out, **_: broadcast_to(x, out.shape),
        transpose=lambda x, permutation, **_: transpose(x, permutation),
        rev=lambda x, dimensions, **_: data_movement.flip(x, dimensions),
        tile=lambda x, reps, **_: manipulation.tile(x, reps, may_broadcast=False),
        stack=lambda *xs, axis, **_: np.stack(xs, axis),
        unstack=lambda x, axis, **_: [along(x, axis, i) for i in range(x.shape[axis])],
        iota=lambda shape, dimension, **_: hlo.iota(shape, dimension),
    ),
    "dynamic_slice": Rule(dynamic_slice, _IN_A_GRAPH),
    "dynamic_update_slice": Rule(dynamic_update_slice, _IN_A_GRAPH),
    "gather": Rule(gather, Traits.DATA_MOVEMENT),
    "scatter": _scatter_rule("copy", Traits.DATA_MOVEMENT),
    "scatter-add": _scatter_rule("add"),
    "scatter-sub": _scatter_rule("subtract"),
    "scatter-mul": _scatter_rule("multiply"),
    "scatter-min": _scatter_rule("minimum"),
    "scatter-max": _scatter_rule("maximum"),
}
