"""A gather or a rotate in the arena, along a block's lanes or its sublanes."""

from tpusim.engines.fast.op_table import Block
from tpusim.jit import jitable, wide
from tpusim.mxu.unit import Poison
from tpusim.numerics.words import Words


@jitable
def gather(
    out: Block,
    block: Block,
    indices: Block,
    along_lanes: bool,
    rotates: bool,
    shift: int,
    words: Words,
    poison: Poison,
) -> None:
    """An element takes the poison of its index or, if that is clean, of what it picks."""
    length, step = (block.columns, 1) if along_lanes else (block.rows, block.columns)
    out.poisoned, doubtful = block.poisoned | indices.poisoned, indices.poisoned and not rotates
    for number in range(out.size // out.columns):
        matrix, row = divmod(number, out.rows)
        first = block.start + (matrix * block.rows + row * along_lanes) * block.columns
        for column in range(out.columns):
            at, own = number * out.columns + column, column if along_lanes else row
            pick = own - shift if rotates else wide(words[indices.start + at])
            pick = pick if 0 <= pick < length else pick % length
            source = first + pick * step + (0 if along_lanes else column)
            words[out.start + at] = words[source]
            if out.poisoned:
                code = wide(poison[indices.start + at]) if doubtful else 0
                poison[out.start + at] = code or (wide(poison[source]) if block.poisoned else 0)
