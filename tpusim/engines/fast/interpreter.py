"""Runs the value pass's table, a whole block to each row.

The timing pass has checked every address. Only poison in one is new here: it is how a thread finds
that its span needs an earlier one.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.core.units import window_count
from tpusim.engines import faults
from tpusim.engines.control_instructions import is_skipped, named_core, run_scalar
from tpusim.engines.fast import arena
from tpusim.engines.fast.arena import AddressSpace
from tpusim.engines.fast.bitcast import bitcast_rows
from tpusim.engines.fast.gather import gather
from tpusim.engines.fast.op_table import (
    ALIAS,
    BEGIN,
    BITCAST,
    COPY,
    DEFERRED,
    DOT,
    GATHER,
    MAY_VIEW,
    Block,
    Strides,
)
from tpusim.engines.shared_state import POISON, WORD, Scalars
from tpusim.jit import inlined, jit, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import CMEM, SEMAPHORE
from tpusim.memory.windows import (
    FENCE,
    LAST,
    OPAQUE,
    ORIGIN_LENGTH,
    RELEASES,
    Origin,
    Window,
    locate,
)
from tpusim.numerics.alu import evaluate_run
from tpusim.numerics.formats import INT32_CODE
from tpusim.numerics.gemm import gemm
from tpusim.numerics.reduction import reduce_words
from tpusim.numerics.words import address_of
from tpusim.structs import Struct, StructArray

IN_LOCKSTEP, AT_EACH_BLOCK = 1, 2  # flags: when to pause

_WORK_A_CALL = 1 << 27  # in elements: about a tenth of a second, so that Ctrl-C is heard
_LEAST_SHARED_ROWS = 128  # each thread packs all of the other operand, which fewer would not repay


class Cursor(Struct):
    pc: int
    basic_blocks: int  # begun so far
    written_blocks: int  # of the outputs
    max_basic_blocks: int
    pausing: int
    remaining_sreg: int
    core: int
    chip_cores: int
    core_words: int  # from one core's buffers to the next one's
    shared_macs: int  # unless 0, it stops before a dot this large, which threads will share
    is_at_shared_dot: int


class Request(Struct):
    """A semaphore's deferred DMA. An extra one, the last, serves all other accesses."""

    window: int  # 1 + its first window, or 0
    origins: Annotated[NDArray[np.int64], (3, ORIGIN_LENGTH)]


@jit
def interpret(
    code: isa.Code,
    windows: StructArray[Window],
    strides: StructArray[Strides],
    space: AddressSpace,
    blocks: StructArray[Block],
    sregs: Scalars,
    requests: StructArray[Request],
    cursors: StructArray[Cursor],
    fault: StructArray[faults.Fault],
) -> bool:
    """Gives whether it stopped only to let Python run, or to report a fault."""
    cursor, work = cursors[0], 0
    while cursor.pc < len(code):
        if work > _WORK_A_CALL:
            return True
        ins, op = code[cursor.pc], code[cursor.pc].op
        if op == BEGIN:
            if cursor.basic_blocks == cursor.max_basic_blocks:
                return False
            cursor.basic_blocks += 1
        cursor.pc, work = cursor.pc + 1, work + 16
        if op == isa.SCALAR:
            run_scalar(ins, sregs)
            continue
        if op > isa.STORE:
            if op == DOT and _is_shared(ins, blocks, cursor.shared_macs):
                cursor.pc, cursor.is_at_shared_dot = cursor.pc - 1, 1
                return True
            if op != BEGIN:
                work += _compute(ins, strides, blocks, sregs, space)
                if cursor.pausing & AT_EACH_BLOCK:
                    return False
            continue
        if is_skipped(ins, sregs):
            continue

        request = requests[-1]
        if op == isa.DMA_WAIT or (op == isa.DMA_START and windows[ins.imm + 1].flags & DEFERRED):
            semaphore = windows[ins.imm + window_count(ins) - 1]
            if not locate(semaphore, sregs, request.origins[0]):
                number = layout.first_element(semaphore, request.origins[0])
                request = requests[semaphore.base + number]
        origins, problem, pauses = request.origins, faults.POISONED_CONTROL, False
        worst = 0 if ins.s == isa.NONE else sregs[ins.s, POISON]
        for at in range(1 if op >= isa.LOAD else 0 if op == isa.DMA_WAIT else window_count(ins)):
            worst = max(worst, locate(windows[ins.imm + at], sregs, origins[at]))

        if worst:
            pass
        elif op == isa.BRANCH:
            cursor.pc = ins.imm
        elif op == isa.DMA_START and windows[ins.imm + 1].flags & DEFERRED:
            request.window = ins.imm + 1
        elif op == isa.DMA_START or (op == isa.DMA_WAIT and request.window):
            first, request.window = ins.imm if op == isa.DMA_START else request.window - 1, 0
            source, problem = windows[first], faults.POISONED_OUTPUT
            is_remote = op == isa.DMA_START and ins.a != isa.NONE and not source.flags & FENCE
            peer = (
                named_core(ins, cursor.core, sregs, cursor.chip_cores) if is_remote else cursor.core
            )
            fault[0].home = peer
            worst = _copy(source, windows[first + 1], origins, space, cursor, peer)
            cursor.written_blocks += source.flags & RELEASES != 0
            work += layout.row_count(source, origins[0]) * source.sizes[LAST]
            pauses = is_remote and cursor.pausing & IN_LOCKSTEP != 0
        elif op >= isa.LOAD:
            window, block = windows[ins.imm], blocks[ins.a if op == isa.STORE else ins.dst]
            stores, may_view = op == isa.STORE, ins.flags == MAY_VIEW
            arena.access(stores, may_view, window, origins[0], block, space)
            work += block.size
        elif op == isa.SCALAR_LOAD or op == isa.SCALAR_STORE:
            window = windows[ins.imm]
            if window.space < SEMAPHORE:  # only the timing pass knows what a semaphore holds
                register = sregs[ins.a if op == isa.SCALAR_STORE else ins.dst]
                arena.access_scalar(op == isa.SCALAR_STORE, window, origins[0], register, space)
            if op == isa.SCALAR_LOAD and cursor.pausing & IN_LOCKSTEP and window.flags & OPAQUE:
                return False
        elif cursor.pausing & IN_LOCKSTEP and (op == isa.SIGNAL or op == isa.PRINT):
            return False
        if worst:
            source_op, steps = wide(ins.source), wide(sregs[cursor.remaining_sreg, WORD])
            faults.report(fault[0], problem, 0, source_op, steps, wide(ins.imm), worst, origins[0])
        if worst or pauses:
            return not pauses
    return False


