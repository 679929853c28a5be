"""Turns a `pallas_call`, or a kernel on a mesh, into a `tl.kernel` that translates its jaxpr."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from numbers import Integral
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr

from tpusim import lang as tl
from tpusim.importers.jaxpr import mesh_rules, pipeline_rules, ref_rules, state_rules
from tpusim.importers.jaxpr.block_specs import block_spec, operand_space
from tpusim.importers.jaxpr.jax_internals import (
    AbstractRef,
    GridMapping,
    Mesh,
)
from tpusim.importers.jaxpr.parameters import require_known_fields
from tpusim.importers.jaxpr.ref_rules import as_declared, scratch_for, stored_type
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.releases import HAS_SHORT_BLOCKS
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import (
    JaxValue,
    Key,
    format_for,
    is_key,
    unpack_keys,
)
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir import Shape
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.source_locations import warn_portability
from tpusim.lang.blocks import SHORT_BLOCKS
from tpusim.lang.specs import MemorySpace
from tpusim.trace.context import setting
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

_PARALLEL = ("parallel", "core_parallel")

Operands = Sequence[Array | Key[Array]]


class _Plan(NamedTuple):
    """What `pallas_call` and `mpmd_map` each describe in their own way."""

    jaxpr: Jaxpr
    inputs: Operands
    specs: list[tl.BlockSpec]  # of the inputs that are not prefetched, and then of the outputs
    grid: tuple[int | Array, ...]
    parallel: tuple[bool, ...]
    axes: dict[Hashable, int]


def pallas_call(
    operands: Operands,
    jaxpr: Jaxpr,
    grid_mapping: GridMapping,
    compiler_params: pl.CompilerParams,
    translator: Translator,
    **_: object,
) -> _Plan:
    """Its first operands are the sizes of the grid's dynamic axes."""
    dynamic, prefetched = grid_mapping.num_dynamic_grid_bounds, grid_mapping.num_index_operands
    sizes = (reshape(x, ()) for x in operands[:dynamic] if isinstance(x, Array))
    grid = tuple(int(n) if isinstance(n, Integral) else next(sizes) for n in grid_mapping.grid)
    own = [axis for axis in range(len(grid)) if axis not in grid_mapping.vmapped_dims]
    semantics = getattr(compiler_params, "dimension_semantics", None) or ()
    kinds = dict(zip(own, (getattr(kind, "value", kind) for kind in semantics), strict=False))
    parallel = tuple(i not in own or kinds.get(i) in _PARALLEL for i in range(len(grid)))
    axes = dict(enumerate(own)) | dict(zip(grid_mapping.grid_names or (), own, strict=False))
    scalars, mappings = [x.aval for x in jaxpr.invars[:prefetched]], grid_mapping.block_mappings
    specs = [block_spec(translator, mapping, grid, scalars) for mapping in mappings]
    return _Plan(jaxpr, operands[dynamic:], specs, grid, parallel, axes)


def mpmd_map(
    operands: Operands,
    meshes: Sequence[Mesh],
    jaxprs: Sequence[Jaxpr],
    outputs: int,
    **_: object,
) -> _Plan:
    """`pl.kernel` and `core_map`: one step for each core of the mesh, on whole arrays."""
    if len(meshes) > 1 or type(meshes[0]).__name__ != "TensorCoreMesh":
        raise unsupported("a kernel for SparseCores", "use tpusim.sparsecore.lookup")
    (jaxpr,), sizes, inputs = jaxprs, meshes[0].shape, len(operands)
    if (cores := math.prod(sizes.values())) > tl.target().cores:
        warn_portability(
            f"the mesh has {cores} cores and the run has {tl.target().cores}, so its cores take "
            "turns; make the mesh with no num_cores",
            active().pinned[-1],
        )
    spaces = [operand_space(ref.aval, unset=tl.HBM) for ref in jaxpr.invars[: inputs + outputs]]
    specs = [tl.BlockSpec(memory_space=space, pipeline_mode=tl.Buffered(1)) for space in spaces]
    axes = {name: axis for axis, name in enumerate(sizes)}
    return _Plan(jaxpr, operands, specs, tuple(sizes.values()), (True,) * len(sizes), axes)


