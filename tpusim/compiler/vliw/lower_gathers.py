"""Lowers gathers and rotates to shuffles and permutes that take their picks from a vreg."""

import numpy as np

from tpusim.compiler.vliw.instruction_stream import Block, Field, Stream, Vregs
from tpusim.core import isa
from tpusim.ir import ops
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.numerics import alu

# By the axis, counted from the end: the instruction that moves along it, and a vreg's extent.
_CROSSINGS = {-1: (isa.PERMUTE, LANES), -2: (isa.SHUFFLE, SUBLANES)}


def lower_gather(op: ops.DynamicGather, block: Block, indices: Block) -> Block:
    """A vreg of the result takes an instruction for each vreg that its elements may come from."""
    stream, axis = block.stream, op.axis - block.type.ndim
    opcode, width = _CROSSINGS[axis]
    picks = _apply(stream, "remainder", indices.words, _splat(stream, block.type.shape[axis]))
    result: Field = isa.NONE
    for number, part in enumerate(np.split(block.words, block.words.shape[axis], axis)):
        result = stream.emit(picks.shape, op=opcode, a=part, b=picks, c=result, at=number * width)
    return Block(stream, op.result.type, words=np.asarray(result))


def lower_rotate(op: ops.Rotate, block: Block) -> Block:
    """Each vreg is rotated on its own, and then selects move the parts between vregs."""
    stream, words, axis = block.stream, block.words, op.axis - block.type.ndim
    (opcode, width), length = _CROSSINGS[axis], block.type.shape[axis]
    shift = stream.emit(op=isa.SPLAT, s=stream.symbols.sreg(op.operands[1]))
    shift = _apply(stream, "remainder", shift, _splat(stream, length))
    place = stream.emit(op=isa.IOTA, row=axis == -2, lane=axis == -1)
    period = _splat(stream, min(length, width))
    within = _apply(stream, "remainder", shift, period)
    picks = _apply(stream, "remainder", _apply(stream, "subtract", place, within), period)
    words = stream.emit(words.shape, op=opcode, a=words, b=picks)
    if (count := words.shape[axis]) > 1:
        wraps = _apply(stream, "less", place, within)
        words = _apply(stream, "select", wraps, np.roll(words, 1, axis), words)
    for bit in range((count - 1).bit_length()):
        moves = _apply(stream, "bitwise_and", shift, _splat(stream, width << bit))
        words = _apply(stream, "select", moves, np.roll(words, 1 << bit, axis), words)
    return Block(stream, op.result.type, words=words)


def _splat(stream: Stream, number: int) -> Vregs:
    return stream.emit(op=isa.SPLAT, s=stream.symbols.sreg(number))


def _apply(stream: Stream, name: str, *operands: Vregs) -> Vregs:
    shape, sources = np.broadcast(*operands).shape, dict(zip("abc", operands, strict=False))
    return stream.emit(shape, op=isa.VECTOR, imm=alu.function(name).code, **sources)
