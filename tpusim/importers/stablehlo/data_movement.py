"""The rules of the operations that make or move elements without computing on them."""

from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.importers.stablehlo.interpreter import Rule, Walk
from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.xla import indexing
from tpusim.trace import data_movement, hlo
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.promotion import as_array


def constant(walk: Walk, op: Operation) -> Any:
    array = op.attributes["value"]
    if not isinstance(array, np.ndarray):
        raise Error(f"a constant must be dense, not {array[:40]}")
    if array.size > 1 and any(array.strides):
        return as_array(array)
    scalar = as_array(array.flat[0])
    walk.numbers[scalar.value] = array.flat[0]
    return broadcast_to(scalar, array.shape)


def iota(walk: Walk, op: Operation, *_: Any) -> Any:
    return hlo.iota(op.type.shape, op.attributes["iota_dimension"])


def get_dimension_size(walk: Walk, op: Operation, x: Any) -> Any:
    return op.operands[0].type.shape[op.attributes["dimension"]]


def broadcast(walk: Walk, op: Operation, x: Any) -> Any:
    return broadcast_to(x, op.type.shape)


def broadcast_in_dim(walk: Walk, op: Operation, x: Any, *_: Any) -> Any:
    axes = op.attributes["broadcast_dimensions"]
    return x if walk.lifted else hlo.broadcast_in_dim(x, op.type.shape, axes)


def reshape(walk: Walk, op: Operation, x: Any, *_: Any) -> Any:
    return x if walk.lifted else data_movement.reshape(x, op.type.shape)


def transpose(walk: Walk, op: Operation, x: Any) -> Any:
    return data_movement.transpose(x, op.attributes["permutation"])


def reverse(walk: Walk, op: Operation, x: Any) -> Any:
    return data_movement.flip(x, op.attributes["dimensions"])


def static_slice(walk: Walk, op: Operation, x: Any) -> Any:
    bounds = (op.attributes[name] for name in ("start_indices", "limit_indices", "strides"))
    return x[tuple(map(slice, *bounds))]


def dynamic_slice(walk: Walk, op: Operation, x: Any, *starts: Any) -> Any:
    return hlo.dynamic_slice(x, starts, op.type.shape) if starts else x


def dynamic_update_slice(walk: Walk, op: Operation, x: Any, update: Any, *starts: Any) -> Any:
    if update is None:
        return x
    return hlo.dynamic_update_slice(x, update, starts) if starts else update


def concatenate(walk: Walk, op: Operation, *xs: Any) -> Any:
    return data_movement.concatenate([x for x in xs if x is not None], op.attributes["dimension"])


def pad(walk: Walk, op: Operation, x: Any, fill: Any) -> Any:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    if x is None:
        return broadcast_to(fill, op.type.shape)
    return hlo.pad(x, fill, list(zip(*(op.attributes[name] for name in names), strict=True)))


def gather(walk: Walk, op: Operation, x: Any, indices: Any) -> Any:
    numbers, sizes = op.attributes["dimension_numbers"], op.attributes["slice_sizes"]
    if x is None or 0 in sizes:
        raise Error("a gather from nothing has no defined result; give it slices of at least 1")
    return indexing.gather(x, index_vectors(op, 1, indices), numbers, sizes)


def index_vectors(op: Operation, position: int, indices: Any) -> Any:
    """Where each vector is empty, one of a single zero, which no axis reads, stands in for it."""
    if indices is not None:
        return indices
    return broadcast_to(0, [max(size, 1) for size in op.operands[position].type.shape])


_FIXED = (iota, get_dimension_size, broadcast, transpose, reverse, concatenate, pad, gather)
RULES = {
    **{rule.__name__: Rule(rule) for rule in (*_FIXED, dynamic_slice, dynamic_update_slice)},
    **{r.__name__: Rule(r, on_any_shape=True) for r in (constant, broadcast_in_dim, reshape)},
    # Their operands give shapes, which the fixed types of their results give too.
    **{f"dynamic_{rule.__name__}": Rule(rule) for rule in (iota, broadcast_in_dim, reshape)},
    "slice": Rule(static_slice),
    "chlo.constant": Rule(constant, on_any_shape=True),
}
