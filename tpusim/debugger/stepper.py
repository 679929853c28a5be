"""Steps a machine so that its state does not depend on how it got there.

Vregs, spills and the PEs' weights mean nothing once their basic block is over, and the fast engine
has none to hand over. So they are wiped whenever a core is *at rest*: between two basic blocks, or
at a wait.
"""

import math

import numpy as np

from tpusim.core import isa
from tpusim.debugger.dma_state import stalled_on, wait_instruction
from tpusim.engines.shared_state import NEVER, WORD
from tpusim.engines.stepped.machine import Machine
from tpusim.engines.stepped.state import BITS, LOW_CODES
from tpusim.ir import Space
from tpusim.memory.layout import tile_grid
from tpusim.memory.poison import POISON_WORD, UNWRITTEN


class Stepper:
    def __init__(self, machine: Machine) -> None:
        self.machine, symbols = machine, machine.program.symbols
        self.longest_basic_block_cycles = int(machine.program.basic_blocks["cycles"].max())
        # As of each core's last rest, since a basic block may advance the grid step before it ends.
        self.sregs = machine.control.sregs[..., WORD].copy()
        in_vmem = [(x.type, base) for x, base in symbols.bases.items() if x.space is Space.VMEM]
        ends = (base + math.prod(tile_grid(kind.shape, kind.format)) for kind, base in in_vmem)
        self._first_spill = max(ends, default=0)

    def run_to(self, cycle: int) -> None:
        machine = self.machine
        # Every core comes to rest again after this, so nothing need be wiped before it.
        machine.run_to(cycle - self.longest_basic_block_cycles)
        self._wipe()
        while machine.cycle < cycle and not machine.done:
            machine.run_to(cycle if cycle == machine.cycle + 1 else min(cycle, self._next_stop()))
            self._wipe()

    def _next_stop(self) -> int:
        """A later cycle, before which no core begins a basic block."""
        machine, program, stop = self.machine, self.machine.program, NEVER
        for number, core in enumerate(machine.cores):
            if core["basic_block"] == len(program.basic_blocks):
                continue
            if (wait := stalled_on(machine, number)) is not None:
                stop = min(stop, wait.ends + 1)
                continue
            _, end, ticks = program.basic_blocks.item(core["basic_block"])
            rest = program.code[core["pc"] : end]
            signals = rest["cycle"][rest["op"] == isa.SIGNAL]  # which may end another's stall
            ticks = signals[0] + 1 if len(signals) else ticks
            stop = min(stop, max(machine.cycle, core["resumes"]) + int(ticks) - core["tick"])
        return int(stop)

    def _wipe(self) -> None:
        machine, memories = self.machine, self.machine.memories
        mxus = machine.program.chip.mxus
        for core in range(len(machine.cores)):
            if machine.cores["tick"][core] and wait_instruction(machine, core) is None:
                continue
            self.sregs[core] = machine.control.sregs[core, :, WORD]
            written = memories.rows_ready[core, memories.first_vreg :, 0]
            if written.any():
                written[:] = 0
                tiles = memories.tiles[core, self._first_spill :]
                tiles[:, BITS], tiles.view(np.uint8)[:, LOW_CODES:] = POISON_WORD, UNWRITTEN
                for registers in (machine.mxus.mesh.pes, machine.mxus.mesh.weights):
                    registers[core * mxus : (core + 1) * mxus] = 0
