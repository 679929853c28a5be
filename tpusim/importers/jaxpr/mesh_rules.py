"""The rules of named axes: a kernel's grid, and `shard_map` over a mesh of one device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, get_abstract_mesh

from tpusim import lang as tl
from tpusim.errors import Error
from tpusim.importers.jaxpr.jax_internals import JaxprEqnContext
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue, zeros
from tpusim.trace.context import setting
from tpusim.trace.data_movement import reshape
from tpusim.trace.tracer import Array, DuckArray

# From a kernel's axes, by number or by name, to the grid's. They differ where `vmap` added one.
GRID_AXES: ContextVar[Mapping[Hashable, int]] = ContextVar("grid_axes")
_DEVICE_AXES: ContextVar[Mapping[Hashable, int]] = ContextVar("device_axes")  # and their sizes
# The index and size of each axis of the `emit_pipeline` around an equation. They hide the grid's
# own. Only the pipeline's body has indices.
PIPELINE_GRID: ContextVar[Sequence[tuple[Array | None, Array | int]]] = ContextVar("pipeline_grid")

Axes = Hashable | tuple[Hashable, ...]


def shard_map(
    *operands: JaxValue,
    jaxpr: Jaxpr,
    mesh: Mesh,
    translator: Translator,
    in_specs: object,
    out_specs: object,
    check_vma: bool,
    newly_manual_axes: object,
    **_: object,
) -> list[JaxValue]:
    """On one device, each shard is the whole array, whatever the specs."""
    if mesh.size > 1:
        raise Error(
            f"a program runs on one chip, and this shard_map is over {mesh.size} devices; "
            "give it a mesh of one, or see tpusim.pod"
        )
    with setting(_DEVICE_AXES, {**_DEVICE_AXES.get({}), **mesh.shape}):
        return translator.run(jaxpr, operands)


def device_axes(context: JaxprEqnContext) -> dict[Hashable, int]:
    """The sizes of the axes of the `shard_map`s around an equation."""
    with context.manager:
        return {**get_abstract_mesh().shape, **_DEVICE_AXES.get({})}


def axis_sizes(context: JaxprEqnContext) -> dict[Hashable, int]:
    """Those of the named axes around an equation, which JAX needs to trace there again."""
    named = (item for item in GRID_AXES.get({}).items() if not isinstance(item[0], int))
    sizes = {name: tl.num_programs(axis) for name, axis in named}
    return device_axes(context) | {name: n for name, n in sizes.items() if isinstance(n, int)}


def _require_one_device(axes: Axes, context: JaxprEqnContext) -> None:
    for axis in axes if isinstance(axes, tuple) else (axes,):
        if device_axes(context).get(axis) != 1:
            raise Error(
                f"a program runs on one chip, so the axis {axis!r} must be a mesh's, of size 1; "
                "take out its collectives, or see tpusim.pod"
            )


def axis_index(axis_name: Hashable, context: JaxprEqnContext, **_: object) -> Array | int:
    if axis_name in GRID_AXES.get({}):
        return tl.program_id(_grid_axis(axis_name))
    _require_one_device(axis_name, context)
    return 0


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


def _all_reduce(
    reduction: Callable[..., DuckArray],
    x: Array,
    *,
    axes: tuple[Hashable, ...],
    context: JaxprEqnContext,
    axis_index_groups: object = None,
    **_: object,
) -> DuckArray:
    """Where `vmap` made an axis, it is one of the array's own."""
    own = tuple(axis for axis in axes if isinstance(axis, int))
    _require_one_device(tuple(axis for axis in axes if axis not in own), context)
    return reduction(x, axis=own) if own else x


def _exchange(
    x: Array,
    *,
    axis_name: Axes,
    context: JaxprEqnContext,
    out: ShapedArray,
    perm: Sequence[tuple[int, int]] = ((0, 0),),
    # With one device, these say only where a dimension of size 1 comes or goes.
    axis_index_groups: object = None,
    axis_size: int = 1,
    all_gather_dimension: int = 0,
    scatter_dimension: int = 0,
    split_axis: int = 0,
    concat_axis: int = 0,
    source: int = 0,
    tiled: bool = False,
    **_: object,
) -> JaxValue:
    _require_one_device(axis_name, context)
    return reshape(x, out.shape) if perm else zeros(out)


_EXCHANGES = (
    "all_gather all_gather_invariant all_gather_reduced all_to_all pbroadcast ppermute "
    "reduce_scatter unreduced_reduce_scatter"
)
_RETYPINGS = (  # of how a value varies
    "pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p"
)
RULES = (
    rules(Traits.GRAPH_ONLY, shard_map)
    | rules(Traits.KERNEL_ONLY, program_id, num_programs)
    | rules(
        Traits.NONE,
        axis_index,
        pmax=partial(_all_reduce, np.max),
        pmin=partial(_all_reduce, np.min),
        **dict.fromkeys(("psum", "psum_invariant", "unreduced_psum"), partial(_all_reduce, np.sum)),
    )
    | rules(
        Traits.DATA_MOVEMENT,
        **dict.fromkeys(_EXCHANGES.split(), _exchange),
        **dict.fromkeys(_RETYPINGS.split(), lambda x, axes, **_: x),
    )
)
