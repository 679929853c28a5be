"""Emits an op on one chip's shards. Most only change shape; some need the chip's index."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tpusim.ir import Op, Value, ops
from tpusim.ir.builder import active, emit
from tpusim.sparsecore.traced_bags import gains
from tpusim.spmd.partition_specs import Axes, Spec
from tpusim.spmd.reshard import Resharder, Sharded
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

_STAND_IN_ROWS = 64  # few enough to be fetched once, and one for each tile of the SparseCores


def partition_op(op: Op, operands: Sequence[Sharded], spec: Spec, resharder: Resharder) -> Value:
    """The chip's shard of the result, whose sharding is `spec`."""
    match op:
        case ops.Gather():
            return _gather(op, operands, resharder)
        case ops.DynamicSlice() | ops.DynamicUpdateSlice():
            return _dynamic(op, operands, spec, resharder)
        case ops.Scatter():
            return _scatter(op, operands, spec, resharder)
        case ops.Lookup():
            return partition_bags(op, operands, resharder)[0]
    kind = resharder.mesh.shard_type(op.result.type, spec)
    shard = emit(op.giving(kind).on(*(x.value for x in operands)))
    if isinstance(op, ops.Iota) and (axes := spec[op.axis]):
        return as_array(Array(shard) + resharder.axis_index(axes) * shard.type.shape[op.axis]).value
    return shard


def _gather(op: Op, operands: Sequence[Sharded], resharder: Resharder) -> Value:
    """A chip gives the rows that it has, and zeros for the others."""
    table, *indices = operands
    local, owned = _owned(op, table, indices, table.spec, resharder)
    picked = Array(emit(ops.Gather((table.value, *local))))
    if owned is None:
        return picked.value
    mask = reshape(owned, (-1, *[1] * (picked.ndim - 1)))
    return as_array(np.where(mask, picked, np.zeros((), picked.dtype))).value


def partition_bags(
    op: ops.BagOp, operands: Sequence[Sharded], resharder: Resharder
) -> tuple[Value, ...]:
    """An id of another chip's row takes one of this chip's first rows, with a weight of 0.

    Only plain sums can be put together from those over some rows, so a divisor joins the weights.
    """
    shards = [x.value for x in operands]
    if not (axes := operands[0].spec[0]):
        return active().add(op.on(*shards))
    table, given, offsets = map(Array, shards[:3])
    own = _local_ids(given, axes, rows := len(table), resharder)
    is_valid = (given >= 0) & (given < op.operands[0].type.shape[0])
    is_remote = ((own < 0) | (own >= rows)) & is_valid
    shards[1] = as_array(np.where(is_remote, given % min(rows, _STAND_IN_ROWS), own)).value
    weights = gains(given, offsets, next(map(Array, shards[op.arity :]), None), op.combiner)
    shards[op.arity :] = [as_array(np.where(is_remote, 0, weights)).value]
    return active().add(replace(op, operands=tuple(shards), combiner="sum"))


def _dynamic(op: Op, operands: Sequence[Sharded], spec: Spec, resharder: Resharder) -> Value:
    """A slice or an update. Where it has one element of a dimension, only that chip's counts."""
    x, is_update = operands[0], isinstance(op, ops.DynamicUpdateSlice)
    part = operands[1].spec if is_update else spec
    narrowed = tuple(() if kept else axes for axes, kept in zip(x.spec, part, strict=True))
    starts, owned = _owned(op, x, operands[1 + is_update :], narrowed, resharder)
    if not is_update:
        kind = resharder.mesh.shard_type(op.result.type, spec)
        found = Array(emit(op.giving(kind).on(x.value, *starts)))
        zero = np.zeros((), found.dtype)
        return as_array(found if owned is None else np.where(owned, found, zero)).value
    update = Array(operands[1].value)
    if owned is not None:
        old = emit(ops.DynamicSlice((x.value, *starts), shape=update.shape))
        update = as_array(np.where(owned, update, Array(old)))
    return emit(op.on(x.value, update.value, *starts))


def _owned(
    op: Op, x: Sharded, indices: Sequence[Sharded], spec: Spec, resharder: Resharder
) -> tuple[list[Value], Array | None]:
    """Indices that are clamped, as indices into a shard; and whether they lie in it, if unsure."""
    local, owned = [], None
    for dim, index in enumerate(indices):
        ids, axes, rows = Array(index.value), spec[dim], x.value.type.shape[dim]
        if axes:
            clamped = as_array(np.clip(ids, 0, op.operands[0].type.shape[dim] - 1))
            ids = _local_ids(clamped, axes, rows, resharder)
            inside = as_array((ids >= 0) & (ids < rows))
            owned = inside if owned is None else as_array(owned & inside)
        local.append(ids.value)
    return local, owned


def _scatter(op: Op, operands: Sequence[Sharded], spec: Spec, resharder: Resharder) -> Value:
    """A chip drops the updates for rows that it lacks."""
    table, updates, *indices = operands
    local = [
        _local_ids(Array(index.value), axes, rows, resharder)
        for index, axes, rows in zip(indices, spec, table.value.type.shape, strict=False)
    ]
    return emit(op.on(table.value, updates.value, *(x.value for x in local)))


def _local_ids(ids: Array, axes: Axes, rows: int, resharder: Resharder) -> Array:
    return as_array(ids - resharder.axis_index(axes) * rows if axes else ids)
