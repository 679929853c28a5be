"""What control instructions do in the timing pass: reserve the pipes, and update SMEM."""

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.engines.control_instructions import newest_dma, tagged
from tpusim.engines.dma_queues import reserve_pipe
from tpusim.engines.shared_state import POISON, WORD, Control, Scalars
from tpusim.jit import inlined, pointer
from tpusim.memory import windows as layout
from tpusim.memory.poison import PADDING, POISON_WORD, UNKNOWN, UNWRITTEN
from tpusim.memory.windows import Origin, Window
from tpusim.numerics.codec import decode
from tpusim.numerics.formats import F32_CODE


@inlined
def take_effect(
    ins: isa.Instruction, number: int, addresses: NDArray[np.int64], control: Control
) -> bool:
    """The timing pass's part of an instruction. Gives whether the value pass must reach it too."""
    op, sregs, smem = ins.op, control.sregs[number], control.smem[number]
    if op == isa.DMA_START:
        dma = newest_dma(number, control)
        reserve_pipe(control.pipes[dma.pipe], dma)
        dma.done = dma.due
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
        cell = smem[window.base + layout.element_number(window, control.decoded[0].origins[0], 0)]
        if op == isa.SCALAR_LOAD:
            sregs[ins.dst, WORD] = cell[WORD]
            sregs[ins.dst, POISON] = tagged(cell[POISON], window.tag)
        else:
            cell[WORD], cell[POISON] = sregs[ins.a, WORD], sregs[ins.a, POISON]
    return op == isa.SIGNAL or op == isa.PRINT


@inlined
def _fill_smem(
    source: Window, target: Window, origins: Origin, address: int, smem: Scalars
) -> None:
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
