"""Builds the stepped machine for a program, and runs its clock."""

import math

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.core import isa
from tpusim.core.units import CAUSES, SLOTS, units_of
from tpusim.engines import print_output
from tpusim.engines.diagnosis import raise_fault
from tpusim.engines.kernel_exit import check_finish
from tpusim.engines.kernel_launch import AnyLaunch, addresses_of, cores_of, make_control
from tpusim.engines.kernel_record import Record, make_records
from tpusim.engines.shared_state import MAX_PENDING, NEVER, Control, Scalars, chip_of
from tpusim.engines.stepped.clock import run_cycles
from tpusim.engines.stepped.state import (
    BITS,
    LOW_CODES,
    MAX_TILE_ROWS,
    PLANES,
    Core,
    Descriptor,
    DmaEngines,
    Memories,
    Queue,
    Tiles,
)
from tpusim.engines.stepped.tile_arrays import pack_tiles, show_poison, unpack_tiles
from tpusim.ir import Buffer, Space
from tpusim.memory.layout import LANES, SUBLANES, TILE_BYTES, ceil_div, strip_tiles
from tpusim.memory.pipes import Leg
from tpusim.memory.poison import POISON_WORD, UNWRITTEN, has_real_bits
from tpusim.mxu.unit import Poison, make_mxus
from tpusim.numerics.casts import from_words
from tpusim.numerics.formats import HostArray
from tpusim.numerics.words import Words

_PE_UPDATES_A_CALL = 1 << 29  # so that Ctrl-C is heard
_MAX_QUEUED_LEGS = 1 << 16  # on one pipe


class Machine:
    """At `cycle`, the cycles before that one have run."""

    def __init__(self, launch: AnyLaunch, *, prints: bool, control: Control | None = None) -> None:
        starts = [chip.start for chip, _ in cores_of(launch)]
        program, chip, count = launch.program, launch.program.chip, len(starts)
        self.launch, self.program, self.prints, self.cycle = launch, program, prints, launch.start
        self.control = control or make_control(launch)
        self.memories = _memories(launch, self.control)
        self.cores = Core.zeros(count)
        self.cores["following"], self.cores["resumes"] = 1, starts
        self.causes = np.zeros((count, len(CAUSES)), np.int64)
        pipes = self.control.pipes
        per_core = program.symbols.words[Space.SEMAPHORE] * MAX_PENDING
        shape = len(pipes), min(count * per_core, _MAX_QUEUED_LEGS)
        rings = Descriptor.empty(shape), Leg.empty(shape)
        self._dma_engines = DmaEngines(Queue.zeros(len(pipes)), *rings, pipes.copy())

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
        self.words = np.zeros((MAX_TILE_ROWS, LANES), np.int32)
        self.poison = np.zeros((MAX_TILE_ROWS, LANES), np.uint8)

    @property
    def done(self) -> bool:
        return self.has_finished(range(len(self.cores)))

    def has_finished(self, cores: range) -> bool:
        reached = self.cores["basic_block"][cores.start : cores.stop]
        return bool(np.all(reached == len(self.program.basic_blocks)))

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

    def records(self) -> list[Record]:
        """One for each chip."""
        return make_records(self.launch, self.causes, self.control)

    def read_buffer(self, core: int, buffer: Buffer) -> tuple[HostArray, Poison]:
        """Copies of its values and poison codes. A poisoned element reads as poison's bits."""
        shape, fmt = buffer.type.shape, buffer.type.format
        if buffer.space is Space.VMEM:
            padded = unpack_tiles(self._tiles(core, buffer), fmt)
            values, codes = (_from_strips(x, shape) for x in padded)
        else:
            words, codes = self._flat(core, buffer).T.reshape(2, *shape)
            values, codes = from_words(words, fmt), codes.astype(np.uint8)
        show_poison(values, fmt, codes != 0)
        return values, codes

    def write_buffer(self, core: int, buffer: Buffer, words: Words, codes: Poison) -> None:
        """The words are in the format that the fast engine keeps the buffer in."""
        kind = self.program.symbols.stored_type(buffer)
        shape, fmt = kind.shape, kind.format
        codes = codes.ravel()
        garbage = (codes != 0) & ~has_real_bits(codes)  # type: ignore[arg-type]
        words = np.where(garbage, np.int32(POISON_WORD), words.ravel())
        if buffer.space is not Space.VMEM:
            self._flat(core, buffer)[:] = np.stack([words, codes], axis=1)
            return
        tiles, values = self._tiles(core, buffer), from_words(words, fmt)
        show_poison(values, fmt, garbage)
        padded = unpack_tiles(tiles, fmt)
        for strips, array in zip(padded, (values, codes), strict=True):
            _into_strips(strips, array.reshape(-1, shape[-1]))
        pack_tiles(tiles, fmt, *padded)

    def _flat(self, core: int, buffer: Buffer) -> NDArray[np.int32]:
        cmem: Scalars = self.memories.cmem[chip_of(core, self.control)]
        memory = cmem if buffer.space is Space.CMEM else self.control.smem[core]
        return memory[self.program.symbols.bases[buffer] :][: buffer.type.size]

    def _tiles(self, core: int, buffer: Buffer) -> Tiles:
        """A view of its tiles, as [across, down]."""
        kind, first = buffer.type, self.program.symbols.bases[buffer]
        across, down = ceil_div(kind.shape[-1], LANES), strip_tiles(kind.shape, kind.format)
        tiles = self.memories.tiles[core, first : first + across * down]
        return tiles.reshape(across, down, *tiles.shape[1:])


def _from_strips(strips: HostArray, shape: tuple[int, ...]) -> HostArray:
    """An array, from its padded rows as [across, down, row, lane]."""
    padded = np.moveaxis(strips, 0, 2).reshape(-1, len(strips) * LANES)
    return padded[: math.prod(shape[:-1]), : shape[-1]].reshape(shape).copy()


def _into_strips(strips: HostArray, matrix: HostArray) -> None:
    for across, rows in enumerate(strips.reshape(len(strips), -1, LANES)):
        part = matrix[:, across * LANES : (across + 1) * LANES]
        rows[: len(part), : part.shape[1]] = part


def _memories(launch: AnyLaunch, control: Control) -> Memories:
    symbols, count = launch.program.symbols, len(control.sregs)
    tile_count = symbols.vmem.tiles + launch.program.chip.vregs
    host.require_memory(PLANES * count * tile_count * TILE_BYTES, "stepping the cores' VMEM")
    tiles = np.empty((count, tile_count, PLANES, SUBLANES, LANES), np.int32)
    tiles[:, :, BITS], tiles.view(np.uint8)[:, :, LOW_CODES:] = POISON_WORD, UNWRITTEN
    unwritten = np.array([POISON_WORD, UNWRITTEN], np.int32)
    return Memories(
        np.zeros(control.sregs.shape[:2], np.int64),
        tiles,
        np.zeros((count, tile_count, MAX_TILE_ROWS), np.int64),
        symbols.vmem.tiles,
        np.tile(unwritten, (len(launch.chips), symbols.words[Space.CMEM], 1)),
        addresses_of(launch),
    )
