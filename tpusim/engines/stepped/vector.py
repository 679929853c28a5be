"""Carries out the instructions that touch vregs. Each gives 0, or a fault."""

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.core.isa import Instruction
from tpusim.engines import faults
from tpusim.engines.stepped.state import BITS, MAX_TILE_ROWS, PLANES, Cycles, Tiles
from tpusim.engines.stepped.tile_rows import (
    copy_row,
    copy_tile,
    fill_all_poison,
    fill_poison,
    is_all_clean,
    poison_of,
    read_row,
    rows_in_tile,
    set_poison,
    write_row,
)
from tpusim.jit import inlined, wide
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.mxu.unit import Poison
from tpusim.numerics.alu import SELECT, decides, evaluate_run
from tpusim.numerics.codec import decode, narrow
from tpusim.numerics.formats import INT32_CODE
from tpusim.numerics.reduction import reduce_words
from tpusim.numerics.words import Words, address_of


@inlined
def access_memory(
    ins: Instruction, address: int, tiles: Tiles, vregs: Tiles, ready: Cycles, now: int, landed: int
) -> int:
    """A load, a store or a transpose. A row that an earlier store has not reached is a fault."""
    fmt, each = wide(ins.format), rows_in_tile(ins.format)
    nibbles = MAX_TILE_ROWS // each
    first, is_whole = address // each, False
    fills = ins.rows == each and ins.stride == 1 and address % each == 0 and ins.op != isa.TRANSPOSE
    if fills and 0 <= first < len(tiles) - len(vregs):
        loads = ins.op == isa.LOAD
        source, target = (tiles[first], vregs[ins.dst]) if loads else (vregs[ins.a], tiles[first])
        is_spill = ins.flags & isa.SPILL != 0  # its vreg may be packed, though it is moved as words
        is_whole = is_spill or ((loads or ins.lanes == LANES) and is_all_clean(source))
        if is_whole:
            copy_tile(source, target)
    for row in range(ins.rows):
        tile, place = divmod(address + row * ins.stride, each)
        if not 0 <= tile < len(tiles) - len(vregs):
            return 0  # the access's own check will fault before this basic block ends
        for nibble in range(place * nibbles, (place + 1) * nibbles):
            if ready[tile, nibble] > now:
                return faults.NOT_READY
            if ins.op == isa.STORE:
                ready[tile, nibble] = landed
        if is_whole:
            continue
        if ins.op == isa.LOAD:
            copy_row(fmt, tiles[tile], place, vregs[ins.dst], row, 0, LANES, wide(ins.at))
        elif ins.op == isa.STORE:
            copy_row(fmt, vregs[ins.a], row, tiles[tile], place, wide(ins.lane), wide(ins.lanes), 0)
        else:
            for plane in range(PLANES):
                for i in range(SUBLANES):
                    vregs[ins.dst, plane, i, row] = tiles[tile, plane, place, ins.lane + i]
    return 0


@inlined
def compute(
    ins: Instruction,
    vregs: Tiles,
    word: int,
    code: int,
    patterns: NDArray[np.int8],
    words: Words,
    poison: Poison,
) -> None:
    """What the VPU, the EUP and the XLUs do. `word` and `code` are the scalar and its poison."""
    op, out, a, fmt, imm = ins.op, vregs[ins.dst], vregs[ins.a], wide(ins.format), wide(ins.imm)
    b = vregs[ins.b] if ins.b != isa.NONE else a
    c = vregs[ins.c] if ins.c != isa.NONE else a
    every = wide(-1)  # the mask of all a word's bits
    if op == isa.VECTOR or op == isa.EUP:
        all_clean = is_all_clean(a) and is_all_clean(b) and (ins.c == isa.NONE or is_all_clean(c))
        if all_clean:
            fill_all_poison(out, wide(0))
        for i in range(0 if all_clean else SUBLANES):
            for j in range(LANES):
                first, second = poison_of(a, i, j, every), poison_of(b, i, j, every)
                third = poison_of(c, i, j, every) if ins.c != isa.NONE else 0
                if imm == SELECT:
                    second, third = second if a[BITS, i, j] else third, 0
                clean = b if first else a
                settled = not (first and second) and decides(imm, clean[BITS, i, j])
                set_poison(out, i, j, every, 0 if settled else max(first, second, third))
        result, left = address_of(out, 0), address_of(a, 0)
        evaluate_run(imm, result, left, address_of(b, 0), address_of(c, 0), SUBLANES * LANES)
    elif op == isa.UNPACK:
        for row in range(SUBLANES):
            read_row(fmt, a, ins.at * SUBLANES + row, words[0], poison[0])
            write_row(INT32_CODE, out, row, words[0], poison[0], 0, LANES)
    elif op == isa.PACK:
        for row in range(ins.at * SUBLANES):
            copy_row(fmt, c, row, out, row, 0, LANES, 0)
        for row in range(2 * SUBLANES):
            read_row(INT32_CODE, a if row < SUBLANES else b, row % SUBLANES, words[0], poison[0])
            for j in range(LANES if imm else 0):
                words[0, j] = decode(fmt, narrow(fmt, words[0, j]))
            write_row(fmt, out, ins.at * SUBLANES + row, words[0], poison[0], 0, LANES)
    elif (op == isa.SHUFFLE or op == isa.PERMUTE) and ins.b != isa.NONE:
        for i in range(SUBLANES):
            for j in range(LANES):
                pick = b[BITS, i, j] - ins.at
                row, lane = (pick, j) if op == isa.SHUFFLE else (i, pick)
                is_here = 0 <= row < SUBLANES and 0 <= lane < LANES
                source, row, lane = (a, row, lane) if is_here else (c, i, j)
                out[BITS, i, j] = source[BITS, row, lane]
                worst = poison_of(b, i, j, every) or poison_of(source, row, lane, every)
                set_poison(out, i, j, every, worst)
    elif op == isa.SHUFFLE or op == isa.PERMUTE:
        for i in range(SUBLANES):
            for j in range(LANES):
                row = wide(patterns[imm, i]) if op == isa.SHUFFLE else i
                lane = j if op == isa.SHUFFLE else wide(patterns[imm, j])
                source, row, lane = (c, i, j) if row < 0 or lane < 0 else (a, row, lane)
                out[BITS, i, j] = source[BITS, row, lane]
                set_poison(out, i, j, every, poison_of(source, row, lane, every))
    elif op == isa.REDUCE:
        for i in range(SUBLANES):
            result, row_address = address_of(words, 0), address_of(a, i * LANES)
            reduce_words(imm, result, row_address, LANES, LANES, 1, address_of(words, LANES))
            worst = 0
            for j in range(LANES):
                worst = max(worst, poison_of(a, i, j, every))
            for j in range(LANES):
                out[BITS, i, j] = words[0, 0]
            fill_poison(out, i, wide(0), wide(LANES), every, worst)
    else:
        for i in range(SUBLANES):
            for j in range(LANES):
                out[BITS, i, j] = word + imm + ins.row * i + ins.lane * j
        fill_all_poison(out, wide(code))
