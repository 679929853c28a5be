"""Turns Pallas' description of an operand's blocks into a `tl.BlockSpec`."""

from collections.abc import Sequence
from typing import Any

from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Literal

from tpusim import lang as tl
from tpusim.importers.jaxpr.jax_internals import AbstractRef, BlockMapping
from tpusim.importers.jaxpr.parameters import require_known_fields
from tpusim.importers.jaxpr.ref_rules import as_declared, space_of
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.releases import block_aval
from tpusim.importers.jaxpr.translator import Translator
from tpusim.importers.jaxpr.values import DMA_SEMAPHORE, Key, is_key
from tpusim.ir.builder import active, sourced_from
from tpusim.lang.specs import MemorySpace
from tpusim.trace.tracer import Array


def operand_space(aval: AbstractRef | ShapedArray, unset: MemorySpace = tl.VMEM) -> MemorySpace:
    """`unset` is where a ref lives if it names no memory space."""
    if not isinstance(aval, AbstractRef):  # a scalar that the body captures
        return tl.SMEM
    if aval.dtype.name == DMA_SEMAPHORE:
        return tl.HBM  # by which `dma_rules` knows that it outlives the kernel
    if "semaphore" in str(aval.memory_space) or "sem" in aval.dtype.name:
        raise unsupported(
            "a regular semaphore that passes between kernels",
            "make it scratch, and wait for each signal in the kernel that sends it",
        )
    space = unset if aval.memory_space is None else space_of(aval)
    return tl.SMEM if is_key(aval.dtype) and space is not tl.HBM else space


def block_spec(
    translator: Translator,
    mapping: BlockMapping,
    grid: Sequence[object],
    scalars: Sequence[AbstractRef],
) -> tl.BlockSpec:
    """`scalars` are the prefetched refs, which an index map takes after the grid's indices."""
    require_known_fields(mapping)
    require_known_fields(mode := mapping.pipeline_mode or pl.Buffered(2))
    space, shape = operand_space(block_aval(mapping)), _block_shape(mapping)
    if space is tl.HBM:
        if not mapping.has_trivial_window():
            raise unsupported(
                "a block of an array that stays in HBM, which a TPU also refuses,",
                "give it no block shape, and slice the whole array's ref",
            )
        return tl.BlockSpec(memory_space=space)
    words = [len(Key._fields)] * is_key(mapping.array_aval.dtype)  # a last dimension
    shape, revisit = shape + words, mode.revisit is pl.RevisitMode.ANY
    if mapping.has_trivial_window():  # which Pallas gives one buffer
        once = tl.Buffered(1, revisit=revisit)
        return tl.BlockSpec(shape, memory_space=space, pipeline_mode=once)
    source = active().pinned[-1]

    def index_map(*given: Any) -> list[Array | int]:
        first = len(given) - len(scalars)
        with sourced_from(source):
            refs = map(as_declared, given[first:], scalars)
            indices = translator.run(mapping.index_map_jaxpr, [*given[:first], *refs])
            pairs = zip(indices, mapping.block_shape, strict=True)
            lows = [(index, getattr(size, "padding", (0,))[0]) for index, size in pairs]
            return [index - low if low else index for index, low in lows] + [0] * len(words)

    is_fixed = _is_only_block(mapping) or _has_fixed_index(mapping, grid)
    buffers = tl.Buffered(1 if is_fixed else mode.buffer_count, revisit=revisit)
    return tl.BlockSpec(shape, index_map, memory_space=space, pipeline_mode=buffers)


def _is_only_block(mapping: BlockMapping) -> bool:
    """Whether the block covers its array, so that its index cannot change."""
    return all(
        not isinstance(size, pl.Element) and getattr(size, "block_size", 1) >= length
        for size, length in zip(mapping.block_shape, mapping.array_aval.shape, strict=True)
    )


def _has_fixed_index(mapping: BlockMapping, grid: Sequence[object]) -> bool:
    """Whether its index map gives only constants, and the indices of axes that have one step."""
    jaxpr = mapping.index_map_jaxpr.jaxpr
    pairs = zip(jaxpr.invars, grid, strict=False)
    fixed = {index for index, size in pairs if isinstance(size, int) and size == 1}
    return all(isinstance(index, Literal) or index in fixed for index in jaxpr.outvars)


def _block_shape(mapping: BlockMapping) -> list[int | tl.Element | None]:
    sizes: list[int | tl.Element | None] = []
    for size in mapping.block_shape:
        if isinstance(size, pl.Squeezed):
            sizes.append(None)
        elif isinstance(size, pl.Blocked):
            sizes.append(size.block_size)
        elif isinstance(size, pl.Element):
            sizes.append(tl.Element(size.block_size))
        else:
            raise unsupported(
                f"a block size of {size} in a pallas_call, which a TPU also refuses,",
                "use a number, None or pl.Element, or move the block to pltpu.emit_pipeline",
            )
    return sizes
