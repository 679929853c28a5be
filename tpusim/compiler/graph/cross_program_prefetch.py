"""XLA's cross-program prefetch: one argument is copied into VMEM whole, as the program starts.

XLA's memory space assignment takes the largest argument that dots multiply and that fits. The copy
is ahead of the first dot's DMAs in HBM's queue, so that dot waits for it, whichever one reads it.
Leaving out a table that is also gathered from is our own choice, which measured models bear out.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.ir import Op, Region, Space, Trait, Value, ops
from tpusim.memory.layout import hbm_bytes


class WholeArgument(NamedTuple):
    value: Value  # the argument, or the view of it that `reader` takes
    first_dot: Op
    reader: Op
    size_bytes: int


def cross_program_prefetch(
    region: Region, launches: Mapping[Op, Launch], spare: Mapping[Space, int]
) -> WholeArgument | None:
    arguments, dots, found = set(region.parameters), list[Op](), []
    for op in region.ops:
        is_prepared = isinstance(op, ops.Prepared) and op.of_argument
        if is_prepared or (isinstance(op, ops.Reshape) and op.operands[0] in arguments):
            arguments.add(op.result)
        elif isinstance(op, ops.Fusion) and any(map(_is_mxu_dot, op.body.ops)):
            dots.append(op)
            for value in (x for x in _multiplied(op) if x in arguments):
                size = hbm_bytes(value.type.shape, value.type.format)
                found += [WholeArgument(value, dots[0], op, size)] * (size <= spare[Space.VMEM])
    tables = {x for op in region.ops if _is_indirect(op) for x in op.operands}
    found = [whole for whole in found if whole.value not in tables]
    largest = max(found, key=lambda whole: whole.size_bytes, default=None)
    return largest if largest and not launches[largest.reader].kernel.aliases else None


def spare_beside(whole: WholeArgument | None, spare: Mapping[Space, int]) -> dict[Space, int]:
    return {**spare, Space.VMEM: spare[Space.VMEM] - whole.size_bytes} if whole else {**spare}


def _is_indirect(op: Op) -> bool:
    return isinstance(op, ops.Fusion) and any(x.has(Trait.INDIRECT) for x in op.body.ops)


def _is_mxu_dot(op: Op) -> bool:
    """XLA turns a product with a vector into a multiply and a reduce."""
    if not isinstance(op, ops.DotGeneral):
        return False
    a, b = (x.type for x in op.operands)
    return b.shape[-1] > 1 and max(a.shape[b.ndim - 2 : -1], default=1) > 1


def _multiplied(fusion: ops.Fusion) -> Iterator[Value]:
    """The operands whose elements all reach its dot, through casts and data movement alone."""
    body = fusion.body
    origins = dict(zip(body.parameters, fusion.operands, strict=True))
    for op in body.ops:
        known = [origins[x] for x in op.operands if x in origins]
        if _is_mxu_dot(op):
            yield from known[::-1]  # of two of a size, the weights
        elif known and op.has(Trait.CHEAP) and op.result.type.size == known[0].type.size:
            origins[op.result] = known[0]
