"""Builds the stepped machine for a program, and runs its clock."""

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.core import isa
from tpusim.core.units import CAUSES, SLOTS, units_of
from tpusim.engines import print_output
from tpusim.engines.diagnosis import check_finish, raise_fault
from tpusim.engines.kernel_launch import KernelLaunch, make_control
from tpusim.engines.kernel_record import Record, make_record
from tpusim.engines.shared_state import MAX_PENDING, NEVER, Control
from tpusim.engines.stepped.clock import run_cycles
from tpusim.engines.stepped.state import BITS, CODES, Core, Descriptor, DmaEngines, Memories, Queue
from tpusim.ir import Buffer, Space
from tpusim.memory.layout import LANES, SUBLANES, TILE_BYTES, as_matrices, tile_grid
from tpusim.memory.poison import POISON_WORD, UNWRITTEN
from tpusim.mxu.unit import OPERAND_ROWS, Poison, make_mxus
from tpusim.numerics.casts import cast
from tpusim.numerics.codec import Words
from tpusim.numerics.formats import HostArray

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

    def run_to(self, cycle: int = NEVER) -> None:
        """Run the cycles before `cycle`, or all of them."""
        state = self.cores, self.control, self.memories, self.mxus, self._dma_engines, self.causes
        arguments = *self._tables, *state, self._slots_taken, self.words, self.poison
        while not self.done and self.cycle < cycle:
            until = min(self.cycle + self._cycles_a_call, cycle)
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
            print_output.show(op, lambda buffer: self.read_buffer(core, buffer)[0])

    def record(self) -> Record:
        return make_record(self.causes, self.control)

    def read_buffer(self, core: int, buffer: Buffer) -> tuple[HostArray, Poison]:
        """Copies of its values and poison codes. A poisoned element reads as poison's bits."""
        kind = buffer.type
        if buffer.space is Space.VMEM:
            fields = self._fields(core, buffer)
            matrices, rows, columns = as_matrices(kind.shape)
            padded = fields.reshape(2, matrices, -1, fields.shape[-2] * LANES)
            bits, codes = padded[:, :, :rows, :columns].reshape(2, *kind.shape).copy()
        else:
            words, codes = self._flat(core, buffer).T.reshape(2, *kind.shape).copy()
            values = cast(words.view(kind.format.wide.dtype), kind.dtype)
            bits = values.view(f"i{kind.format.itemsize}")
        codes = codes.astype(np.uint8)
        bits[codes != 0] = POISON_WORD if kind.dtype != np.bool_ else 1
        return bits.view(kind.dtype), codes

    def write_buffer(self, core: int, buffer: Buffer, words: Words, codes: Poison) -> None:
        kind = buffer.type
        words = np.where(codes.ravel(), np.int32(POISON_WORD), words.ravel())
        if buffer.space is not Space.VMEM:
            self._flat(core, buffer)[:] = np.stack([words, codes.ravel()], axis=1)
            return
        fields, (matrices, rows, columns) = self._fields(core, buffer), as_matrices(kind.shape)
        padded = fields.reshape(2, matrices, -1, fields.shape[-2] * LANES).copy()
        bits = cast(words.view(kind.format.wide.dtype), kind.dtype).view(fields.dtype)
        for plane, values in zip(padded, (bits, codes.astype(fields.dtype)), strict=True):
            plane[:, :rows, :columns] = values.reshape(matrices, rows, columns)
        fields[...] = padded.reshape(fields.shape)

    def _flat(self, core: int, buffer: Buffer) -> NDArray[np.int32]:
        memory = self.memories.cmem if buffer.space is Space.CMEM else self.control.smem[core]
        return memory[self.program.symbols.bases[buffer] :][: buffer.type.size]

    def _fields(self, core: int, buffer: Buffer) -> NDArray[np.signedinteger]:
        """A view of its tiles as [plane, matrix, down, field, sublane, across, lane]."""
        fmt = buffer.type.format
        matrices, down, across = tile_grid(buffer.type.shape, fmt)
        first = self.program.symbols.bases[buffer]
        tiles = self.memories.tiles[core, first : first + matrices * down * across]
        shape = matrices, across, down, 2, SUBLANES, LANES, -1
        return tiles.view(f"i{fmt.itemsize}").reshape(shape).transpose(3, 0, 2, 6, 4, 1, 5)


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
