"""Carries out the instructions that push to an MXU or pop from one."""

import numpy as np

from tpusim.core import isa
from tpusim.core.isa import Instruction
from tpusim.engines.stepped.state import Tiles
from tpusim.engines.stepped.tile_rows import read_row, write_row
from tpusim.jit import inlined, wide
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.mxu.unit import Mxus, Poison, pop, push_rows, push_weights
from tpusim.numerics.formats import FORMATS, INT32_CODE
from tpusim.numerics.words import Words, as_float, as_word, flushed

_IS_FLOAT = tuple(fmt.is_float for fmt in FORMATS)


@inlined
def use_mxu(
    ins: Instruction, mxus: Mxus, unit: int, now: int, vregs: Tiles, words: Words, poison: Poison
) -> int:
    """A push or a pop. Gives the MXU's refusal, if any.

    The PEs multiply floats. That is exact for integers, which are converted at the MXU's ports.
    """
    fmt, last = wide(ins.format), ins.flags & isa.LAST != 0
    is_float = _IS_FLOAT[fmt]
    rows, lane, lanes, at, imm = ins.rows, ins.lane, ins.lanes, ins.at, ins.imm
    if ins.op == isa.POP:
        for i in range(SUBLANES):
            for j in range(LANES):
                words[i, j], poison[i, j] = 0, 0
        refusal = pop(mxus, unit, now, words, poison, at, lane, lanes, last, imm)
        for i in range(SUBLANES):
            for j in range(0 if is_float else LANES):
                words[i, j] = np.int32(as_float(words[i, j]))
            write_row(INT32_CODE, vregs[ins.dst], i, words[i], poison[i], 0, LANES)
        return refusal
    for i in range(rows):
        read_row(fmt, vregs[ins.a], ins.row + i, words[i], poison[i])
        for j in range(LANES):
            word = words[i, j]
            words[i, j] = as_word(flushed(as_float(word)) if is_float else np.float32(word))
    if ins.op == isa.WEIGHTS:
        transposed = ins.flags & isa.TRANSPOSED != 0
        return push_weights(
            mxus, unit, now, words, poison, 0, rows, lane, lanes, imm, at, transposed
        )
    switch = ins.flags & isa.SWITCH != 0
    return push_rows(mxus, unit, now, words, poison, rows, lane, lanes, at, last, switch, imm)
