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


def broadcast_in_dim(ctx: Translator, op: Operation, x: Array, *_: HloValue) -> Array:
    axes = op.attributes["broadcast_dimensions"]
    return x if ctx.vectorized else hlo.broadcast_in_dim(x, op.type.shape, axes)


def reshape(ctx: Translator, op: Operation, x: Array, *_: HloValue) -> Array:
    return x if ctx.vectorized else data_movement.reshape(x, op.type.shape)


def static_slice(ctx: Translator, op: Operation, x: Array) -> Array:
    bounds = (op.attributes[name] for name in ("start_indices", "limit_indices", "strides"))
    return x[tuple(map(slice, *bounds))]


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
    return indexed_ops.gather(x, or_empty(indices, op.operands[1]), numbers, sizes, fill=None)


def or_empty(x: Array | None, variable: Variable) -> DuckArray:
    return np.empty(variable.tensor.shape) if x is None else x


RULES = {
    **{f.__name__: Rule(f) for f in (iota, concatenate, pad, gather, dynamic_update_slice)},
    **{f.__name__: Rule(f, vectorizes=True) for f in (constant, broadcast_in_dim, reshape)},
    # Their last operands are shapes, which are ignored since the result's type is static.
    **{f"dynamic_{f.__name__}": Rule(f) for f in (iota, broadcast_in_dim, reshape)},
    "chlo.constant": Rule(constant, vectorizes=True),
    "broadcast": Rule(lambda ctx, op, x: broadcast_to(x, op.type.shape)),
    "transpose": Rule(lambda ctx, op, x: data_movement.transpose(x, op.attributes["permutation"])),
    "reverse": Rule(lambda ctx, op, x: data_movement.flip(x, op.attributes["dimensions"])),
    "slice": Rule(static_slice),
    "dynamic_slice": Rule(
        lambda ctx, op, x, *starts: hlo.dynamic_slice(x, starts, op.type.shape) if starts else x
    ),
    "get_dimension_size": Rule(
        lambda ctx, op, x: op.operands[0].tensor.shape[op.attributes["dimension"]]
    ),
}
