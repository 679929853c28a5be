"""Gives each value a vreg, spilling to VMEM the ones that are needed furthest in the future.

Free vregs are reused oldest first, and some are always kept free: a vreg that is reused at once
would tie together instructions that the scheduler could otherwise overlap. A value that the
program itself has stored, where it will stay, is not spilled but loaded from there.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.alias_analysis import Cells
from tpusim.compiler.vliw.instruction_order import Indices
from tpusim.core import isa
from tpusim.jit import inlined, jit
from tpusim.memory.layout import LANES, SUBLANES, tile_rows
from tpusim.numerics.formats import FORMATS, INT32_CODE
from tpusim.structs import Int32, Struct, StructArray

_NEVER = 2**31 - 1
_SOURCES = 3
_DST, _A = isa.FIELDS.index("dst"), isa.FIELDS.index("a")
_WIDTH = len(isa.FIELDS)
_TILE_ROWS = tuple(map(tile_rows, FORMATS))

Table = NDArray[np.int32]  # code, as `isa.as_table` gives it


class _Value(Struct):
    """Where the result of an instruction is, and the place in the order of its next use."""

    vreg: Int32
    spill: Int32
    next_use: Int32
    store: Int32  # the instruction that has left it in memory for good


def allocate(
    code: isa.Code, cells: Cells, ordered: Indices, vregs: int, first_spill: int
) -> tuple[isa.Code, Cells, int]:
    """The ordered code on real vregs, its memory cells, and the VMEM tiles that its spills take."""
    most = len(ordered) * (2 + _SOURCES)  # each value spills once, and each use may reload it
    out, out_cells = isa.Instruction.empty(most), np.empty((most, 2), np.int32)
    unplaced = np.array([isa.NONE, isa.NONE, _NEVER, isa.NONE], np.int32)
    values = _Value.view(np.tile(unplaced, len(code)))
    use_after = np.empty((len(ordered), _SOURCES), np.int32)
    holder, free = np.full(vregs, isa.NONE, np.int32), np.arange(vregs, dtype=np.int32)
    inputs = code, isa.as_table(code), cells, ordered
    outputs = out, isa.as_table(out), out_cells
    first_cell = int(cells.max()) + 1
    last_stores = np.full(first_cell, isa.NONE, np.int32)
    scratch = use_after, holder, free, np.empty(len(ordered), np.int32), last_stores
    length, spill_tiles = _allocate(*inputs, *outputs, values, *scratch, first_spill, first_cell)
    return out[:length], out_cells[:length], spill_tiles


@jit
def _allocate(
    code: isa.Code,
    table: Table,
    cells: Cells,
    ordered: Indices,
    out: isa.Code,
    out_table: Table,
    out_cells: Cells,
    values: StructArray[_Value],
    use_after: Indices,
    holder: Indices,
    free: Indices,
    free_spills: Indices,
    last_stores: Indices,
    first_spill_tile: int,
    first_spill_cell: int,
) -> tuple[int, int]:
    for place in range(len(ordered) - 1, -1, -1):
        for k in range(_SOURCES - 1, -1, -1):
            value = table[ordered[place], _A + k]
            if code[ordered[place]].op >= isa.LOAD and value != isa.NONE:
                use_after[place, k], values[value].next_use = values[value].next_use, place
        for end in range(2 if code[ordered[place]].op == isa.STORE else 0):
            if last_stores[cells[ordered[place], end]] == isa.NONE:
                last_stores[cells[ordered[place], end]] = ordered[place]

    vregs = len(holder)
    taken, freed = 0, vregs  # the two ends of the ring of free vregs
    length = spill_tiles = spills_free = 0

    def copy(instruction: int) -> None:
        for field in range(_WIDTH):
            out_table[length, field] = table[instruction, field]
        out_cells[length, 0], out_cells[length, 1] = cells[instruction, 0], cells[instruction, 1]

    def move_spilled(op: int, value: int) -> None:
        for field in range(_WIDTH):
            out_table[length, field] = isa.BLANK[field]
        moved, tile = out[length], values[value].spill
        moved.op, moved.flags, moved.source = op, isa.SPILL, code[value].source
        moved.format, moved.imm = INT32_CODE, (first_spill_tile + tile) * SUBLANES
        moved.rows, moved.lanes, moved.stride = SUBLANES, LANES, 1
        out_cells[length, 0] = out_cells[length, 1] = first_spill_cell + tile

    for place in range(len(ordered)):
        instruction = ordered[place]
        if code[instruction].op < isa.LOAD:
            copy(instruction)
            length += 1
            continue

        for k in range(_SOURCES):
            value = table[instruction, _A + k]
            if value != isa.NONE and values[value].vreg == isa.NONE:
                if values[value].spill != isa.NONE:
                    move_spilled(isa.LOAD, value)
                elif values[value].store != isa.NONE:
                    copy(values[value].store)
                    out[length].op, out[length].a = isa.LOAD, isa.NONE
                else:
                    copy(value)
                out[length].dst = values[value].vreg = free[taken % vregs]
                holder[values[value].vreg] = value
                taken, length = taken + 1, length + 1

        copy(instruction)
        for k in range(_SOURCES):
            value = table[instruction, _A + k]
            if value != isa.NONE:
                out_table[length, _A + k] = values[value].vreg
                values[value].next_use = use_after[place, k]
        if code[instruction].dst != isa.NONE:
            out[length].dst = values[instruction].vreg = free[taken % vregs]
            holder[values[instruction].vreg] = instruction
            taken += 1
        length += 1
        if _keeps_whole(code[instruction]):
            first, last = last_stores[cells[instruction, 0]], last_stores[cells[instruction, 1]]
            value = code[instruction].a
            if first == last == instruction and not _can_repeat(code[value], cells[value, 0]):
                values[value].store = instruction

        # Free what this instruction has finished with, for good or for long; then, if too few
        # vregs are free, whatever is needed last.
        field = _DST
        while field < _A + _SOURCES or freed - taken < max(vregs // 4, _SOURCES + 1):
            if field < _A + _SOURCES:
                value = table[instruction, field]
                field += 1
                if value == isa.NONE or values[value].vreg == isa.NONE:
                    continue
                wait = values[value].next_use - place
                crowded = freed - taken < vregs * 3 // 4
                if values[value].next_use != _NEVER and not (crowded and wait > 8 * vregs):
                    continue
            else:
                value, latest = np.int32(isa.NONE), -1
                for held in holder:
                    if held != isa.NONE and values[held].next_use > latest:
                        value, latest = held, values[held].next_use

            state = values[value]
            rematerializable = state.store != isa.NONE or _can_repeat(code[value], cells[value, 0])
            if state.next_use == _NEVER:
                if state.spill != isa.NONE:
                    free_spills[spills_free] = state.spill
                    spills_free += 1
            elif state.spill == isa.NONE and not rematerializable:
                if spills_free:
                    spills_free -= 1
                    state.spill = free_spills[spills_free]
                else:
                    state.spill = spill_tiles
                    spill_tiles += 1
                move_spilled(isa.STORE, value)
                out[length].a = state.vreg
                length += 1
            free[freed % vregs], holder[state.vreg] = state.vreg, isa.NONE
            freed, state.vreg = freed + 1, isa.NONE
    return length, spill_tiles


@inlined
def _can_repeat(ins: isa.Instruction, cell: int) -> bool:
    """Whether it needs no vreg, and gives the same result anywhere in the basic block."""
    return ins.op == isa.SPLAT or ins.op == isa.IOTA or (ins.op == isa.LOAD and cell == isa.NONE)


@inlined
def _keeps_whole(ins: isa.Instruction) -> bool:
    """Whether it stores all of a vreg in one of the kernel's own buffers."""
    is_whole = ins.lanes == LANES and ins.rows == _TILE_ROWS[ins.format] and ins.stride == 1
    return ins.op == isa.STORE and ins.flags == 0 and is_whole
