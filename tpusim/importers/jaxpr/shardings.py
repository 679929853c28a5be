"""JAX's meshes and shardings, as annotations for the partitioner. On one chip they do nothing."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeGuard

from jax.core import AbstractValue
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.sharding import Mesh as DeviceMesh

from tpusim.errors import Error
from tpusim.ici.topology import Slice
from tpusim.importers.jaxpr.values import JaxValue, Key
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, replicated
from tpusim.spmd.per_chip import auto_axes, constrained, sharding_slice
from tpusim.trace.tracer import Array

# The parameters by which an equation on explicit axes states its result's sharding.
_STATED = ("out_sharding", "sharding", "dst_sharding")


def axis_label(name: Hashable) -> str:
    """JAX lets any object name an axis. That of a `pmap` with no name shows its address."""
    return name if isinstance(name, str) else re.sub(r" (at )?0x\w+", "", repr(name))


def mesh_of(mesh: DeviceMesh | AbstractMesh) -> Mesh:
    return Mesh({axis_label(name): size for name, size in mesh.shape.items()})


def require_devices(mesh: Mesh, slice_: Slice) -> None:
    """A mesh of `jax.devices()` has one device, unless JAX was asked for more."""
    if mesh.chips == 1 < slice_.chips:
        raise Error(
            f"the mesh {mesh} has one device, and the {slice_.name} slice has {slice_.chips:,} "
            f"chips; set JAX_NUM_CPU_DEVICES={slice_.chips} before JAX starts and make the mesh of "
            "them all, or use an AbstractMesh"
        )
    mesh.require_slice(slice_)


def axes_among(entry: object, among: Collection[str]) -> Axes:
    """Of a name, several or none."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    names = entry if isinstance(entry, tuple | frozenset) else (entry,)
    return tuple(label for label in map(axis_label, names) if label in among)


def spec_of(spec: PartitionSpec, ndim: int, among: Collection[str]) -> Spec:
    return (*(axes_among(entry, among) for entry in _entries(spec)), *replicated(ndim))[:ndim]


def _entries(spec: Any) -> tuple[object, ...]:
    return tuple(spec.partitions)


def spreads(sharding: object) -> TypeGuard[NamedSharding]:
    """Whether it places an array on several devices, or would if its mesh had more than one."""
    if not isinstance(sharding, NamedSharding):
        return False
    labels = mesh_of(sharding.mesh).sizes
    return sharding.mesh.size > 1 or any(axes_among(x, labels) for x in _entries(sharding.spec))


def sharding_of(array: object) -> NamedSharding | None:
    """Of an array or a `ShapeDtypeStruct`, if it `spreads`."""
    sharding = getattr(array, "sharding", None)
    return sharding if spreads(sharding) else None


def placed(x: JaxValue, sharding: object) -> JaxValue:
    """`x`, sharded so from here on. An unreduced array stays partial until its sum is needed."""
    if not spreads(sharding) or not (slice_ := sharding_slice()) or sharding.spec.unreduced:
        return x
    if isinstance(x, Key):
        return Key(*(placed(word, sharding) for word in x))  # type: ignore[arg-type]
    if not isinstance(x, Array):
        return x
    require_devices(mesh := mesh_of(sharding.mesh), slice_)
    entries = enumerate(_entries(sharding.spec))
    open_dims = [dim for dim, entry in entries if entry is PartitionSpec.UNCONSTRAINED]
    return constrained(x, mesh, spec_of(sharding.spec, x.ndim, auto_axes(mesh)), open_dims)


def as_stated(x: JaxValue, aval: AbstractValue, parameters: Mapping[str, object]) -> JaxValue:
    """The result of an equation, sharded as its type says if the program chose that."""
    stated = (parameters.get(name) for name in _STATED)
    is_chosen = any(spreads(each) and each.mesh.explicit_axes for each in stated)
    return placed(x, getattr(aval, "sharding", None)) if is_chosen else x