@inlined
def _copy(
    source: Window, target: Window, origins: Origin, space: AddressSpace, cursor: Cursor, peer: int
) -> int:
    """A DMA from the cursor's core to `peer`."""
    chip, other = cursor.core // cursor.chip_cores, peer // cursor.chip_cores
    cores = (other - chip) * cursor.chip_cores if target.space == CMEM else peer - cursor.core
    return arena.copy_window(source, target, origins, space, cores * cursor.core_words, chip, other)


@inlined
def _is_shared(ins: isa.Instruction, blocks: StructArray[Block], least_macs: int) -> bool:
    a, b = blocks[ins.a], blocks[ins.b]
    is_large = 0 < least_macs <= a.size * b.columns and a.rows >= _LEAST_SHARED_ROWS
    return is_large and ins.a != ins.b and a.poisoned == 0 and b.poisoned == 0


@inlined
def _compute(
    ins: isa.Instruction,
    strides: StructArray[Strides],
    blocks: StructArray[Block],
    sregs: Scalars,
    space: AddressSpace,
) -> int:
    """An op from blocks to a block. Gives a measure of its work."""
    words, poison, workspace = space.words, space.poison, space.workspace
    op, out, a = ins.op, blocks[ins.dst], blocks[max(ins.a, 0)]
    b = blocks[ins.b] if ins.b != isa.NONE else a
    c = blocks[ins.c] if ins.c != isa.NONE else a
    result, left = address_of(words, out.start), address_of(words, a.start)
    imm = wide(ins.imm)
    if op == ALIAS:
        out.start, out.poisoned = a.start, a.poisoned
    elif op == DOT:
        product, lhs, rhs = words[out.start :], words[a.start :], words[b.start :]
        is_integer = ins.format == INT32_CODE
        gemm(product, lhs, rhs, a.rows, a.columns, b.columns, imm, is_integer, workspace)
        arena.propagate_through_dot(out, a, b, poison)
        return out.size * (1 + a.columns // 32)
    elif op == isa.VECTOR:
        right, third = address_of(words, b.start), address_of(words, c.start)
        evaluate_run(imm, result, left, right, third, out.size)
        arena.propagate(imm, out, a, b, c, words, poison)
    elif op == isa.REDUCE:
        length, inner, scratch = ins.rows + 0, ins.stride + 0, address_of(workspace, 0)
        for at in range(0, out.size, inner):
            source = left + 4 * at * length
            reduce_words(imm, result + 4 * at, source, length, ins.lanes, inner, scratch)
            if a.poisoned:
                arena.propagate_down(poison, out.start + at, a.start + at * length, length, inner)
        out.poisoned = a.poisoned
    elif op == COPY:
        if ins.at == 0:
            out.poisoned = 0
        if a.poisoned and not out.poisoned:  # the other parts of a concatenation are clean so far
            arena.fill(poison, out.start, out.size, 0)
            out.poisoned = a.poisoned
        arena.copy_strided(strides[imm], out, a, words, poison)
    elif op == BITCAST:
        out.poisoned = a.poisoned
        bitcast_rows(imm, a, wide(ins.format), out, words, poison, workspace)
    elif op == GATHER:
        rotates, shift = ins.s != isa.NONE, sregs[max(ins.s, 0)]
        gather(out, a, b, ins.lane != 0, rotates, wide(shift[WORD]), words, poison)
        if rotates and shift[POISON]:
            out.poisoned = shift[POISON]
            arena.fill(poison, out.start, out.size, out.poisoned)
    elif op == isa.SPLAT:
        out.poisoned = sregs[ins.s, POISON]
        arena.fill(words, out.start, out.size, wide(sregs[ins.s, WORD]))
        arena.fill(poison, out.start, out.size if out.poisoned else 0, out.poisoned)
    else:
        out.poisoned = 0
        arena.iota(words, out.start, out.size, imm, wide(ins.stride))
    return out.size
