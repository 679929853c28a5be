"""What control instructions do in the timing pass: book the pipes, and keep SMEM."""

from typing import Any

import numpy as np

from tpusim.core import isa
from tpusim.engines.control_instructions import (
    newest_dma,
    tagged,
)
from tpusim.engines.shared_state import POISON, WORD
from tpusim.jit import inlined, pointer
from tpusim.memory import windows as layout
from tpusim.memory.pipes import cycles_to_move, share_bytes
from tpusim.memory.poison import PADDING, POISON_WORD, UNKNOWN, UNWRITTEN
from tpusim.numerics.codec import decode
from tpusim.numerics.formats import F32_CODE


@inlined
def take_effect(ins: Any, number: int, addresses: Any, control: Any) -> Any:
    """The timing pass's part of an instruction. Gives whether the value pass must reach it too."""
    op, sregs, smem = ins.op, control.sregs[number], control.smem[number]
    if op == isa.DMA_START:
        dma = control.pending[number, control.notes[0].semaphore, newest_dma(number, control)]
        _reserve_pipe(control.pipes[dma.pipe], dma)
        source, target = control.windows[ins.imm], control.windows[ins.imm + 1]
        if not target.flags & layout.OPAQUE:
            _fill_smem(source, target, dma.origins, addresses[source.base], smem)
        if source.space == layout.SMEM and source.flags & layout.RELEASES:
            first = source.base + layout.element_number(source, dma.origins[0], 0)
            for at in range(first, first + source.rows * source.sizes[layout.LAST]):
                smem[at, POISON] = UNWRITTEN
    elif op == isa.SCALAR_LOAD or op == isa.SCALAR_STORE:
        window = control.windows[ins.imm]
        if window.flags & layout.OPAQUE:
            if op == isa.SCALAR_LOAD:
                sregs[ins.dst, POISON] = UNKNOWN
            return op == isa.SCALAR_LOAD
        cell = smem[window.base + layout.element_number(window, control.notes[0].origins[0], 0)]
        if op == isa.SCALAR_LOAD:
            sregs[ins.dst, WORD], sregs[ins.dst, POISON] = (
                cell[WORD],
                tagged(cell[POISON], window.tag),
            )
        else:
            cell[WORD], cell[POISON] = sregs[ins.a, WORD], sregs[ins.a, POISON]
    return op == isa.SIGNAL or op == isa.PRINT


@inlined
def _reserve_pipe(pipe: Any, dma: Any) -> None:
    done, begins, channel = pipe.last_done, dma.begins, dma.first_channel
    cycles = dma.pipe_cycles = 0
    for turn in range(dma.channels):
        if turn == 0 or turn == dma.tiles_over or turn == dma.runs_over:
            cycles = cycles_to_move(pipe, share_bytes(pipe, dma, turn))
        pipe.free[channel] = free = max(pipe.free[channel], begins) + cycles
        dma.pipe_cycles += cycles
        done, channel = max(done, free), channel + 1 if channel + 1 < pipe.channels else 0
    pipe.busy_cycles += dma.pipe_cycles
    dma.done = pipe.last_done = done


@inlined
def _fill_smem(source: Any, target: Any, origins: Any, address: int, smem: Any) -> None:
    """Copy from an input in HBM, whose `address` is 0 if it is only a shape."""
    word: int | np.int32
    inside = layout.extent(source, origins[0], layout.LAST)
    for row in range(source.rows):
        first = layout.element_number(source, origins[0], row)
        at = target.base + layout.element_number(target, origins[1], row)
        count = inside if layout.buffer_row(source, origins[0], row) >= 0 else 0
        for i in range(source.sizes[layout.LAST]):
            word, poison = POISON_WORD, PADDING if i >= count else 0 if address else UNKNOWN
            if not poison:
                word = pointer(address, np.int32)[first + i]
                word = decode(F32_CODE, word) if source.format == F32_CODE else word
            smem[at + i, WORD], smem[at + i, POISON] = word, poison
