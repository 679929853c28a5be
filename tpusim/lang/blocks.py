"""Turns block specs into a kernel's operands."""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from tpusim.errors import Error
from tpusim.ir import Buffer, Operand, Region, Shape, Space
from tpusim.ir.source_locations import located_errors
from tpusim.ir.types import dimensions
from tpusim.ir.verifier import verify
from tpusim.lang.grids import Grid
from tpusim.lang.operands import checked, ref_to, resident, stored
from tpusim.lang.refs import Ref
from tpusim.lang.specs import VMEM, BlockSpec, Element
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.trace.context import setting
from tpusim.trace.control_flow import as_index
from tpusim.trace.promotion import CAPTURE
from tpusim.trace.tracer import Array

_TILE = (LANES, SUBLANES)  # from the last axis
# Set for a Pallas whose pipeline retiles blocks of 1, 2 or 4 rows, if those fill whole words.
SHORT_BLOCKS: ContextVar[bool] = ContextVar("short_blocks", default=False)


class Argument(NamedTuple):
    """An operand, as the body is given it."""

    operand: Operand
    ndim: int

    def ref(self) -> Ref:
        return ref_to(self.operand.block, self.ndim)


def unblocked(array: Buffer, space: Space, grid: Grid) -> Argument:
    """The whole array, which is in `space` for as long as the kernel runs."""
    in_memory = replace(array, type=stored(array.type))
    return Argument(resident(in_memory, space, len(grid.sizes), grid.source), array.type.ndim)


def blocked(array: Buffer, spec: BlockSpec, grid: Grid, prefetched: Sequence[Argument]) -> Argument:
    with located_errors(spec.source):
        space, mode, ndim = spec.memory_space.space, spec.pipeline_mode, array.type.ndim
        in_memory = checked(replace(array, type=stored(array.type)))
        if space is Space.HBM:
            return Argument(resident(in_memory, space, len(grid.sizes), spec.source), ndim)
        given = _block_shape(spec, array) or (None,)
        sizes = tuple(size or 1 for size in given)
        kind = Shape([*filter(None, given[:-1]), sizes[-1]], array.type.format)
        exact = [isinstance(size, Element) for size in spec.block_shape or ()]
        # If any index counts elements, they all must.
        scales = [1 if not any(exact) or exact[axis] else sizes[axis] for axis in range(ndim)]
        is_output = array.role == "output"
        operand = Operand(
            in_memory,
            checked(replace(array, type=kind, space=space)),
            sizes,
            _trace_index_map(spec, array, grid, prefetched, scales),
            1 if is_output and mode.revisit else mode.buffer_count,
            spec.source,
            by_element=any(exact),
            overlaps=is_output and any(exact),
            reloads=is_output and mode.revisit,
        )
        return Argument(operand, len(given) - given.count(None))


def spec_list(
    specs: BlockSpec | Sequence[BlockSpec | None] | None, count: int, role: str
) -> list[BlockSpec]:
    specs = [None] * count if specs is None else [specs] if isinstance(specs, BlockSpec) else specs
    listed = isinstance(specs, Sequence) and len(specs) == count
    if not listed or not all(isinstance(spec, BlockSpec | None) for spec in specs):
        raise Error(f"the kernel needs a tl.BlockSpec for each of its {count} {role}s")
    return [spec or BlockSpec() for spec in specs]


def _block_shape(spec: BlockSpec, buffer: Buffer) -> tuple[int | None, ...]:
    """A block's size along each of the array's dimensions, or `None` where that is squeezed."""
    array, name = buffer.type, buffer.name
    stated = array.shape if spec.block_shape is None else spec.block_shape
    given = tuple(size.block_size if isinstance(size, Element) else size for size in stated)
    if len(given) != array.ndim:
        raise Error(f"the block shape {given} of {name} needs a size for each dimension of {array}")
    sizes = dimensions([1 if size is None else size for size in given], f"the block of {name}")
    rows = sizes[-2] if len(sizes) > 1 else 0
    is_short = SHORT_BLOCKS.get() and rows in (1, 2, 4) and rows >= array.format.packing
    tile = _TILE[:1] if is_short else _TILE
    for size, whole, multiple in zip(sizes[::-1], array.shape[::-1], tile, strict=False):
        if size != whole and size % multiple and spec.memory_space == VMEM:
            raise Error(
                f"the hardware refuses the block shape {given} for {name}, which is {array}: the "
                f"last two sizes must be multiples of {SUBLANES} and {LANES}, or the array's own"
            )
    return tuple(None if x is None else size for x, size in zip(given, sizes, strict=True))


def _trace_index_map(
    spec: BlockSpec, array: Buffer, grid: Grid, prefetched: Sequence[Argument], scales: list[int]
) -> Region:
    def refuse(_: object) -> NoReturn:
        raise Error("an index map cannot capture an array; pass it with num_scalar_prefetch")

    with grid.recording() as region, setting(CAPTURE, refuse):
        indices: Any = (0,) * array.type.ndim
        if spec.index_map:
            arguments = (*map(Array, region.parameters), *(x.ref() for x in prefetched))
            try:
                inspect.signature(spec.index_map).bind(*arguments)
            except TypeError:
                raise Error(
                    f"the index map of {array.name} must take {len(grid.sizes)} grid indices"
                    + (f" and {len(prefetched)} prefetched refs" if prefetched else "")
                ) from None
            indices = spec.index_map(*arguments)
        indices = indices if isinstance(indices, tuple | list) else [indices]
        if len(indices) != array.type.ndim:
            raise Error(f"the index map of {array.name} must give {array.type.ndim} indices")
        starts = [Array(as_index(index, "a block's index")) for index in indices or [0]]
        region.results = tuple(
            (start if scale == 1 else start * scale).value
            for start, scale in zip(starts, scales or [1], strict=True)
        )
    verify(region)
    return region
