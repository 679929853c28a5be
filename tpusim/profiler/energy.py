"""An estimate of a run's energy: counts of what it did, times the chip's figure for each."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.vliw.program import Program, basic_block_numbers
from tpusim.core import isa
from tpusim.engines.kernel_record import Record, mxu_passes
from tpusim.memory.layout import LANES, SUBLANES, TILE_BYTES


def count_work(runs: Iterable[tuple[Program, Record]]) -> Counter[str]:
    """Multiply-adds, lanes of vector instructions and bytes, over all kernels and cores."""
    work: Counter[str] = Counter()
    for program, record in runs:
        for dot, macs in mxu_passes(program, record):
            work["float_macs" if dot.formats[0].is_float else "int8_macs"] += macs
        each = record.basic_block_runs.sum(axis=0)[basic_block_numbers(program.basic_blocks)]
        issued = np.bincount(program.code["op"], each, len(isa.OPCODES))
        work["alu_lanes"] += int(issued[isa.SPLAT : isa.EUP].sum()) * SUBLANES * LANES
        work["other_lanes"] += int(issued[isa.EUP : isa.WEIGHTS].sum()) * SUBLANES * LANES
        work["vmem_bytes"] += int(issued[isa.LOAD : isa.SPLAT].sum()) * TILE_BYTES
        for memory in ("hbm", "cmem"):
            moved = record.traffic[f"{memory}_read"] + record.traffic[f"{memory}_write"]
            work[f"{memory}_bytes"] += moved
            work["vmem_bytes"] += moved  # taken to be the copy's other end
    return work


def estimate_energy(work: Counter[str], chip: Chip, seconds: float) -> dict[str, float]:
    """Joules, by component."""
    float_joules = work["float_macs"] * chip.float_mac_joules
    return {
        "macs": float_joules + work["int8_macs"] * chip.int8_mac_joules,
        "vector": (work["alu_lanes"] + work["other_lanes"]) * chip.vector_op_joules,
        "vmem": work["vmem_bytes"] * chip.vmem_byte_joules,
        "cmem": work["cmem_bytes"] * chip.cmem_byte_joules,
        "hbm": work["hbm_bytes"] * chip.hbm_byte_joules,
        "static": seconds * chip.idle_watts,
    }
