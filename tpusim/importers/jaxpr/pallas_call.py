"""Turns a `pallas_call`, or a `pl.kernel`, into a `tl.kernel` whose body walks the jaxpr."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce, wraps
from operator import and_, or_
from typing import Any

import numpy as np
from jax._src.state.types import AccumEffect, WriteEffect
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr

from tpusim import lang as tl
from tpusim.compiler.vliw.grid_spans import core_spans
from tpusim.importers.jaxpr.interpreter import (
    GRAPH_RULES,
    KERNEL_RULES,
    SIGN_BLIND,
    Rule,
    unsupported,
    walk,
)
from tpusim.importers.jaxpr.parameters import require_known_fields
from tpusim.importers.jaxpr.refs import (
    allocate,
    as_declared,
    ref_names,
    scratch_for,
    space_of,
    stored_type,
)
from tpusim.importers.jaxpr.values import Key
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.graph import Kernel, Region
from tpusim.lang.specs import MemorySpace, Scratch
from tpusim.trace.context import setting
from tpusim.trace.data_movement import reshape

# The grid axis for each axis that the body knows, by number or by name. `vmap` adds others.
_AXES: ContextVar[dict[Any, int]] = ContextVar("axes")

Refs = list[tl.Ref]


def _kernel_rule(rule: Rule) -> Rule:
    """Gives a rule, as `options`, what both kinds of call ask of `tl.kernel`."""

    @wraps(rule)
    def apply(
        *operands: Any, name: Any, compiler_params: Any, cost_estimate: Any, **others: Any
    ) -> Any:
        require_known_fields(compiler_params)
        require_known_fields(cost_estimate)
        # An estimate that gives only bytes leaves the FLOPs to be counted.
        flops = cost_estimate and cost_estimate.flops
        options = {
            "name": name,
            "vmem_limit_bytes": getattr(compiler_params, "vmem_limit_bytes", None),
            "cost_estimate": tl.CostEstimate(flops) if flops else None,
        }
        return rule(*operands, compiler_params=compiler_params, options=options, **others)

    return apply


@_kernel_rule
def pallas_call(
    *operands: Any,
    jaxpr: Jaxpr,
    grid_mapping: Any,
    input_output_aliases: Sequence[tuple[int, int]],
    out_avals: Sequence[Any],
    compiler_params: Any,
    options: dict[str, Any],
    **_: Any,
) -> list[Any]:
    if grid_mapping.num_dynamic_grid_bounds:
        raise unsupported("a grid whose size is traced", "give it the most, and skip with pl.when")
    grid, prefetched = grid_mapping.grid, grid_mapping.num_index_operands
    own = [axis for axis in range(len(grid)) if axis not in grid_mapping.vmapped_dims]
    words = getattr(compiler_params, "dimension_semantics", None) or ()
    shared = {axis for axis, word in zip(own, words, strict=False) if _is_parallel(word)}
    parallel = tuple(axis in shared or axis not in own for axis in range(len(grid)))
    axes = dict(enumerate(own)) | dict(zip(grid_mapping.grid_names or (), own, strict=False))
    scalars = [variable.aval for variable in jaxpr.invars[:prefetched]]
    mappings = [None] * prefetched + list(grid_mapping.block_mappings)
    written = _written(jaxpr)

    def prepare(refs: Refs) -> Refs:
        for number, mapping in enumerate(mappings):
            stays = mapping is None or mapping.has_trivial_window()
            if stays and number in written and _is_staged_input(refs[number]):
                refs[number] = _writable(refs[number], _starts_a_core(grid, parallel))
        return refs

    specs = [_block_spec(mapping, scalars) for mapping in grid_mapping.block_mappings]
    return _launch(
        jaxpr,
        operands,
        specs,
        axes,
        dict(input_output_aliases),
        prepare,
        out_avals,
        **options,
        grid=grid,
        dimension_semantics=["parallel" if flag else "arbitrary" for flag in parallel],
    )


@_kernel_rule
def mpmd_map(
    *operands: Any,
    meshes: Sequence[Any],
    jaxprs: Sequence[Jaxpr],
    input_output_aliases: Any,
    out_avals: Sequence[Any],
    options: dict[str, Any],
    **_: Any,
) -> list[Any]:
    """`pl.kernel`: one step for each core of its mesh, on whole arrays."""
    if len(meshes) > 1 or type(meshes[0]).__name__ != "TensorCoreMesh":
        raise unsupported("a kernel for SparseCores", "use tpusim.sparsecore.lookup")
    (jaxpr,), sizes = jaxprs, meshes[0].shape
    count = len(operands) + len(out_avals)
    return _launch(
        jaxpr,
        operands,
        [tl.BlockSpec(memory_space=space_of(ref.aval)) for ref in jaxpr.invars[:count]],
        {name: axis for axis, name in enumerate(sizes)},
        dict(input_output_aliases),
        lambda refs: refs,
        out_avals,
        **options,
        grid=tuple(sizes.values()),
        dimension_semantics=["parallel"] * len(sizes),
    )


def _launch(
    jaxpr: Jaxpr,
    operands: Sequence[Any],
    specs: list[tl.BlockSpec],
    axes: dict[Any, int],
    aliases: dict[int, int],
    prepare: Callable[[Refs], Refs],
    outs: Sequence[Any],
    name: str | None,
    **options: Any,
) -> list[Any]:
    """`specs` are those of the inputs that are not prefetched, and then of the outputs."""
    avals = [variable.aval for variable in jaxpr.invars]
    inputs, source = len(operands), active().pinned[-1]
    prefetched = inputs + len(outs) - len(specs)
    keys = {at for at, x in enumerate(operands) if isinstance(x, Key)}
    operands, specs = _with_keys_as_words(operands, specs, prefetched)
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
            with_ordered_zeros(lambda: walk(jaxpr, declared), [])

    positional = inspect.Parameter.POSITIONAL_ONLY
    names = [inspect.Parameter(ref, positional) for ref in ref_names(jaxpr)]
    vars(body)["__signature__"] = inspect.Signature(names)
    types = list(map(stored_type, operands, spaces))
    results = tl.kernel(
        body,
        list(map(stored_type, outs, spaces[inputs:])),
        in_specs=specs[: inputs - prefetched],
        out_specs=specs[inputs - prefetched :],
        scratch_shapes=list(map(scratch_for, avals[len(spaces) :])),
        num_scalar_prefetch=prefetched,
        input_output_aliases=aliases,
        name=name or jaxpr.debug_info.func_name,
        **options,
    )(*(reshape(x, t.shape).astype(t.format) for x, t in zip(operands, types, strict=True)))
    return [reshape(result, aval.shape) for result, aval in zip(results, outs, strict=True)]


def _with_keys_as_words(
    operands: Sequence[Any], specs: list[tl.BlockSpec], prefetched: int
) -> tuple[list[Any], list[tl.BlockSpec]]:
    """Random keys go whole into SMEM: their high words, and then their low ones."""
    words, specs = list(operands), list(specs)
    for at, x in enumerate(operands):
        if isinstance(x, Key):
            words[at] = np.stack(x)
            if at >= prefetched:
                if specs[at - prefetched].index_map is not None:
                    raise unsupported("a block of random keys", "pass their jax.random.key_data")
                specs[at - prefetched] = tl.BlockSpec(memory_space=tl.SMEM)
    return words, specs


def _is_parallel(word: Any) -> bool:
    return bool(getattr(word, "value", word) in ("parallel", "core_parallel"))


def _block_spec(mapping: Any, scalars: Sequence[Any]) -> tl.BlockSpec:
    require_known_fields(mapping)
    require_known_fields(mapping.pipeline_mode)
    space = space_of(mapping.transformed_block_aval)
    if space is tl.HBM and not mapping.has_trivial_window():
        raise unsupported("a block of an array that stays in HBM", "slice the whole array's ref")
    if space is tl.HBM or mapping.has_trivial_window():  # which Pallas gives one buffer
        shape = None if space is tl.HBM else _block_shape(mapping) or None
        return tl.BlockSpec(shape, memory_space=space, pipeline_mode=tl.Buffered(1))
    source = active().pinned[-1]

    def index_map(*given: Any) -> list[Any]:
        first = len(given) - len(scalars)
        with sourced_from(source):
            refs = map(as_declared, given[first:], scalars)
            indices = walk(mapping.index_map_jaxpr, [*given[:first], *refs])
            pairs = zip(indices, mapping.block_shape, strict=True)
            lows = [(index, getattr(size, "padding", (0,))[0]) for index, size in pairs]
            return [index - low if low else index for index, low in lows]

    buffers = tl.Buffered(mapping.pipeline_mode.buffer_count if mapping.pipeline_mode else 2)
    return tl.BlockSpec(_block_shape(mapping), index_map, memory_space=space, pipeline_mode=buffers)


def _block_shape(mapping: Any) -> list[Any]:
    sizes: list[Any] = []
    for size in mapping.block_shape:
        if isinstance(size, pl.Squeezed):
            sizes.append(None if len(sizes) + 1 < len(mapping.block_shape) else 1)
        elif isinstance(size, pl.Blocked | pl.Element):
            sizes.append(
                tl.Element(size.block_size) if type(size) is pl.Element else size.block_size
            )
        else:
            raise unsupported(f"a block size of {size}", "use a number, None or pl.Element")
    return sizes


def _written(jaxpr: Jaxpr) -> set[int]:
    """The numbers of the refs that the body stores or copies to."""
    effects = [effect for effect in jaxpr.effects if isinstance(effect, WriteEffect | AccumEffect)]
    return {number for number, ref in enumerate(jaxpr.invars) for e in effects if e.input is ref}


def _is_staged_input(ref: tl.Ref) -> bool:
    return ref.buffer.role == "input" and ref.buffer.space is not tl.HBM.space


def _starts_a_core(grid: tuple[int, ...], parallel: tuple[bool, ...]) -> Any:
    """Whether this step is the first that its core runs."""
    outline = Kernel("", grid, parallel, (), (), (), Region(()), None, None, (), None)
    firsts = [span.indices(outline, 0) for span in core_spans(outline, tl.target().cores)]
    here = [[tl.program_id(axis) == at for axis, at in enumerate(first)] for first in firsts]
    return reduce(or_, (reduce(and_, matches, True) for matches in here))


def _writable(ref: tl.Ref, is_first_step: Any) -> tl.Ref:
    """Inputs are read-only here, so the body gets a copy of one that it keeps its state in."""
    copy = allocate(f"{ref.buffer.name} (written)", Scratch(ref.type, ref.buffer.space))

    def copy_word(number: Any, _: None) -> None:
        at = [number // math.prod(ref.shape[i + 1 :]) % n for i, n in enumerate(ref.shape)]
        copy[*at] = ref[*at]

    @tl.when(is_first_step)
    def _() -> None:
        if ref.buffer.space is tl.SMEM.space:
            tl.fori_loop(0, ref.size, copy_word, unroll=8)
        else:
            copy[...] = ref[...]

    return copy


def _grid_axis(axis: Any) -> int:
    if axis not in _AXES.get({}):
        raise unsupported(f"the axis {axis!r}, which is not one of this grid's,", "pass its index")
    return _AXES.get()[axis]


GRAPH_RULES.update(pallas_call=pallas_call, mpmd_map=mpmd_map)
KERNEL_RULES.update(
    program_id=lambda axis, **_: tl.program_id(_grid_axis(axis)),
    num_programs=lambda axis, **_: tl.num_programs(_grid_axis(axis)),
    axis_index=lambda axis_name, **_: tl.program_id(_grid_axis(axis_name)),
)
SIGN_BLIND.update(("pallas_call", "mpmd_map"))
