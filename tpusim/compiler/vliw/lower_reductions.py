"""Lowers a reduction, in the order that `tpusim.numerics.reduction` defines."""

from functools import reduce

import numpy as np

from tpusim.compiler.vliw.instruction_stream import Block, Stream, Vregs
from tpusim.compiler.vliw.lower_shuffles import gather
from tpusim.core import isa
from tpusim.ir import ops
from tpusim.memory.layout import LANES, SUBLANES, tile_grid
from tpusim.numerics import alu
from tpusim.numerics.reduction import accumulator_count, identity_word


def lower_reduce(op: ops.Reduce, block: Block) -> Block:
    stream, shape, kind = block.stream, block.type.shape, op.result.type
    function, axis = op.function, op.axis
    width = accumulator_count(axis, len(shape))

    def combine(a: Vregs, b: Vregs) -> Vregs:
        return stream.emit(a.shape, op=isa.VECTOR, imm=function.code, a=a, b=b)

    vregs = block.words.reshape(*shape[:-2], *block.words.shape[1:])
    parts = list(np.moveaxis(vregs, axis - len(shape), 0))
    if used := shape[axis] % width:
        parts[-1] = _masked(stream, parts[-1], width, used, identity_word(function))
    if shape[axis] == width == 1 and function.on_floats:  # one term is still flushed
        identity = stream.emit(op=isa.SPLAT, s=stream.symbols.sreg(identity_word(function)))
        parts.append(identity)
    total = reduce(combine, parts)
    if width == LANES:
        total = stream.emit(total.shape, op=isa.REDUCE, imm=function.code, a=total)
    elif width == SUBLANES:
        for half in (4, 2, 1):
            upper = gather(stream, isa.SHUFFLE, total[None], half + np.arange(half))[0]
            total = combine(total, upper)
    words = total.reshape(tile_grid(kind.shape, kind.format))
    return Block(stream, kind, words=words, lanes_alike=width == LANES)


def _masked(stream: Stream, vregs: Vregs, width: int, used: int, identity: int) -> Vregs:
    """The vregs, with the lanes or sublanes past the block's edge set to the identity."""
    index = stream.emit(op=isa.IOTA, row=width == SUBLANES, lane=width == LANES)
    edge, filler = (stream.emit(op=isa.SPLAT, s=stream.symbols.sreg(x)) for x in (used, identity))
    inside = stream.emit(op=isa.VECTOR, imm=alu.function("less").code, a=index, b=edge)
    return stream.emit(vregs.shape, op=isa.VECTOR, imm=alu.SELECT, a=inside, b=vregs, c=filler)
