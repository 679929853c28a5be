"""Chooses the cycles that a page steps through, if the user has not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.engines.event_log import BASIC_BLOCK, Events
from tpusim.engines.replay import Replay
from tpusim.profiler.cycle_window import Choice
from tpusim.profiler.timeline_builder import Runs

_CYCLES = 2000
_LEAD_CYCLES = 150  # before the work, which mostly follows a stall


def default_window(runs: Runs, starts: Sequence[int], run_cycles: int) -> Choice:
    """Where the costliest kernel with a dot first uses an MXU or, with no dot, its vregs."""
    number = max(range(len(runs)), key=lambda at: (_has_dot(runs[at][0]), runs[at][1].cycles))
    replay, has_dot = runs[number][0], _has_dot(runs[number][0])
    opcodes = replay.program.code["op"]
    begins, work = _first_work(replay, opcodes == isa.ROWS if has_dot else opcodes >= isa.LOAD)
    begins += starts[number]
    start = begins - _LEAD_CYCLES + (work[0] if work[0] > _CYCLES // 2 else 0)
    start = max(min(start, run_cycles - _CYCLES), 0)
    cycles = range(start, min(start + _CYCLES, run_cycles))

    # By then the first row's results are leaving.
    telling = work[0] + replay.program.chip.mxu_size * 5 // 4 * has_dot
    opening = begins + max(cycle for cycle in work if cycle <= telling)
    kernel = "the kernel" if len(runs) == 1 else f"the costliest kernel{' with a dot' * has_dot}"
    why = f"where {kernel} {'first uses an MXU' if has_dot else 'begins its work'}"
    return Choice(cycles, min(opening, cycles[-1]), why if start else "the start of the run")


def _has_dot(replay: Replay) -> bool:
    return bool((replay.program.code["op"] == isa.ROWS).any())


def _first_work(replay: Replay, is_work: NDArray[np.bool_]) -> tuple[int, list[int]]:
    """When the first basic block with such instructions begins, and their cycles within it."""
    cycles, extents = replay.program.code["cycle"], replay.program.basic_blocks.tolist()
    work = [cycles[first:end][is_work[first:end]].tolist() for first, end, _ in extents]
    has_work, found = np.array(list(map(bool, work))), []

    def sink(events: Events) -> None:
        blocks = events[events["kind"] == BASIC_BLOCK]
        for block in blocks[has_work[blocks["what"]]][:1]:
            found.append((int(block["start"]), work[block["what"]]))

    replay.play(sink)
    return min(found, default=(0, [0]))
