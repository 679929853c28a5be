"""The rules of JAX's collectives, over the axes of the `shard_map`s around them."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.core import ShapedArray

from tpusim.errors import Error
from tpusim.importers.jaxpr.jax_internals import JaxprEqnContext
from tpusim.importers.jaxpr.mesh_rules import device_mesh
from tpusim.importers.jaxpr.releases import PERMUTES_IN_MESH_ORDER
from tpusim.importers.jaxpr.translator import Traits, rules
from tpusim.ir import ops
from tpusim.ir.builder import active
from tpusim.spmd.partition_specs import Axes, Mesh
from tpusim.spmd.per_chip import Groups, collective
from tpusim.trace import hlo
from tpusim.trace.data_movement import expand_dims, reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def _among(names: Hashable, context: JaxprEqnContext) -> tuple[Mesh, Axes]:
    mesh, axes = device_mesh(names, context)
    if active().in_kernel and mesh.size(axes) > 1:
        raise Error(
            "a collective cannot run in a Pallas kernel; call it outside, or send the data with "
            "pltpu.make_async_remote_copy"
        )
    return mesh, axes


def _all_reduce(
    fold: str,
    x: Array,
    *,
    axes: tuple[Hashable, ...],
    context: JaxprEqnContext,
    axis_index_groups: Groups = None,
    **_: object,
) -> Array:
    """Where `vmap` made an axis, it is one of the array's own."""
    if own := tuple(axis for axis in axes if isinstance(axis, int)):
        x = as_array(getattr(np, fold).reduce(x, axis=own)).astype(x.dtype)
    among = _among(tuple(axis for axis in axes if axis not in own), context)
    return collective(ops.AllReduce, x, *among, axis_index_groups, fold=fold)


def _all_gather(
    x: Array,
    *,
    axis_name: Hashable,
    all_gather_dimension: int,
    tiled: bool,
    axis_size: int,
    context: JaxprEqnContext,
    axis_index_groups: Groups = None,
    **_: object,
) -> Array:
    x, among = x if tiled else expand_dims(x, all_gather_dimension), _among(axis_name, context)
    return collective(ops.AllGather, x, *among, axis_index_groups, join=all_gather_dimension)


def _reduce_scatter(
    x: Array,
    *,
    axis_name: Hashable,
    scatter_dimension: int,
    tiled: bool,
    axis_size: int,
    context: JaxprEqnContext,
    out: ShapedArray,
    axis_index_groups: Groups = None,
    **_: object,
) -> Array:
    among = *_among(axis_name, context), axis_index_groups
    part = collective(ops.ReduceScatter, x, *among, fold="add", split=scatter_dimension)
    return reshape(part, out.shape)


def all_to_all(
    x: Array,
    *,
    axis_name: Hashable,
    split_axis: int,
    concat_axis: int,
    axis_index_groups: Groups,
    tiled: bool,
    context: JaxprEqnContext,
    **_: object,
) -> Array:
    """JAX has already added the dimension that an untiled one needs."""
    among = *_among(axis_name, context), axis_index_groups
    return collective(ops.AllToAll, x, *among, split=split_axis, join=concat_axis)


def ppermute(
    x: Array,
    *,
    axis_name: Hashable,
    perm: Sequence[tuple[int, int]],
    context: JaxprEqnContext,
    **_: object,
) -> Array:
    mesh, axes = _among(axis_name, context)
    pairs = tuple((int(a) % mesh.size(axes), int(b) % mesh.size(axes)) for a, b in perm)
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise Error(f"ppermute's sources and destinations must be unique, not {perm!s:.80}")
    if PERMUTES_IN_MESH_ORDER:
        axes = tuple(axis for axis in mesh.sizes if axis in axes)
    return collective(ops.Permute, x, mesh, axes, None, pairs=pairs)


def pbroadcast(
    x: Array, *, axis_name: Hashable, source: int, context: JaxprEqnContext, **_: object
) -> Array:
    mesh, axes = _among(axis_name, context)
    pairs = tuple((source, target) for target in range(mesh.size(axes)))
    return collective(ops.Permute, x, mesh, axes, None, pairs=pairs)


def ragged_all_to_all(
    x: Array,
    output: Array,
    starts: Array,
    sizes: Array,
    targets: Array,
    received_sizes: Array,
    *,
    axis_name: Hashable,
    axis_index_groups: Groups,
    context: JaxprEqnContext,
    **_: object,
) -> Any:
    """The links move whole arrays, so each chip gathers every row and then picks its own."""
    among = *_among(axis_name, context), axis_index_groups
    rows = collective(ops.AllGather, x, *among, join=0)
    plans = as_array(np.stack([starts, targets], axis=1).astype(np.int32))
    plans = collective(ops.AllToAll, plans, *among, split=0, join=0)
    senders = np.arange(len(starts), dtype=np.int32) // (len(starts) * len(x) // len(rows))
    within = hlo.iota((len(output), len(starts)), 0) - plans[:, 1]
    is_sent = (within >= 0) & (within < received_sizes.astype(np.int32))
    sources = np.where(is_sent, within + plans[:, 0] + senders * len(x), -1).max(axis=1)
    is_written = reshape(as_array(sources >= 0), (-1, *[1] * (x.ndim - 1)))
    return np.where(is_written, hlo.gather(rows, [sources]), output)


_RETYPINGS = (  # of how a value varies
    "pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p"
)
RULES = (
    rules(Traits.GRAPH_ONLY, ragged_all_to_all)
    | rules(
        Traits.NONE,
        pmax=partial(_all_reduce, "maximum"),
        pmin=partial(_all_reduce, "minimum"),
        **dict.fromkeys(("psum", "psum_invariant", "unreduced_psum"), partial(_all_reduce, "add")),
        **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), _reduce_scatter),
    )
    | rules(
        Traits.DATA_MOVEMENT,
        *(all_to_all, ppermute, pbroadcast),
        **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), _all_gather),
        **dict.fromkeys(_RETYPINGS.split(), lambda x, axes, **_: x),
    )
)
