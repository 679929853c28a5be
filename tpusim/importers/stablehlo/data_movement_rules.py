"""The rules of StableHLO's constants and data movement operations."""

import numpy as np

from tpusim.errors import Error
from tpusim.importers.stablehlo.module import Operation, Variable
from tpusim.importers.stablehlo.translator import HloValue, Rule, Translator
from tpusim.importers.xla import indexed_ops
from tpusim.trace import data_movement, hlo
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray


def constant(ctx: Translator, op: Operation) -> Array:
    array = op.attributes["value"]
    if not isinstance(array, np.ndarray):
        raise Error(f"a constant must be dense, not {array[:40]}")
    if array.size > 1 and any(array.strides):
        return as_array(array)
    scalar = as_array(array.flat[0])
    ctx.scalars[scalar.value] = array.flat[0]
    return broadcast_to(scalar, array.shape)


def iota(ctx: Translator, op: Operation, *_: HloValue) -> Array:
    return hlo.iota(op.type.shape, op.attributes["iota_dimension"])


def get_dimension_size(ctx: Translator, op: Operation, x: HloValue) -> int:
    return op.operands[0].tensor.shape[int(op.attributes["dimension"])]


def broadcast(ctx: Translator, op: Operation, x: Array) -> Array:
    return broadcast_to(x, op.type.shape)


def broadcast_in_dim(ctx: Translator, op: Operation, x: Array, *_: HloValue) -> Array:
    axes = op.attributes["broadcast_dimensions"]
    return x if ctx.vectorized else hlo.broadcast_in_dim(x, op.type.shape, axes)


def reshape(ctx: Translator, op: Operation, x: Array, *_: HloValue) -> Array:
    return x if ctx.vectorized else data_movement.reshape(x, op.type.shape)


def transpose(ctx: Translator, op: Operation, x: Array) -> Array:
    return data_movement.transpose(x, op.attributes["permutation"])


def reverse(ctx: Translator, op: Operation, x: Array) -> Array:
    return data_movement.flip(x, op.attributes["dimensions"])


def static_slice(ctx: Translator, op: Operation, x: Array) -> Array:
    bounds = (op.attributes[name] for name in ("start_indices", "limit_indices", "strides"))
    return x[tuple(map(slice, *bounds))]


def dynamic_slice(ctx: Translator, op: Operation, x: Array, *starts: Array) -> Array:
    return hlo.dynamic_slice(x, starts, op.type.shape) if starts else x


def dynamic_update_slice(
    ctx: Translator, op: Operation, x: Array, update: Array | None, *starts: Array
) -> Array:
    if update is None:
        return x
    return hlo.dynamic_update_slice(x, update, starts) if starts else update


def concatenate(ctx: Translator, op: Operation, *xs: Array | None) -> Array:
    return data_movement.concatenate([x for x in xs if x is not None], op.attributes["dimension"])


def pad(ctx: Translator, op: Operation, x: Array | None, fill: Array) -> Array:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    if x is None:
        return broadcast_to(fill, op.type.shape)
    return hlo.pad(x, fill, list(zip(*(op.attributes[name] for name in names), strict=True)))


def gather(ctx: Translator, op: Operation, x: Array | None, indices: Array | None) -> Array:
    numbers, sizes = op.attributes["dimension_numbers"], op.attributes["slice_sizes"]
    if x is None or 0 in sizes:
        raise Error("a gather from nothing has no defined result; give it slices of at least 1")
    return indexed_ops.gather(x, or_empty(indices, op.operands[1]), numbers, sizes)


def or_empty(x: Array | None, variable: Variable) -> DuckArray:
    return np.empty(variable.tensor.shape) if x is None else x


_FIXED = (iota, get_dimension_size, broadcast, transpose, reverse, concatenate, pad, gather)
RULES = {
    **{rule.__name__: Rule(rule) for rule in (*_FIXED, dynamic_slice, dynamic_update_slice)},
    **{r.__name__: Rule(r, vectorizes=True) for r in (constant, broadcast_in_dim, reshape)},
    # Their last operands are shapes, which are ignored since the result's type is static.
    **{f"dynamic_{rule.__name__}": Rule(rule) for rule in (iota, broadcast_in_dim, reshape)},
    "slice": Rule(static_slice),
    "chlo.constant": Rule(constant, vectorizes=True),
}
