"""Carries out the instructions that push to an MXU or pop from one."""

import numpy as np

from tpusim.core import isa
from tpusim.core.isa import Instruction
from tpusim.engines.stepped.state import BITS, CODES, Tiles
from tpusim.engines.stepped.tile_rows import read_row
from tpusim.jit import inlined, wide
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.mxu.unit import Mxus, Poison, pop, push_rows, push_weights
from tpusim.numerics.codec import Words, as_float, as_word
from tpusim.numerics.formats import INT8_CODE, INT32_CODE


@inlined
def use_mxu(
    ins: Instruction, mxus: Mxus, unit: int, now: int, vregs: Tiles, words: Words, poison: Poison
) -> int:
    """A push or a pop. Gives the MXU's refusal, if any.

    The PEs multiply floats. That is exact for int8, which is converted at the MXU's ports.
    """
    fmt, last = wide(ins.format), ins.flags & isa.LAST != 0
    row, rows, lane, lanes, at, imm = ins.row, ins.rows, ins.lane, ins.lanes, ins.at, ins.imm
    if ins.op == isa.POP:
        for i in range(SUBLANES):
            for j in range(LANES):
                words[i, j], poison[i, j] = 0, 0
        refusal = pop(mxus, unit, now, words, poison, at, lane, lanes, last)
        out = vregs[ins.dst]
        for i in range(SUBLANES):
            for j in range(LANES):
                word = words[i, j]
                out[BITS, i, j] = np.int32(as_float(word)) if fmt == INT32_CODE else word
                out[CODES, i, j] = poison[i, j]
        return refusal
    for i in range(row, row + rows):
        read_row(fmt, vregs[ins.a], i, words[i], poison[i])
        for j in range(LANES if fmt == INT8_CODE else 0):
            words[i, j] = as_word(np.float32(words[i, j]))
    if ins.op == isa.WEIGHTS:
        return push_weights(mxus, unit, now, words, poison, row, rows, lane, lanes, imm, at)
    switch = ins.flags & isa.SWITCH != 0
    return push_rows(mxus, unit, now, words, poison, rows, lane, lanes, at, last, switch, imm)
