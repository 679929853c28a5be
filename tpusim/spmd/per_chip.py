"""Traces code for one chip of a mesh, and the collectives in it. The importers share these."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ici.topology import LONGEST_AXIS, Slice
from tpusim.ir import ops
from tpusim.ir.builder import active, emit, recording
from tpusim.spmd.annotations import Constrain, PerChip
from tpusim.spmd.partition_specs import Axes, Mesh, Spec
from tpusim.trace.context import MESH_AXES, SLICE, setting
from tpusim.trace.promotion import as_array, as_value
from tpusim.trace.tracer import Array

Groups = Sequence[Sequence[int]] | None

_AUTO: ContextVar[Axes] = ContextVar("auto", default=())  # of the per-chip code being traced


def sharding_slice() -> Slice | None:
    """The run's slice, unless the code that is being traced is all for one chip."""
    is_for_one = active().in_kernel or (MESH_AXES.get(None) is not None and not _AUTO.get())
    return None if is_for_one else SLICE.get()


def auto_axes(mesh: Mesh) -> Axes:
    """Those that per-chip code around has left to the partitioner."""
    return _AUTO.get() or tuple(axis for axis, size in mesh.sizes.items() if size > 1)


def manual_axes(mesh: Mesh) -> Axes:
    """In per-chip code, those that it may use."""
    return tuple(axis for axis, size in mesh.sizes.items() if size > 1 and axis not in _AUTO.get())


def needs_slice(what: str, devices: int) -> Error:
    if SLICE.get():
        return Error(f"{what} is over {devices} devices, in code for one chip; move it outside")
    sides = range(1, min(math.isqrt(devices), LONGEST_AXIS) + 1)
    rows = max(side for side in sides if devices % side == 0)
    return Error(
        f"{what} is over {devices} devices, and the run has one chip; give tpusim.run a slice: "
        f'topology="{rows}x{devices // rows}"'
    )


def constrained(x: Array, mesh: Mesh, spec: Spec, open_dims: Sequence[int] = ()) -> Array:
    """An axis that does not divide its dimension is left out."""
    spec = mesh.dividing(spec, x.type)
    return Array(emit(Constrain((x.value,), mesh=mesh, spec=spec, open_dims=tuple(open_dims))))


def call_per_chip(
    fn: Callable[[list[Array]], Sequence[Array]],
    args: Sequence[Array],
    mesh: Mesh,
    in_specs: Sequence[Spec],
    out_specs: Sequence[Spec],
    manual: Axes | None = None,
    partial: Sequence[Axes] | None = None,
) -> list[Array]:
    """`fn`, on the shards along the `manual` axes. By default those are all."""
    auto = tuple(axis for axis in auto_axes(mesh) if manual is not None and axis not in manual)
    types = [mesh.shard_type(x.type, spec) for x, spec in zip(args, in_specs, strict=True)]
    with (
        recording(types, nested=True) as body,
        setting(MESH_AXES, mesh.sizes),
        setting(_AUTO, auto),
    ):
        body.results = tuple(map(as_value, fn(list(map(Array, body.parameters)))))
    op = PerChip(
        tuple(x.value for x in args),
        regions=(body,),
        mesh=mesh,
        in_specs=list(in_specs),
        out_specs=list(out_specs),
        partial=list(partial or [()] * len(out_specs)),
        auto=auto,
    )
    return list(map(Array, active().add(op)))


def axis_index(mesh: Mesh, axes: Axes) -> Array:
    axes = tuple(axis for axis in axes if mesh.sizes[axis] > 1)
    return Array(emit(ops.AxisIndex(axes=axes))) if axes else as_array(np.int32(0))


def one_term(total: Array, mesh: Mesh, unreduced: Axes) -> Array:
    """Outside per-chip code an unreduced array is its sum, so here one chip takes all of it."""
    if not unreduced:
        return total
    return as_array(np.where(axis_index(mesh, unreduced) == 0, total, np.zeros((), total.dtype)))


def collective(
    kind: type[ops.Collective], x: Array, mesh: Mesh, axes: Axes, groups: Groups, **attributes: Any
) -> Array:
    """`groups` holds places along `axes`. A group of one chip has nothing to exchange."""
    axes, places = tuple(axis for axis in axes if mesh.sizes[axis] > 1), mesh.size(axes)
    listed = tuple(tuple(map(int, group)) for group in groups or [range(places)])
    if sorted(place for group in listed for place in group) != list(range(places)):
        raise Error(f"the groups {groups!s:.80} must name each of {places} devices once")
    if len(set(map(len, listed))) > 1:
        raise Error(f"the groups {groups!s:.80} differ in size; a TPU needs them to be equal")
    if len(listed[0]) == 1:
        return x if attributes.get("pairs", True) else as_array(np.zeros_like(x))
    own = None if listed == (tuple(range(places)),) else listed
    op = kind((x.value,), axes=axes, members=len(listed[0]), groups=own, **attributes)
    op.verify()
    return Array(emit(op))
