"""A chip's place in its mesh, and how a kernel names the other chips."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tpusim.core.isa import CORES_PER_CHIP_ID
from tpusim.errors import Error, suggest
from tpusim.ir import Value, ops
from tpusim.ir.builder import active, emit
from tpusim.lang.bounds import holding
from tpusim.trace.context import MESH_AXES, SLICE
from tpusim.trace.control_flow import as_index
from tpusim.trace.tracer import Array, ArrayLike

AxisNames: TypeAlias = str | tuple[str, ...]
DeviceId: TypeAlias = ArrayLike | Sequence[ArrayLike] | Mapping[AxisNames, ArrayLike]


def axis_size(axis: AxisNames | None = None) -> int:
    """The number of chips along an axis of the mesh, or along several, or in the whole run."""
    if axis is None:
        slice_ = SLICE.get()
        return slice_.chips if slice_ else math.prod(MESH_AXES.get({}).values())
    return math.prod(_mesh()[name] for name in _names(axis))


def axis_index(axis: AxisNames) -> Array:
    """This chip's index along an axis of the mesh, or along several in row-major order."""
    if not active().in_kernel:
        return Array(emit(ops.AxisIndex(axes=_names(axis))))
    return _row_major({name: _own_index(name) for name in _names(axis)})


def peer(device_id: DeviceId | None, core_index: ArrayLike | None) -> tuple[list[Value], bool]:
    """The operand that names a core, if one is needed, and whether it names a chip too."""
    core = [] if core_index is None else [as_index(core_index, "core_index")]
    if device_id is None:
        return core, False
    chip = _chip_of(device_id)
    if math.prod(_mesh().values()) == 1:
        return core, False
    for named in map(Array, core):
        _require_below(named, CORES_PER_CHIP_ID - 1, "core_index names a core that is not running")
    return [(chip * CORES_PER_CHIP_ID + (Array(core[0]) + 1 if core else 0)).value], True


def _chip_of(device_id: DeviceId) -> Array:
    """An axis that a dict leaves out keeps this chip's own index."""
    mesh = _mesh()
    if isinstance(device_id, tuple | list):
        if len(device_id) != len(mesh):
            raise Error(
                f"device_id has {len(device_id)} indices, and the mesh has the axes "
                f"{', '.join(mesh)}; give one for each, or a dict from some axes to their indices"
            )
        device_id = dict(zip(mesh, device_id, strict=True))
    given = device_id if isinstance(device_id, Mapping) else {tuple(mesh): device_id}
    indices: dict[str, Array] = {}
    for axis, index in given.items():
        names, size = _names(axis), axis_size(axis)
        joint = Array(as_index(index, "an index in device_id"))  # type: ignore[arg-type]
        problem = f"device_id is outside the mesh, which has {size} chips along {', '.join(names)}"
        _require_below(joint, size, f"{problem}; to go round a ring, take it modulo {size}")
        if names == tuple(mesh) and len(given) == 1:
            return joint
        for at, name in enumerate(names):
            if name in indices:
                raise Error(f"device_id gives the axis {name} twice; name it once")
            indices[name] = _digit(joint, [mesh[x] for x in names], at)
    return _row_major({x: indices[x] if x in indices else _own_index(x) for x in mesh})


def _own_index(name: str) -> Array:
    mesh = _mesh()
    if mesh[name] == 1:
        return Array(as_index(0, name))
    return _digit(Array(emit(ops.ChipIndex())), list(mesh.values()), list(mesh).index(name))


def _digit(number: Array, sizes: Sequence[int], at: int) -> Array:
    below, above = math.prod(sizes[at + 1 :]), math.prod(sizes[:at])
    number = number // below if below > 1 else number
    return number % sizes[at] if above > 1 else number


def _row_major(indices: Mapping[str, Array]) -> Array:
    total = Array(as_index(0, "an index"))
    for name, index in indices.items():
        total = index if total.value.constant == 0 else total * _mesh()[name] + index
    return total


def _require_below(index: Array, size: int, problem: str) -> None:
    for check in holding(np.logical_and(index >= 0, index < size), problem):
        active().add(check)


def _names(axis: AxisNames) -> tuple[str, ...]:
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    for name in names:
        if not isinstance(name, str) or name not in _mesh():
            raise Error(f"the mesh has no axis {name!r:.40}; {suggest(str(name), _mesh())}")
    return names


def _mesh() -> Mapping[str, int]:
    if (mesh := MESH_AXES.get(None)) is None:
        raise Error(
            "this code names a mesh axis or another chip, and it is not on a mesh; wrap it in "
            "tpusim.pod.per_chip, and run that with topology="
        )
    return mesh
