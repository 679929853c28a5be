"""The rules of named axes: those of a kernel's grid, and those of a mesh of devices."""

from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar

from jax.sharding import get_abstract_mesh

from tpusim import lang as tl
from tpusim.errors import Error
from tpusim.importers.jaxpr.jax_internals import JaxprEqnContext
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.shardings import axis_label
from tpusim.importers.jaxpr.translator import Traits, rules
from tpusim.ir.builder import active
from tpusim.spmd import per_chip
from tpusim.spmd.partition_specs import Axes, Mesh
from tpusim.trace.context import MESH_AXES
from tpusim.trace.tracer import Array

# From a kernel's axes, by number or by name, to the grid's. They differ where `vmap` added one.
GRID_AXES: ContextVar[Mapping[Hashable, int]] = ContextVar("grid_axes")
# The index and size of each axis of the `emit_pipeline` around an equation. They hide the grid's
# own. Only the pipeline's body has indices.
PIPELINE_GRID: ContextVar[Sequence[tuple[Array | None, Array | int]]] = ContextVar("pipeline_grid")


def device_axes(context: JaxprEqnContext) -> dict[Hashable, int]:
    """The sizes of the axes of the `shard_map`s around an equation."""
    with context.manager:
        sizes: dict[Hashable, int] = dict(get_abstract_mesh().shape)
    known = set(map(axis_label, sizes))
    return sizes | {name: n for name, n in MESH_AXES.get({}).items() if name not in known}


def axis_sizes(context: JaxprEqnContext) -> dict[Hashable, int]:
    """Those of the named axes around an equation, which JAX needs to trace there again."""
    named = (item for item in GRID_AXES.get({}).items() if not isinstance(item[0], int))
    sizes = {name: tl.num_programs(axis) for name, axis in named}
    return device_axes(context) | {name: n for name, n in sizes.items() if isinstance(n, int)}


def device_mesh(names: Hashable, context: JaxprEqnContext) -> tuple[Mesh, Axes]:
    """The mesh around an equation, and its axes of one name or several."""
    mesh = Mesh({axis_label(name): size for name, size in device_axes(context).items()})
    axes = tuple(map(axis_label, names if isinstance(names, tuple) else (names,)))
    for axis in axes:
        if axis not in mesh.sizes:
            raise Error(f"the axis {axis!r} is not a mesh's; use it inside a shard_map over it")
    return mesh, axes


def axis_index(axis_name: Hashable, context: JaxprEqnContext, **_: object) -> Array | int:
    if axis_name in GRID_AXES.get({}):
        return tl.program_id(_grid_axis(axis_name))
    mesh, axes = device_mesh(axis_name, context)
    if mesh.size(axes) == 1:
        return 0
    return tl.axis_index(*axes) if active().in_kernel else per_chip.axis_index(mesh, axes)


def program_id(axis: int, **_: object) -> Array:
    if axis >= len(inner := PIPELINE_GRID.get(())):
        return tl.program_id(_grid_axis(axis))
    if (index := inner[axis][0]) is None:
        raise unsupported("program_id in an index map of emit_pipeline", "use the map's arguments")
    return index


def num_programs(axis: int, **_: object) -> Array | int:
    inner = PIPELINE_GRID.get(())
    return inner[axis][1] if axis < len(inner) else tl.num_programs(_grid_axis(axis))


def _grid_axis(axis: Hashable) -> int:
    if axis not in GRID_AXES.get({}):
        raise unsupported(f"the axis {axis!r}, which is not one of this grid's,", "pass its index")
    return GRID_AXES.get()[axis]


RULES = rules(Traits.KERNEL_ONLY, program_id, num_programs) | rules(Traits.NONE, axis_index)
