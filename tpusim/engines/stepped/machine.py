"""Builds the stepped machine for a program, and runs its clock."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.core import isa
from tpusim.core.units import CAUSES, SLOTS, units_of
from tpusim.engines import print_output
from tpusim.engines.diagnosis import check_finish, raise_fault
from tpusim.engines.kernel_record import Record, make_record
from tpusim.engines.shared_state import MOST_PENDING, Control, make_control
from tpusim.engines.stepped.buffers import Buffers
from tpusim.engines.stepped.clock import run_cycles
from tpusim.engines.stepped.state import BITS, CODES, CORE, QUEUE, TICKET, Memories
from tpusim.ir.graph import Space
from tpusim.memory.layout import LANES, SUBLANES, TILE_BYTES
from tpusim.memory.poison import POISON_WORD, UNWRITTEN
from tpusim.mxu.unit import OPERAND_ROWS, make_mxus

_PE_UPDATES_A_CALL = 1 << 29  # so that Ctrl-C is heard


class Machine:
    """At `cycle`, the cycles before that one have run. `arrays` are the inputs and the outputs."""

    def __init__(
        self,
        program: Program,
        spans: list[Span],
        arrays: Sequence[NDArray[Any]],
        *,
        prints: bool = True,
        control: Control | None = None,
    ) -> None:
        chip, count = program.chip, len(spans)
        self.program, self.spans, self.arrays, self.prints, self.cycle = (
            program,
            spans,
            arrays,
            prints,
            0,
        )
        self.control = control or make_control(program, spans)
        self.memories = _memories(program, self.control, arrays)
        self.buffers = Buffers(program.symbols, self.control, self.memories)
        self.cores = np.zeros(count, CORE)
        self.cores["following"] = 1
        self.causes = np.zeros((count, len(CAUSES)), np.int64)
        self.queues = np.zeros(len(self.control.pipes), QUEUE)
        most_dmas = count * program.symbols.words[Space.SEMAPHORE] * MOST_PENDING
        self.tickets = np.empty((len(self.queues), most_dmas), TICKET)

        lanes = int(program.code["imm"][program.code["op"] == isa.ROWS].max(initial=1))
        pes = count * chip.mxus * chip.mxu_size**2 * lanes
        host.require_memory(40 * pes, "stepping the MXUs")
        self.mxus = make_mxus(
            count * chip.mxus, chip.mxu_size, lanes, chip.mxu_weights_per_cycle, chip.mxu_fifo_rows
        )
        self._cycles_a_call = max(_PE_UPDATES_A_CALL // max(pes, 4096), 1)
        self._tables = (
            program.code,
            program.basic_blocks,
            program.symbols.pattern_table(),
            units_of(chip),
        )
        self.workspace = (
            np.zeros(len(SLOTS), np.int64),
            np.zeros((OPERAND_ROWS, LANES), np.int32),
            np.zeros((OPERAND_ROWS, LANES), np.uint8),
        )

    @property
    def done(self) -> bool:
        return bool(np.all(self.cores["basic_block"] == len(self.program.basic_blocks)))

    def run_to(self, cycle: int | None) -> None:
        """Run the cycles before `cycle`, or all of them."""
        state = self.cores, self.control, self.memories, self.mxus, self.queues, self.tickets
        while not self.done and (cycle is None or self.cycle < cycle):
            until = self.cycle + self._cycles_a_call
            until = until if cycle is None else min(until, cycle)
            self.cycle = run_cycles(
                self.cycle, until, *self._tables, *state, self.causes, *self.workspace
            )
            if self.control.fault["kind"][0]:
                raise_fault(self.program, self.spans, self.control.fault[0])
            for core in np.flatnonzero(self.cores["prints"]):
                self._print(int(core))
        if self.done:
            check_finish(self.program, self.spans, self.control)

    def _print(self, core: int) -> None:
        op, self.cores["prints"][core] = self.program.symbols.ops[self.cores["prints"][core] - 1], 0
        if self.prints:
            print_output.show(op, lambda buffer: self.buffers.read(core, buffer)[0])

    def record(self) -> Record:
        return make_record(self.causes, self.control)


def _memories(program: Program, control: Control, arrays: Sequence[NDArray[Any]]) -> Memories:
    symbols, count = program.symbols, len(control.sregs)
    tile_count = symbols.vmem.tiles + program.chip.vregs
    host.require_memory(2 * count * tile_count * TILE_BYTES, "stepping the cores' VMEM")
    tiles = np.empty((count, tile_count, 2, SUBLANES, LANES), np.int32)
    tiles[:, :, BITS], tiles.view(np.uint8)[:, :, CODES] = POISON_WORD, UNWRITTEN
    return Memories(
        np.zeros(control.sregs.shape[:2], np.int64),
        tiles,
        np.zeros((count, tile_count, OPERAND_ROWS), np.int64),
        symbols.vmem.tiles,
        np.tile(np.array([POISON_WORD, UNWRITTEN], np.int32), (symbols.words[Space.CMEM], 1)),
        np.array([array.ctypes.data for array in arrays], np.int64),
    )
