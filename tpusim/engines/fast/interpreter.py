"""Runs the value pass's table, a whole block to each row.

The timing pass has checked every address. Only poison in one is new here: it is how a thread finds
that its span needs an earlier one.
"""

from typing import Any

import numpy as np

from tpusim.core import isa
from tpusim.core.units import window_count
from tpusim.engines import faults
from tpusim.engines.control_instructions import is_skipped, run_scalar, tagged
from tpusim.engines.fast import arena as moves
from tpusim.engines.fast.op_table import BEGIN, COPY, DEFERRED, DOT, MAY_VIEW, SAME
from tpusim.engines.shared_state import POISON, WORD
from tpusim.jit import inlined, jit, wide
from tpusim.memory.layout import MAX_RANK
from tpusim.memory.windows import LAST, OPAQUE, RELEASES, element_number, locate
from tpusim.numerics.alu import evaluate_run
from tpusim.numerics.codec import address_of
from tpusim.numerics.formats import INT32_CODE
from tpusim.numerics.gemm import gemm
from tpusim.numerics.reduction import reduce_words

CURSOR = np.dtype(
    [(name, np.int64) for name in ("pc", "basic_blocks", "written_blocks")]
    + [(name, np.int64) for name in ("most_basic_blocks", "pausing", "remaining_sreg")]
)
# For each semaphore, the deferred DMA on it, as 1 + its first window. The last is for any other.
REQUEST = np.dtype([("window", np.int64), ("origins", np.int64, (3, MAX_RANK))])

IN_LOCKSTEP, AT_EACH_BLOCK = 1, 2  # flags: when to pause

_WORK_A_CALL = 1 << 27  # in elements: about a tenth of a second, so that Ctrl-C is heard


@jit
def interpret(
    code: Any,
    windows: Any,
    strides: Any,
    starts: Any,
    addresses: Any,
    words: Any,
    poison: Any,
    workspace: Any,
    blocks: Any,
    sregs: Any,
    requests: Any,
    cursors: Any,
    fault: Any,
) -> bool:
    """Gives whether it stopped only to let Python run."""
    cursor, work = cursors[0], 0
    while cursor.pc < len(code):
        if work > _WORK_A_CALL:
            return True
        ins, op = code[cursor.pc], code[cursor.pc].op
        if op == BEGIN:
            if cursor.basic_blocks == cursor.most_basic_blocks:
                return False
            cursor.basic_blocks += 1
        cursor.pc, work = cursor.pc + 1, work + 16
        if op == isa.SCALAR:
            run_scalar(ins, sregs)
            continue
        if op > isa.STORE:
            if op != BEGIN:
                work += _compute(ins, strides, blocks, sregs, words, poison, workspace)
                if cursor.pausing & AT_EACH_BLOCK:
                    return False
            continue
        if is_skipped(ins, sregs):
            continue

        request = requests[-1]
        if op == isa.DMA_WAIT or (op == isa.DMA_START and windows[ins.imm + 1].flags & DEFERRED):
            semaphore = windows[ins.imm + window_count(ins) - 1]
            if not locate(semaphore, sregs, request.origins[0]):
                request = requests[
                    semaphore.base + element_number(semaphore, request.origins[0], 0)
                ]
        origins, problem = request.origins, faults.POISONED_CONTROL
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
            worst = moves.copy_window(
                source, windows[first + 1], origins, starts, addresses, words, poison
            )
            cursor.written_blocks += source.flags & RELEASES != 0
            work += source.rows * source.sizes[LAST]
        elif op >= isa.LOAD:
            window, block = windows[ins.imm], blocks[ins.a if op == isa.STORE else ins.dst]
            stores, may_view = op == isa.STORE, ins.flags == MAY_VIEW
            moves.access(
                stores, may_view, window, origins[0], starts[window.buffer], block, words, poison
            )
            work += block.size
        elif op == isa.SCALAR_LOAD or op == isa.SCALAR_STORE:
            window = windows[ins.imm]
            at = starts[window.buffer] + element_number(window, origins[0], 0)
            if op == isa.SCALAR_STORE:
                words[at], poison[at] = sregs[ins.a, WORD], sregs[ins.a, POISON]
            else:
                sregs[ins.dst, WORD], sregs[ins.dst, POISON] = (
                    words[at],
                    tagged(poison[at], window.tag),
                )
                if cursor.pausing & IN_LOCKSTEP and window.flags & OPAQUE:
                    return False
        elif cursor.pausing & IN_LOCKSTEP and (op == isa.SIGNAL or op == isa.PRINT):
            return False
        if worst:
            source_op, remaining = (
                wide(ins.source),
                wide(sregs[cursor.remaining_sreg, WORD]),
            )
            faults.note(
                fault[0], problem, 0, source_op, remaining, wide(ins.imm), worst, origins[0]
            )
            return False
    return False


@inlined
def _compute(
    ins: Any, strides: Any, blocks: Any, sregs: Any, words: Any, poison: Any, workspace: Any
) -> Any:
    """An op from blocks to a block. Gives a measure of its work."""
    op, out, a = ins.op, blocks[ins.dst], blocks[max(ins.a, 0)]
    b = blocks[ins.b] if ins.b != isa.NONE else a
    c = blocks[ins.c] if ins.c != isa.NONE else a
    result, left = address_of(words, out.start), address_of(words, a.start)
    imm = wide(ins.imm)
    if op == SAME:
        out.start, out.poisoned = a.start, a.poisoned
    elif op == DOT:
        product, lhs, rhs = words[out.start :], words[a.start :], words[b.start :]
        gemm(
            product,
            lhs,
            rhs,
            a.rows,
            a.columns,
            b.columns,
            imm,
            ins.format == INT32_CODE,
            workspace,
        )
        moves.spread_through_dot(out, a, b, poison)
        return out.size * (1 + a.columns // 32)
    elif op == isa.VECTOR:
        evaluate_run(
            imm, result, left, address_of(words, b.start), address_of(words, c.start), out.size
        )
        moves.spread(imm, out, a, b, c, words, poison)
    elif op == isa.REDUCE:
        length, inner, room = ins.rows + 0, ins.stride + 0, address_of(workspace, 0)
        for at in range(0, out.size, inner):
            reduce_words(
                imm, result + 4 * at, left + 4 * at * length, length, ins.lanes, inner, room
            )
            if a.poisoned:
                moves.spread_down(poison, out.start + at, a.start + at * length, length, inner)
        out.poisoned = a.poisoned
    elif op == COPY:
        if ins.at == 0:
            out.poisoned = 0
        if a.poisoned and not out.poisoned:  # the other parts of a join are clean so far
            moves.fill(poison, out.start, out.size, 0)
            out.poisoned = a.poisoned
        moves.copy_strided(strides[imm], out, a, words, poison)
    elif op == isa.SPLAT:
        out.poisoned = sregs[ins.s, POISON]
        moves.fill(words, out.start, out.size, wide(sregs[ins.s, WORD]))
        moves.fill(poison, out.start, out.size if out.poisoned else 0, out.poisoned)
    else:
        out.poisoned = 0
        moves.count_up(words, out.start, out.size, imm, wide(ins.stride))
    return out.size
