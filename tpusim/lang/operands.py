"""The buffers and operands of a kernel, and the limits on them."""

from dataclasses import replace

from tpusim.errors import Error
from tpusim.ir import Buffer, Operand, Shape, Source, Space
from tpusim.ir.builder import constant, recording
from tpusim.lang.refs import Ref
from tpusim.memory.layout import MAX_RANK
from tpusim.numerics.formats import INT32

MAX_LENGTH = 1 << 30  # an index, and the end of its block, must fit in int32
INDEX = Shape((), INT32)


def checked(buffer: Buffer) -> Buffer:
    if not 1 <= buffer.type.ndim < MAX_RANK:
        raise Error(f"{buffer.name} is {buffer.type}; give it at most {MAX_RANK - 1} dimensions")
    if max(buffer.type.shape) > MAX_LENGTH:
        raise Error(f"{buffer.name} is {buffer.type}; no dimension can be over {MAX_LENGTH:,}")
    return buffer


def resident(array: Buffer, space: Space, axes: int, source: Source | None) -> Operand:
    """An operand that is whole in `space` for as long as the kernel runs."""
    with recording([INDEX] * axes) as index_map:
        index_map.results = (constant(0),) * array.type.ndim
    block = array if space is Space.HBM else replace(array, space=space)
    return Operand(array, checked(block), array.type.shape, index_map, 0, source)


def stored(kind: Shape) -> Shape:
    """Memory holds a scalar as a vector of one."""
    return kind if kind.ndim else Shape(1, kind.format)


def ref_to(buffer: Buffer, ndim: int) -> Ref:
    """A buffer always has a dimension along its lanes, though the body may not see it."""
    return Ref(buffer) if ndim == buffer.type.ndim else Ref(buffer).at[..., 0]
