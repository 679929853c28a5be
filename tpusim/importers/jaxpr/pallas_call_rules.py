"""Turns a `pallas_call`, or a `pl.kernel`, into a `tl.kernel` whose body translates the jaxpr."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np
from jax._src.pallas.core import BlockMapping, GridMapping, Mesh
from jax._src.state.types import AbstractRef, AccumEffect, WriteEffect
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr

from tpusim import lang as tl
from tpusim.compiler.vliw.grid_spans import core_spans
from tpusim.importers.jaxpr.parameters import require_known_fields
from tpusim.importers.jaxpr.ref_rules import (
    allocate,
    as_declared,
    ref_names,
    scratch_for,
    space_of,
    stored_type,
)
from tpusim.importers.jaxpr.translator import Traits, Translator, rules, unsupported
from tpusim.importers.jaxpr.values import Key
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.graph import Kernel, Region
from tpusim.lang.specs import MemorySpace, Scratch
from tpusim.trace.context import setting
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

# From the body's axes, by number or by name, to the grid's. They differ where `vmap` added one.
_AXES: ContextVar[dict[Hashable, int]] = ContextVar("axes")

Refs = list[tl.Ref]


def _kernel_options(
    name: str | None, compiler_params: pl.CompilerParams, cost_estimate: pl.CostEstimate
) -> dict[str, object]:
    """The keywords of `tl.kernel` that `pallas_call` and `mpmd_map` set alike."""
    require_known_fields(compiler_params)
    require_known_fields(cost_estimate)
    flops = cost_estimate and cost_estimate.flops  # if it gives only bytes, we count the FLOPs
    return {
        "name": name,
        "vmem_limit_bytes": getattr(compiler_params, "vmem_limit_bytes", None),
        "cost_estimate": tl.CostEstimate(flops) if flops else None,
    }


def pallas_call(
    *operands: Array | Key[Array],
    jaxpr: Jaxpr,
    grid_mapping: GridMapping,
    input_output_aliases: Sequence[tuple[int, int]],
    out_avals: Sequence[ShapedArray],
    name: str | None,
    compiler_params: pl.CompilerParams,
    cost_estimate: pl.CostEstimate,
    translator: Translator,
    **_: object,
) -> list[Array]:
    options = _kernel_options(name, compiler_params, cost_estimate)
    if grid_mapping.num_dynamic_grid_bounds:
        raise unsupported("a grid whose size is traced", "give it the most, and skip with pl.when")
    grid, prefetched = grid_mapping.grid, grid_mapping.num_index_operands
    own = [axis for axis in range(len(grid)) if axis not in grid_mapping.vmapped_dims]
    semantics = getattr(compiler_params, "dimension_semantics", None) or ()
    shared = {axis for axis, kind in zip(own, semantics, strict=False) if _is_parallel(kind)}
    parallel = tuple(axis in shared or axis not in own for axis in range(len(grid)))
    axes = dict(enumerate(own)) | dict(zip(grid_mapping.grid_names or (), own, strict=False))
    scalars = [variable.aval for variable in jaxpr.invars[:prefetched]]
    mappings = [None] * prefetched + list(grid_mapping.block_mappings)
    written = _written(jaxpr)

    def prepare(refs: Refs) -> Refs:
        for number, mapping in enumerate(mappings):
            is_whole = mapping is None or mapping.has_trivial_window()
            if is_whole and number in written and _is_on_chip_input(refs[number]):
                refs[number] = _writable(refs[number], _is_first_step_on_core(grid, parallel))
        return refs

    specs = [_block_spec(translator, mapping, scalars) for mapping in grid_mapping.block_mappings]
    return _launch(
        translator,
        jaxpr,
        operands,
        specs,
        axes,
        dict(input_output_aliases),
        prepare,
        out_avals,
        options,
        grid,
        parallel,
    )


def mpmd_map(
    *operands: Array | Key[Array],
    meshes: Sequence[Mesh],
    jaxprs: Sequence[Jaxpr],
    input_output_aliases: Mapping[int, int],
    out_avals: Sequence[ShapedArray],
    name: str | None,
    compiler_params: pl.CompilerParams,
    cost_estimate: pl.CostEstimate,
    translator: Translator,
    **_: object,
) -> list[Array]:
    """`pl.kernel`: one step for each core of its mesh, on whole arrays."""
    options = _kernel_options(name, compiler_params, cost_estimate)
    if len(meshes) > 1 or type(meshes[0]).__name__ != "TensorCoreMesh":
        raise unsupported("a kernel for SparseCores", "use tpusim.sparsecore.lookup")
    (jaxpr,), sizes = jaxprs, meshes[0].shape
    count = len(operands) + len(out_avals)
    return _launch(
        translator,
        jaxpr,
        operands,
        [tl.BlockSpec(memory_space=space_of(ref.aval)) for ref in jaxpr.invars[:count]],
        {name: axis for axis, name in enumerate(sizes)},
        dict(input_output_aliases),
        lambda refs: refs,
        out_avals,
        options,
        tuple(sizes.values()),
        [True] * len(sizes),
    )


def _launch(
    translator: Translator,
    jaxpr: Jaxpr,
    operands: Sequence[Array | Key[Array]],
    specs: list[tl.BlockSpec],
    axes: dict[Hashable, int],
    aliases: dict[int, int],
    prepare: Callable[[Refs], Refs],
    outs: Sequence[ShapedArray],
    options: dict[str, Any],
    grid: tuple[int, ...],
    parallel: Sequence[bool],
) -> list[Array]:
    """`specs` are those of the inputs that are not prefetched, and then of the outputs."""
    avals = [variable.aval for variable in jaxpr.invars]
    inputs, source = len(operands), active().pinned[-1]
    prefetched = inputs + len(outs) - len(specs)
    keys = {at for at, x in enumerate(operands) if isinstance(x, Key)}
    arrays, specs = _with_keys_as_words(operands, specs, prefetched)
    spaces: list[MemorySpace] = [tl.SMEM] * prefetched + [spec.memory_space for spec in specs]

    def body(*given: tl.Ref) -> None:
        with sourced_from(source), setting(_AXES, axes):
            refs = list(given)
            for number, output in aliases.items():
                if spaces[number] is spaces[inputs + output] is tl.HBM:  # one memory, by two names
                    refs[number] = refs[inputs + output]
            declared = [
                Key(ref.at[0], ref.at[1]) if at in keys else as_declared(ref, avals[at])
                for at, ref in enumerate(prepare(refs))
            ]
            with_ordered_zeros(lambda: translator.run(jaxpr, declared), [])

    positional = inspect.Parameter.POSITIONAL_ONLY
    names = [inspect.Parameter(ref, positional) for ref in ref_names(jaxpr)]
    vars(body)["__signature__"] = inspect.Signature(names)
    types = list(map(stored_type, arrays, spaces))
    results = tl.kernel(
        body,
        list(map(stored_type, outs, spaces[inputs:])),
        in_specs=specs[: inputs - prefetched],
        out_specs=specs[inputs - prefetched :],
        scratch_shapes=list(map(scratch_for, avals[len(spaces) :])),
        num_scalar_prefetch=prefetched,
        input_output_aliases=aliases,
        grid=grid,
        dimension_semantics=["parallel" if flag else "arbitrary" for flag in parallel],
        **options | {"name": options["name"] or jaxpr.debug_info.func_name},
    )(*(reshape(x, t.shape).astype(t.format) for x, t in zip(arrays, types, strict=True)))
    return [reshape(result, aval.shape) for result, aval in zip(results, outs, strict=True)]


def _with_keys_as_words(
    operands: Sequence[Array | Key[Array]], specs: list[tl.BlockSpec], prefetched: int
) -> tuple[list[Array], list[tl.BlockSpec]]:
    """Random keys go whole into SMEM: their high words, and then their low ones."""
    specs = list(specs)
    for at, x in enumerate(operands[prefetched:]):
        if isinstance(x, Key):
            if specs[at].index_map is not None:
                raise unsupported("a block of random keys", "pass their jax.random.key_data")
            specs[at] = tl.BlockSpec(memory_space=tl.SMEM)
    return [as_array(np.stack(x)) if isinstance(x, Key) else x for x in operands], specs


def _is_parallel(semantics: object) -> bool:
    return bool(getattr(semantics, "value", semantics) in ("parallel", "core_parallel"))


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


def _written(jaxpr: Jaxpr) -> set[int]:
    """The numbers of the refs that the body stores or copies to."""
    effects = [effect for effect in jaxpr.effects if isinstance(effect, WriteEffect | AccumEffect)]
    return {number for number, ref in enumerate(jaxpr.invars) for e in effects if e.input is ref}


def _is_on_chip_input(ref: tl.Ref) -> bool:
    return ref.buffer.role == "input" and ref.buffer.space is not tl.HBM.space


def _is_first_step_on_core(grid: tuple[int, ...], parallel: tuple[bool, ...]) -> ArrayLike:
    outline = Kernel("", grid, parallel, (), (), (), Region(()), None, None, (), None)
    firsts = [span.indices(outline, 0) for span in core_spans(outline, tl.target().cores)]
    here = [[tl.program_id(axis) == at for axis, at in enumerate(first)] for first in firsts]
    return reduce(or_, (reduce(and_, matches, True) for matches in here))


def _writable(ref: tl.Ref, is_first_step: ArrayLike) -> tl.Ref:
    """Inputs are read-only here, so a body that keeps state in one gets a scratch copy of it."""
    copy = allocate(f"{ref.buffer.name} (written)", Scratch(ref.type, ref.buffer.space))

    def copy_word(number: Array | int, _: None) -> None:
        at = [number // math.prod(ref.shape[i + 1 :]) % n for i, n in enumerate(ref.shape)]
        copy[*at] = ref[*at]

    @tl.when(is_first_step)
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


RULES = rules(Traits.GRAPH_ONLY | Traits.SIGNLESS, pallas_call, mpmd_map) | rules(
    Traits.KERNEL_ONLY,
    program_id=lambda axis, **_: tl.program_id(_grid_axis(axis)),
    num_programs=lambda axis, **_: tl.num_programs(_grid_axis(axis)),
    axis_index=lambda axis_name, **_: tl.program_id(_grid_axis(axis_name)),
)
