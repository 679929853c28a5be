"""Turns block specs into a kernel's operands."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tpusim.errors import Error
from tpusim.ir import Buffer, Operand, Region, Shape, Source, Space
from tpusim.ir.builder import constant, recording
from tpusim.ir.source_locations import located_errors
from tpusim.ir.verifier import verify
from tpusim.lang.refs import Ref
from tpusim.lang.specs import BlockSpec, Element, block_shapes
from tpusim.memory.layout import MAX_RANK
from tpusim.numerics.formats import INT32
from tpusim.trace.context import setting
from tpusim.trace.control_flow import as_index
from tpusim.trace.promotion import CAPTURE
from tpusim.trace.tracer import Array

MAX_LENGTH = 1 << 30  # an index, and the end of its block, must fit in int32
INDEX = Shape((), INT32)


def checked(buffer: Buffer) -> Buffer:
    if not 1 <= buffer.type.ndim < MAX_RANK:
        raise Error(f"{buffer.name} is {buffer.type}; give it 1 to {MAX_RANK - 1} dimensions")
    if max(buffer.type.shape) > MAX_LENGTH:
        raise Error(f"{buffer.name} is {buffer.type}; no dimension can be over {MAX_LENGTH:,}")
    if buffer.space is Space.SMEM and buffer.type.format.packing != 1:
        raise Error(f"SMEM holds int32 and f32, and {buffer.name} is {buffer.type}")
    return buffer


def resident(array: Buffer, space: Space, axes: int, source: Source | None) -> Operand:
    """An operand that is whole in `space` for as long as the kernel runs."""
    with recording([INDEX] * axes) as index_map:
        index_map.results = (constant(0),) * array.type.ndim
    block = array if space is Space.HBM else replace(array, space=space)
    return Operand(array, checked(block), array.type.shape, index_map, 0, source)


def blocked(array: Buffer, spec: BlockSpec, axes: int, prefetched: Sequence[Operand]) -> Operand:
    with located_errors(spec.source):
        space = spec.memory_space.space
        if space is Space.HBM:
            return resident(array, space, axes, spec.source)
        sizes, kind = block_shapes(spec, checked(array).type, array.name)
        block = checked(replace(array, type=kind, space=space))
        exact = [isinstance(size, Element) for size in spec.block_shape or ()]
        if any(exact) and array.role != "input":
            raise Error(f"tl.Element is for inputs, and {array.name} is an output; count blocks")
        # If any index counts elements, they all must.
        scales = [1 if not any(exact) or exact[axis] else n for axis, n in enumerate(sizes)]
        index_map = _trace_index_map(spec, array, axes, [Ref(p.block) for p in prefetched], scales)
        depth = spec.pipeline_mode.buffer_count
        return Operand(array, block, sizes, index_map, depth, spec.source, any(exact))


def spec_list(
    specs: BlockSpec | Sequence[BlockSpec | None] | None, count: int, role: str
) -> list[BlockSpec]:
    specs = [None] * count if specs is None else [specs] if isinstance(specs, BlockSpec) else specs
    listed = isinstance(specs, Sequence) and len(specs) == count
    if not listed or not all(isinstance(spec, BlockSpec | None) for spec in specs):
        raise Error(f"the kernel needs a tl.BlockSpec for each of its {count} {role}s")
    return [spec or BlockSpec() for spec in specs]


def _trace_index_map(
    spec: BlockSpec, array: Buffer, axes: int, refs: list[Ref], scales: list[int]
) -> Region:
    def refuse(_: object) -> NoReturn:
        raise Error("an index map cannot capture an array; pass it with num_scalar_prefetch")

    with recording([INDEX] * axes) as region, setting(CAPTURE, refuse):
        indices: Any = (0,) * array.type.ndim
        if spec.index_map:
            arguments = (*map(Array, region.parameters), *refs)
            try:
                inspect.signature(spec.index_map).bind(*arguments)
            except TypeError:
                raise Error(
                    f"the index map of {array.name} must take {axes} grid indices"
                    + (f" and {len(refs)} prefetched refs" if refs else "")
                ) from None
            indices = spec.index_map(*arguments)
        indices = indices if isinstance(indices, tuple | list) else [indices]
        if len(indices) != array.type.ndim:
            raise Error(f"the index map of {array.name} must give {array.type.ndim} indices")
        starts = [Array(as_index(index, "a block's index")) for index in indices]
        region.results = tuple(
            (start if scale == 1 else start * scale).value
            for start, scale in zip(starts, scales, strict=True)
        )
    verify(region)
    return region
