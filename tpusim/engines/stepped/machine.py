"""Builds the stepped machine for a program, and runs its clock."""

import numpy as np

from tpusim import host
from tpusim.core import isa
from tpusim.core.units import CAUSES, SLOTS, units_of
from tpusim.engines import print_output
from tpusim.engines.diagnosis import check_finish, raise_fault
from tpusim.engines.kernel_launch import KernelLaunch, make_control
from tpusim.engines.kernel_record import Record, make_record
from tpusim.engines.shared_state import MAX_PENDING, Control
from tpusim.engines.stepped.buffers import Buffers
from tpusim.engines.stepped.clock import run_cycles
from tpusim.engines.stepped.state import BITS, CODES, Core, Descriptor, DmaEngines, Memories, Queue
from tpusim.ir import Space
from tpusim.memory.layout import LANES, SUBLANES, TILE_BYTES
from tpusim.memory.poison import POISON_WORD, UNWRITTEN
from tpusim.mxu.unit import OPERAND_ROWS, make_mxus

_PE_UPDATES_A_CALL = 1 << 29  # so that Ctrl-C is heard


class Machine:
    """At `cycle`, the cycles before that one have run."""

    def __init__(
        self, launch: KernelLaunch, *, prints: bool, control: Control | None = None
    ) -> None:
        program, chip, count = launch.program, launch.program.chip, len(launch.spans)
        self.launch, self.program, self.prints, self.cycle = launch, program, prints, launch.start
        self.control = control or make_control(launch)
        self.memories = _memories(launch, self.control)
        self.buffers = Buffers(program.symbols, self.control, self.memories)
        self.cores = Core.zeros(count)
        self.cores["following"] = 1
        self.causes = np.zeros((count, len(CAUSES)), np.int64)
        pipes = self.control.pipes
        max_dmas = count * program.symbols.words[Space.SEMAPHORE] * MAX_PENDING
        descriptors = Descriptor.empty((len(pipes), max_dmas))
        self._dma_engines = DmaEngines(Queue.zeros(len(pipes)), descriptors, pipes.copy())

        lanes = int(program.code["imm"][program.code["op"] == isa.ROWS].max(initial=1))
        pes = count * chip.mxus * chip.mxu_size**2 * lanes
        host.require_memory(40 * pes, "stepping the MXUs")
        self.mxus = make_mxus(
            count * chip.mxus, chip.mxu_size, lanes, chip.mxu_weights_per_cycle, chip.mxu_fifo_rows
        )
        self._cycles_a_call = max(_PE_UPDATES_A_CALL // max(pes, 4096), 1)
        patterns = program.symbols.pattern_table()
        self._tables = program.code, program.basic_blocks, patterns, units_of(chip)
        # Scratch space, since jitted code cannot allocate.
        self._slots_taken = np.zeros(len(SLOTS), np.int64)
        self.words = np.zeros((OPERAND_ROWS, LANES), np.int32)
        self.poison = np.zeros((OPERAND_ROWS, LANES), np.uint8)

    @property
    def done(self) -> bool:
        return bool(np.all(self.cores["basic_block"] == len(self.program.basic_blocks)))

    def run_to(self, cycle: int | None) -> None:
        """Run the cycles before `cycle`, or all of them."""
        state = self.cores, self.control, self.memories, self.mxus, self._dma_engines, self.causes
        arguments = *self._tables, *state, self._slots_taken, self.words, self.poison
        while not self.done and (cycle is None or self.cycle < cycle):
            until = self.cycle + self._cycles_a_call
            until = until if cycle is None else min(until, cycle)
            self.cycle = run_cycles(self.cycle, until, *arguments)
            if self.control.fault["kind"][0]:
                raise_fault(self.launch, self.control.fault[0])
            for core in np.flatnonzero(self.cores["prints"]):
                self._print(int(core))
        if self.done:
            check_finish(self.launch, self.control)

    def _print(self, core: int) -> None:
        op, self.cores["prints"][core] = self.program.symbols.ops[self.cores["prints"][core] - 1], 0
        if self.prints:
            print_output.show(op, lambda buffer: self.buffers.read(core, buffer)[0])

    def record(self) -> Record:
        return make_record(self.causes, self.control)


def _memories(launch: KernelLaunch, control: Control) -> Memories:
    symbols, count = launch.program.symbols, len(control.sregs)
    tile_count = symbols.vmem.tiles + launch.program.chip.vregs
    host.require_memory(2 * count * tile_count * TILE_BYTES, "stepping the cores' VMEM")
    tiles = np.empty((count, tile_count, 2, SUBLANES, LANES), np.int32)
    tiles[:, :, BITS], tiles.view(np.uint8)[:, :, CODES] = POISON_WORD, UNWRITTEN
    return Memories(
        np.zeros(control.sregs.shape[:2], np.int64),
        tiles,
        np.zeros((count, tile_count, OPERAND_ROWS), np.int64),
        symbols.vmem.tiles,
        np.tile(np.array([POISON_WORD, UNWRITTEN], np.int32), (symbols.words[Space.CMEM], 1)),
        launch.addresses(),
    )
