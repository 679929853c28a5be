"""What the two engines keep alike: scalar registers, SMEM, semaphores, pipes and history."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.faults import FAULT
from tpusim.ir.graph import Space
from tpusim.memory.layout import MAX_RANK
from tpusim.memory.pipes import make_pipes
from tpusim.memory.poison import POISON_WORD, UNWRITTEN

NEVER = 2**62
MOST_PENDING = 1024  # DMAs or signals on one semaphore that have not been waited for
MOST_CORES = 16

WORD, POISON = range(2)  # the last axis of scalar registers and of SMEM
TAKEN, ADDED = range(2)  # the ends of a semaphore's ring

TRAFFIC = ("hbm_read", "hbm_write", "cmem_read", "cmem_write")

# A DMA or a signal, from when it is issued until it has been waited for.
PENDING = np.dtype(
    [(name, np.int64) for name in ("window", "source", "remaining", "started", "done", "amount")]
    + [(name, np.int64) for name in ("pipe", "first_channel", "channels", "tile_cost_bytes")]
    + [("begins", np.int64), ("bytes", np.int64), ("pipe_cycles", np.int64)]
    + [(name, np.int64) for name in ("tiles_each", "tiles_over", "runs_each", "runs_over")]
    + [("origins", np.int64, (2, MAX_RANK)), ("clock", np.int32, (MOST_CORES,))]
)
_NOTES = np.dtype(
    [("signal_cycles", np.int64), ("semaphore", np.int64), ("origins", np.int64, (3, MAX_RANK))]
)


class Control(NamedTuple):
    windows: NDArray[Any]
    pipes: NDArray[Any]
    routes: NDArray[np.int64]  # [core, route]: a pipe
    sregs: NDArray[np.int32]  # [core, register, word or poison]
    smem: NDArray[np.int32]  # [core, address, word or poison]
    pending: NDArray[Any]  # [core, semaphore, place in its ring]
    ends: NDArray[np.int64]  # [core, semaphore, end]
    clocks: NDArray[np.int32]  # [core, core]: how far each core knows each other to have come
    history: NDArray[np.int32]  # [cell, core, read or write, its clock or its op]
    visits: NDArray[np.int8]  # for each output block, 1 + the core that has written it
    traffic: NDArray[np.int64]
    stalls: NDArray[np.int64]  # [core, op]: cycles
    runs: NDArray[np.int64]  # [core, basic block]
    notes: NDArray[Any]  # one record: settings, and what the last instruction worked out
    fault: NDArray[Any]  # one record


def make_control(program: Program, spans: list[Span]) -> Control:
    symbols, cores = program.symbols, len(spans)
    semaphores = symbols.words[Space.SEMAPHORE]
    host.require_memory(16 * cores * symbols.cell_count, "checking for races")
    notes = np.zeros(1, _NOTES)
    notes["signal_cycles"] = program.chip.signal_cycles
    return Control(
        symbols.windows,
        *make_pipes(program.chip, cores),
        np.stack([program.sregs(span) for span in spans]),
        np.tile(np.int32([POISON_WORD, UNWRITTEN]), (cores, symbols.words[Space.SMEM], 1)),  # type: ignore[arg-type]
        np.empty((cores, semaphores, MOST_PENDING), PENDING),
        np.zeros((cores, semaphores, 2), np.int64),
        np.eye(cores, dtype=np.int32),
        np.zeros((symbols.cell_count, cores, 2, 2), np.int32),
        np.zeros(symbols.output_blocks, np.int8),
        np.zeros(len(TRAFFIC), np.int64),
        np.zeros((cores, len(symbols.ops)), np.int64),
        np.zeros((cores, len(program.basic_blocks)), np.int64),
        notes,
        np.zeros(1, FAULT),
    )


def pending_dmas(control: Control) -> list[tuple[int, Any]]:
    """The DMAs not yet waited for, with their cores, oldest first."""
    found = [
        (int(core), control.pending[core, semaphore, place % MOST_PENDING])
        for core, semaphore in np.argwhere(control.ends[..., TAKEN] < control.ends[..., ADDED])
        for place in range(*control.ends[core, semaphore])
    ]
    dmas = [(core, entry) for core, entry in found if entry["window"] >= 0]
    return sorted(dmas, key=lambda item: (item[1]["started"], item[0]))
