"""Turns a `pallas_call`, or a `pl.kernel`, into a `tl.kernel` whose body translates the jaxpr."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, reduce, wraps
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr

from tpusim import lang as tl
from tpusim.compiler.vliw.grid_spans import core_spans
from tpusim.importers.jaxpr import ref_rules
from tpusim.importers.jaxpr.jax_internals import (
    AbstractRef,
    AccumEffect,
    BlockMapping,
    GridMapping,
    Mesh,
    WriteEffect,
)
from tpusim.importers.jaxpr.parameters import require_known_fields
from tpusim.importers.jaxpr.ref_rules import as_declared, scratch_for, space_of, stored_type
from tpusim.importers.jaxpr.translator import Traits, Translator, rules, unsupported
from tpusim.importers.jaxpr.values import Key
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir import Kernel, Region
from tpusim.ir.builder import active, sourced_from
from tpusim.lang.specs import MemorySpace, Scratch
from tpusim.trace.context import setting
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

# From the body's axes, by number or by name, to the grid's. They differ where `vmap` added one.
_AXES: ContextVar[dict[Hashable, int]] = ContextVar("axes")
_PARALLEL = ("parallel", "core_parallel")


class _Plan(NamedTuple):
    """What `pallas_call` and `mpmd_map` each describe in their own way."""

    jaxpr: Jaxpr
    specs: list[tl.BlockSpec]  # of the inputs that are not prefetched, and then of the outputs
    grid: tuple[int, ...]
    parallel: tuple[bool, ...]
    axes: dict[Hashable, int]
    stateful: Sequence[int] = ()  # the operands that are whole arrays, and that the body writes


def pallas_call(
    jaxpr: Jaxpr,
    grid_mapping: GridMapping,
    compiler_params: pl.CompilerParams,
    translator: Translator,
    **_: object,
) -> _Plan:
    if grid_mapping.num_dynamic_grid_bounds:
        raise unsupported("a grid whose size is traced", "give it the most, and skip with pl.when")
    grid, prefetched = grid_mapping.grid, grid_mapping.num_index_operands
    own = [axis for axis in range(len(grid)) if axis not in grid_mapping.vmapped_dims]
    semantics = getattr(compiler_params, "dimension_semantics", None) or ()
    kinds = dict(zip(own, (getattr(kind, "value", kind) for kind in semantics), strict=False))
    parallel = tuple(i not in own or kinds.get(i) in _PARALLEL for i in range(len(grid)))
    axes = dict(enumerate(own)) | dict(zip(grid_mapping.grid_names or (), own, strict=False))
    scalars, mappings = [x.aval for x in jaxpr.invars[:prefetched]], grid_mapping.block_mappings
    specs = [_block_spec(translator, mapping, scalars) for mapping in mappings]
    is_whole = [True] * prefetched + [mapping.has_trivial_window() for mapping in mappings]
    written = [e.input for e in jaxpr.effects if isinstance(e, WriteEffect | AccumEffect)]
    stateful = [i for i, whole in enumerate(is_whole) if whole and jaxpr.invars[i] in written]
    return _Plan(jaxpr, specs, grid, parallel, axes, stateful)


def mpmd_map(meshes: Sequence[Mesh], jaxprs: Sequence[Jaxpr], arity: int, **_: object) -> _Plan:
    """`pl.kernel`: one step for each core of its mesh, on whole arrays."""
    if len(meshes) > 1 or type(meshes[0]).__name__ != "TensorCoreMesh":
        raise unsupported("a kernel for SparseCores", "use tpusim.sparsecore.lookup")
    (jaxpr,), sizes = jaxprs, meshes[0].shape
    specs = [tl.BlockSpec(memory_space=space_of(ref.aval)) for ref in jaxpr.invars[:arity]]
    axes = {name: axis for axis, name in enumerate(sizes)}
    return _Plan(jaxpr, specs, tuple(sizes.values()), (True,) * len(sizes), axes)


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
) -> list[Array]:
    require_known_fields(compiler_params)
    require_known_fields(cost_estimate)
    inputs, source, aliases = len(operands), active().pinned[-1], dict(input_output_aliases)
    keywords |= dict(compiler_params=compiler_params, translator=translator)
    plan = planner(arity=inputs + len(out_avals), **keywords)
    jaxpr, specs = plan.jaxpr, plan.specs
    avals = [variable.aval for variable in jaxpr.invars]
    prefetched = inputs + len(out_avals) - len(specs)
    keys = [at for at, x in enumerate(operands) if isinstance(x, Key)]
    for at in (key - prefetched for key in keys if key >= prefetched):
        if specs[at].index_map is not None:
            raise unsupported("a block of random keys", "pass their jax.random.key_data")
        specs[at] = tl.BlockSpec(memory_space=tl.SMEM)  # the high words, and then the low ones
    arrays = [as_array(np.stack(x)) if isinstance(x, Key) else x for x in operands]
    spaces: list[MemorySpace] = [tl.SMEM] * prefetched + [spec.memory_space for spec in specs]

    def body(*given: tl.Ref) -> None:
        with sourced_from(source), setting(_AXES, plan.axes):
            refs = list(given)
            for number, output in aliases.items():
                if spaces[number] is spaces[inputs + output] is tl.HBM:  # one memory, by two names
                    refs[number] = refs[inputs + output]
            for number in plan.stateful:
                if number < inputs and spaces[number] is not tl.HBM:
                    refs[number] = _writable(refs[number], plan)
            declared = [
                Key(ref.at[0], ref.at[1]) if at in keys else as_declared(ref, avals[at])
                for at, ref in enumerate(refs)
            ]
            with_ordered_zeros(lambda: translator.run(jaxpr, declared), [])

    positional = inspect.Parameter.POSITIONAL_ONLY
    names = [inspect.Parameter(ref, positional) for ref in ref_rules.ref_names(jaxpr)]
    vars(body)["__signature__"] = inspect.Signature(names)
    types = list(map(stored_type, arrays, spaces))
    flops = cost_estimate and cost_estimate.flops  # if it gives only bytes, we count the FLOPs
    results = tl.kernel(
        body,
        list(map(stored_type, out_avals, spaces[inputs:])),
        grid=plan.grid,
        in_specs=specs[: inputs - prefetched],
        out_specs=specs[inputs - prefetched :],
        scratch_shapes=list(map(scratch_for, avals[len(spaces) :])),
        num_scalar_prefetch=prefetched,
        input_output_aliases=aliases,
        dimension_semantics=["parallel" if flag else "arbitrary" for flag in plan.parallel],
        vmem_limit_bytes=getattr(compiler_params, "vmem_limit_bytes", None),
        cost_estimate=tl.CostEstimate(flops) if flops else None,
        name=name or jaxpr.debug_info.func_name,
    )(*(reshape(x, t.shape).astype(t.format) for x, t in zip(arrays, types, strict=True)))
    return [reshape(result, aval.shape) for result, aval in zip(results, out_avals, strict=True)]


def _block_spec(
    translator: Translator, mapping: BlockMapping, scalars: Sequence[AbstractRef]
) -> tl.BlockSpec:
    require_known_fields(mapping)
    require_known_fields(mapping.pipeline_mode)
    space = space_of(mapping.transformed_block_aval)
    if space is tl.HBM and not mapping.has_trivial_window():
        raise unsupported("a block of an array that stays in HBM", "slice the whole array's ref")
    if space is tl.HBM or mapping.has_trivial_window():  # which Pallas gives one buffer
        shape = None if space is tl.HBM else _block_shape(mapping) or None
        return tl.BlockSpec(shape, memory_space=space, pipeline_mode=tl.Buffered(1))
    source = active().pinned[-1]

    def index_map(*given: Any) -> list[Array]:
        first = len(given) - len(scalars)
        with sourced_from(source):
            refs = map(as_declared, given[first:], scalars)
            indices = translator.run(mapping.index_map_jaxpr, [*given[:first], *refs])
            pairs = zip(indices, mapping.block_shape, strict=True)
            lows = [(index, getattr(size, "padding", (0,))[0]) for index, size in pairs]
            return [index - low if low else index for index, low in lows]

    buffers = tl.Buffered(mapping.pipeline_mode.buffer_count if mapping.pipeline_mode else 2)
    return tl.BlockSpec(_block_shape(mapping), index_map, memory_space=space, pipeline_mode=buffers)


def _block_shape(mapping: BlockMapping) -> list[int | tl.Element | None]:
    sizes: list[int | tl.Element | None] = []
    for size in mapping.block_shape:
        if isinstance(size, pl.Squeezed):
            sizes.append(None if len(sizes) + 1 < len(mapping.block_shape) else 1)
        elif isinstance(size, pl.Blocked):
            sizes.append(size.block_size)
        elif isinstance(size, pl.Element):
            sizes.append(tl.Element(size.block_size))
        else:
            raise unsupported(f"a block size of {size}", "use a number, None or pl.Element")
    return sizes


def _writable(ref: tl.Ref, plan: _Plan) -> tl.Ref:
    """Inputs are read-only here, so a body that keeps state in one gets a scratch copy of it."""
    outline = Kernel("", plan.grid, plan.parallel, (), (), (), Region(()), None, None, (), None)
    firsts = [span.indices(outline, 0) for span in core_spans(outline, tl.target().cores)]
    here = [[tl.program_id(axis) == at for axis, at in enumerate(first)] for first in firsts]
    is_first_step_on_core = reduce(or_, (reduce(and_, matches, True) for matches in here))
    copy = ref_rules.allocate(f"{ref.buffer.name} (written)", Scratch(ref.type, ref.buffer.space))

    def copy_word(number: Array | int, _: None) -> None:
        at = [number // math.prod(ref.shape[i + 1 :]) % n for i, n in enumerate(ref.shape)]
        copy[*at] = ref[*at]

    @tl.when(is_first_step_on_core)
    def _() -> None:
        if ref.buffer.space is tl.SMEM.space:
            tl.fori_loop(0, ref.size, copy_word, unroll=8)
        else:
            copy[...] = ref[...]

    return copy


def _grid_axis(axis: Hashable) -> int:
    if axis not in _AXES.get({}):
        raise unsupported(f"the axis {axis!r}, which is not one of this grid's,", "pass its index")
    return _AXES.get()[axis]


# With `wraps`, the parameters that a planner names count as read by the rule.
_CALLS = [wraps(planner)(partial(_launch, planner)) for planner in (pallas_call, mpmd_map)]
RULES = rules(Traits.GRAPH_ONLY | Traits.SIGNLESS, *_CALLS) | rules(
    Traits.KERNEL_ONLY,
    program_id=lambda axis, **_: tl.program_id(_grid_axis(axis)),
    num_programs=lambda axis, **_: tl.num_programs(_grid_axis(axis)),
    axis_index=lambda axis_name, **_: tl.program_id(_grid_axis(axis_name)),
)
