"""A core's slots and latencies, as tables that the scheduler and the stepped engine both read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.core import isa
from tpusim.jit import inlined

SLOTS = (
    "scalar",
    "dma",
    "vector",
    "load",
    "store",
    "eup",
    "xlu",
    "transpose",
    "push",
    "pop",
    "check",
)
VECTOR_SLOTS = (SLOTS.index("vector"), SLOTS.index("load"), SLOTS.index("store"))

# Where a core's cycles go. A cycle counts for the first of these that holds:
#   dma_wait     the core is stalled on a DMA
#   sync_wait    the core is stalled on a semaphore that a core signals
#   mxu          rows are entering an MXU
#   vector       every ALU, load or store slot of the bundle is taken
#   mxu_latency  weights are loading, or rows are on their way through an MXU
#   vector       an instruction is in flight in the VPU, the EUP or an XLU, or to or from VMEM
#   scalar       anything else: indices, branches, starting DMAs
CAUSES = ("mxu", "vector", "mxu_latency", "scalar", "dma_wait", "sync_wait")
MXU_CAUSE, VECTOR_CAUSE, MXU_LATENCY_CAUSE, SCALAR_CAUSE, DMA_WAIT_CAUSE, SYNC_WAIT_CAUSE = range(6)


class Units(NamedTuple):
    slot: NDArray[np.int64]  # by opcode
    latency_cycles: NDArray[np.int64]  # by opcode
    slot_count: NDArray[np.int64]  # by slot
    period_cycles: NDArray[np.int64]  # by slot: it can issue once in this many cycles


def units_of(chip: Chip) -> Units:
    alus = (isa.SPLAT, isa.IOTA, isa.VECTOR, isa.UNPACK, isa.PACK, isa.SHUFFLE)
    table = {
        isa.SCALAR: ("scalar", chip.scalar_latency_cycles),
        isa.BRANCH: ("scalar", chip.branch_cycles),
        **dict.fromkeys((isa.DMA_WAIT, isa.WAIT, isa.PRINT), ("scalar", 1)),
        **dict.fromkeys((isa.DMA_START, isa.SIGNAL), ("dma", 1)),
        isa.SCALAR_LOAD: ("scalar", chip.load_latency_cycles),
        isa.SCALAR_STORE: ("scalar", chip.store_latency_cycles),
        isa.CHECK: ("check", 1),
        isa.LOAD: ("load", chip.load_latency_cycles),
        isa.STORE: ("store", chip.store_latency_cycles),
        isa.TRANSPOSE: ("transpose", chip.xlu_latency_cycles),
        **dict.fromkeys(alus, ("vector", chip.vector_latency_cycles)),
        isa.EUP: ("eup", chip.eup_latency_cycles),
        **dict.fromkeys((isa.PERMUTE, isa.REDUCE), ("xlu", chip.xlu_latency_cycles)),
        **dict.fromkeys((isa.WEIGHTS, isa.ROWS), ("push", 1)),
        isa.POP: ("pop", chip.pop_latency_cycles),
    }
    # A check is the simulator's and not the machine's, so it never runs out of slots.
    counts = {"dma": 1, "eup": 1, "xlu": chip.xlus, "transpose": chip.xlus, "check": 1 << 30}
    if chip.pop_slots >= chip.mxus:  # each MXU has its own, which its port limits
        counts["pop"] = 1 << 30
    periods = {"eup": chip.eup_cycles, "transpose": chip.transpose_cycles}
    slots, latencies = zip(*(table[op] for op in range(len(isa.OPCODES))), strict=True)
    return Units(
        np.array([SLOTS.index(slot) for slot in slots], np.int64),
        np.array(latencies, np.int64),
        np.array([counts.get(slot) or getattr(chip, f"{slot}_slots") for slot in SLOTS], np.int64),
        np.array([periods.get(slot, 1) for slot in SLOTS], np.int64),
    )


@inlined
def window_count(instruction: isa.Instruction) -> int:
    """How many windows an instruction uses. They are consecutive, from number `imm` on."""
    op = instruction.op
    return 3 if op == isa.DMA_START else 1 if isa.BRANCH < op < isa.LOAD and op != isa.PRINT else 0
