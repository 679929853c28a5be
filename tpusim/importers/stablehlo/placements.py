"""A module's shardings, as annotations for the partitioner. On one chip they do nothing."""

from functools import lru_cache

from tpusim.importers.stablehlo.module import Devices
from tpusim.importers.stablehlo.sharding_text import (
    Placement,
    is_shardy,
    mesh_of_tiles,
    read_hlo,
    read_shardy,
)
from tpusim.spmd.partition_specs import Mesh, without
from tpusim.spmd.per_chip import auto_axes, constrained, sharding_slice
from tpusim.trace.tracer import Array


def placement(text: str, ndim: int, devices: Devices) -> Placement | None:
    return read_shardy(text, ndim) if is_shardy(text) else read_hlo(text, ndim, hlo_mesh(devices))


@lru_cache(maxsize=8)
def hlo_mesh(devices: Devices) -> Mesh:
    return mesh_of_tiles(devices.tilings, devices.partitions)


def placed(x: Array, text: str, devices: Devices) -> Array:
    """An unreduced array stays partial until its sum is needed."""
    if not x.ndim or not (slice_ := sharding_slice()):
        return x
    found = placement(text, x.ndim, devices)
    if not found or found.mesh.chips == 1 or found.unreduced:
        return x
    found.mesh.require_slice(slice_)
    manual = tuple(axis for axis in found.mesh.sizes if axis not in auto_axes(found.mesh))
    return constrained(x, found.mesh, without(found.spec, manual), found.open_dims)