def _launch(
    planner: Callable[..., _Plan],
    *operands: Array | Key[Array],
    out_avals: Sequence[ShapedArray],
    input_output_aliases: Mapping[int, int] | Sequence[tuple[int, int]],
    name: str | None,
    cost_estimate: pl.CostEstimate,
    compiler_params: pl.CompilerParams,
    translator: Translator,
    **keywords: object,
) -> Operands:
    require_known_fields(compiler_params)
    require_known_fields(cost_estimate)
    source, aliases = active().pinned[-1], dict(input_output_aliases)
    keywords |= dict(compiler_params=compiler_params, translator=translator)
    plan = planner(operands, outputs=len(out_avals), **keywords)
    jaxpr, specs, inputs = plan.jaxpr, plan.specs, len(plan.inputs)
    avals = [variable.aval for variable in jaxpr.invars]
    prefetched = inputs + len(out_avals) - len(specs)
    arrays = [as_array(np.stack(x, -1)) if isinstance(x, Key) else x for x in plan.inputs]
    spaces: list[MemorySpace] = [tl.SMEM] * prefetched + [spec.memory_space for spec in specs]
    # A ref that stands for both an input and its alias is the output's.
    merged = {
        number: inputs + output
        for number, output in aliases.items()
        if planner is mpmd_map
        or spaces[number] is spaces[inputs + output] is tl.HBM
        or (
            number >= prefetched
            and _stays_on_chip(
                out_avals[output], specs[number - prefetched], specs[inputs + output - prefetched]
            )
        )
    }
    for number, output in merged.items():  # if it is on the chip, it is fetched and written back
        spec, in_place = specs[number - prefetched], tl.Buffered(1, revisit=True)
        specs[number - prefetched] = tl.BlockSpec(memory_space=tl.HBM)
        specs[output - prefetched] = replace(spec, pipeline_mode=in_place)

    def body(*given: tl.Ref) -> None:
        with sourced_from(source):
            refs = [given[merged.get(number, number)] for number in range(len(given))]
            declared = list(map(_as_declared, refs, avals))
            with_ordered_zeros(lambda: translator.run(jaxpr, declared), [])

    positional = inspect.Parameter.POSITIONAL_ONLY
    names = [inspect.Parameter(ref, positional) for ref in ref_rules.ref_names(jaxpr)]
    vars(body)["__signature__"] = inspect.Signature(names)
    flops = cost_estimate and cost_estimate.flops  # if it gives only bytes, we count the FLOPs
    # A TPU takes a limit above its VMEM: vLLM's tests ask for 100 MiB on v7 too, which has 64.
    limit_bytes = getattr(compiler_params, "vmem_limit_bytes", None)
    call = tl.kernel(
        body,
        [stored_type(x) if is_key(x.dtype) else Shape(x.shape, format_for(x)) for x in out_avals],
        grid=plan.grid,
        in_specs=specs[: inputs - prefetched],
        out_specs=specs[inputs - prefetched :],
        scratch_shapes=list(map(scratch_for, avals[len(spaces) :])),
        num_scalar_prefetch=prefetched,
        input_output_aliases=aliases,
        dimension_semantics=["parallel" if flag else "arbitrary" for flag in plan.parallel],
        vmem_limit_bytes=limit_bytes and min(limit_bytes, tl.target().chip.vmem_bytes),
        cost_estimate=tl.CostEstimate(flops) if flops else None,
        name=name or jaxpr.debug_info.func_name,
        skip_device_barrier=getattr(compiler_params, "skip_device_barrier", False),
    )
    with setting(mesh_rules.GRID_AXES, plan.axes), setting(SHORT_BLOCKS, HAS_SHORT_BLOCKS):
        results = zip(call(*arrays), out_avals, strict=True)
    return [unpack_keys(x) if is_key(aval.dtype) else x for x, aval in results]


def _stays_on_chip(result: ShapedArray, given: tl.BlockSpec, written: tl.BlockSpec) -> bool:
    """Whether an aliased result lives in VMEM or SMEM, and both of its refs are all of it."""
    is_on_chip = str(result.memory_space) in ("vmem", "smem")
    is_alike = (given.block_shape, given.memory_space) == (
        written.block_shape,
        written.memory_space,
    )
    return is_on_chip and is_alike and not (given.index_map or written.index_map)


def _as_declared(ref: tl.Ref, aval: AbstractRef | ShapedArray) -> JaxValue:
    """What the jaxpr takes: a ref or, for a scalar that the body captures, its value."""
    if not isinstance(aval, AbstractRef):
        return Key(ref[0], ref[1]) if is_key(aval.dtype) else ref[...]
    return as_declared(ref, aval)


# With `wraps`, the parameters that a planner names count as read by the rule.
_PLANNERS: tuple[Callable[..., _Plan], ...] = pallas_call, mpmd_map
_CALLS = [wraps(planner)(partial(_launch, planner)) for planner in _PLANNERS]
RULES = (
    rules(Traits.GRAPH_ONLY, *_CALLS) | mesh_rules.RULES | state_rules.RULES | pipeline_rules.RULES
)
