"""The rules of `pltpu.emit_pipeline`, where JAX records it as one primitive.

JAX's own emitter expands that into the loop, copies and semaphores that a TPU would run. The loop
calls the pipeline's body through a second primitive.
"""

from collections.abc import Iterator, Sequence
from inspect import Parameter, Signature, signature
from itertools import islice
from typing import Any

import jax
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.tree_util import PyTreeDef

from tpusim import lang as tl
from tpusim.importers.jaxpr.dma_rules import with_refs
from tpusim.importers.jaxpr.jax_internals import (
    GridMapping,
    JaxprEqnContext,
    TransformedRef,
    emitter,
    extend_axis_env_nd,
    is_dynamic_dim,
    tracing_grid_env,
    tracing_registry,
)
from tpusim.importers.jaxpr.mesh_rules import PIPELINE_GRID, axis_sizes
from tpusim.importers.jaxpr.tpu_device import on_chip
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue
from tpusim.trace.context import setting

# Later releases of JAX have a function for the expansion, and pass a body its place in the grid.
_HAS_EXPANDER = hasattr(emitter, "emit_pipeline_to_jaxpr")


def emit_pipeline(
    *operands: JaxValue,
    grid_mapping: GridMapping,
    avals_in: Sequence[AbstractValue],
    out: None,
    context: JaxprEqnContext,
    translator: Translator,
    **parameters: Any,
) -> None:
    """Every parameter goes to JAX's emitter."""
    axes, sizes = axis_sizes(context), []
    with on_chip(), context.manager, extend_axis_env_nd(axes.items()):
        if _HAS_EXPANDER:
            parameters |= dict(grid_names=tuple(axes), grid_sizes=tuple(axes.values()))
            loop = emitter.emit_pipeline_to_jaxpr(avals_in, grid_mapping=grid_mapping, **parameters)
        else:
            loop = _expanded(avals_in, grid_mapping, **parameters)
            first = sum(len(x.index_map_jaxpr.consts) for x in grid_mapping.block_mappings)
            sizes = _filled(grid_mapping.grid, iter(operands[first:]))
    with setting(PIPELINE_GRID, [(None, size) for size in sizes]):
        translator.run(loop, operands)


def _expanded(
    avals: Sequence[AbstractValue],
    mapping: GridMapping,
    *,
    body_jaxpr: Jaxpr,
    body_consts_len: int,
    args_tree: PyTreeDef,
    _static_grid_offsets: Sequence[object],
    _num_extra_dynamic: int,
    **options: object,
) -> ClosedJaxpr:
    """The operands are the index maps' constants, the grid's traced sizes and offsets, the body's
    constants, and the refs."""

    def loop(*operands: object) -> None:
        rest, specs = iter(operands), []
        for block in mapping.block_mappings:
            index_map = block.index_map_jaxpr
            closed = ClosedJaxpr(index_map.jaxpr, list(islice(rest, len(index_map.consts))))
            specs.append(block.replace(index_map_jaxpr=closed).to_block_spec())
        grid, offsets = _filled(mapping.grid, rest), _filled(_static_grid_offsets, rest)
        constants, inputs = list(islice(rest, body_consts_len)), mapping.num_inputs
        refs, _ = tracing_registry.flatten(args_tree.unflatten(rest), _is_ref)

        def body(indices: Sequence[object], *blocks: object) -> None:
            leaves, tree = tracing_registry.flatten((tuple(indices), constants, blocks))
            emitter.pipeline_body_p.bind(*leaves, jaxpr=body_jaxpr, in_tree=tree, num_inputs=inputs)

        run = emitter._emit_pipeline(
            body,
            grid=tuple(grid),
            in_specs=specs[:inputs],
            out_specs=specs[inputs:],
            _grid_offsets=tuple(offsets),
            _explicit_indices=True,
            **options,
        )
        with tracing_grid_env(mapping.grid, ()):
            run(*refs)

    # JAX would take two refs with the same abstract value, as an object, for aliases.
    return jax.make_jaxpr(loop)(*(aval.update() for aval in avals))


def _filled(sizes: Sequence[object], traced: Iterator[object]) -> list[Any]:
    return [next(traced) if is_dynamic_dim(size) else size for size in sizes]


def _is_ref(node: object) -> bool:
    return isinstance(node, TransformedRef)


def pipeline_body(
    *operands: JaxValue,
    jaxpr: Jaxpr,
    in_tree: PyTreeDef,
    num_inputs: int,
    translator: Translator,
    **_: object,
) -> None:
    step, constants, blocks = in_tree.unflatten(operands)
    place = jax.tree.leaves(step) if _HAS_EXPANDER else []
    grid = [(step[axis], size) for axis, (_, size) in enumerate(PIPELINE_GRID.get())]

    def run(*refs: tl.Ref) -> None:
        with setting(PIPELINE_GRID, grid):
            translator.run(jaxpr, [*constants, *place, *refs])

    with_refs(run, *blocks)


# The parameters that the emitter names count as read by the rule.
_READERS = emitter._emit_pipeline, getattr(emitter, "emit_pipeline_to_jaxpr", _expanded)
_READ = {name for reader in _READERS for name in signature(reader).parameters} | {"grid_mapping"}
vars(emit_pipeline)["__signature__"] = Signature(
    [Parameter(x, Parameter.KEYWORD_ONLY) for x in _READ]
)
RULES = rules(Traits.KERNEL_ONLY, emit_pipeline, pipeline_body)
