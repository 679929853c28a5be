"""Chooses the cycles that a page steps through, if the user has not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.engines.event_log import BASIC_BLOCK, STALL, Events
from tpusim.engines.replay import Replay
from tpusim.profiler.cycle_window import Choice
from tpusim.profiler.timeline_builder import Runs

_CYCLES = 2000
_LEAD_CYCLES = 150  # of the stall before that work, or before the work if no stall is near


def default_window(runs: Runs, starts: Sequence[int], run_cycles: int) -> Choice:
    """Where the costliest kernel with a dot first uses an MXU or, with no dot, its vregs."""
    number = max(range(len(runs)), key=lambda at: (_has_dot(runs[at][0]), runs[at][1].cycles))
    replay, has_dot = runs[number][0], _has_dot(runs[number][0])
    opcodes = replay.program.code["op"]
    stall_end, work = _first_work(replay, opcodes == isa.ROWS if has_dot else opcodes >= isa.LOAD)
    is_near = work[0] - stall_end < _CYCLES * 2 // 3
    start = starts[number] + (stall_end if is_near else work[0]) - _LEAD_CYCLES
    start = max(min(start, run_cycles - _CYCLES), 0)
    cycles = range(start, min(start + _CYCLES, run_cycles))

    # It opens while the first row's results are leaving, and on a bundle if one is near.
    side = replay.program.chip.mxu_size * has_dot
    leaving = range(work[0] + side, work[0] + side * 5 // 4 + 1)
    opening = starts[number] + max((x for x in work if x in leaving), default=leaving[-1])
    kernel = "the kernel" if len(runs) == 1 else f"the costliest kernel{' with a dot' * has_dot}"
    why = f"where {kernel} {'first uses an MXU' if has_dot else 'begins its work'}"
    return Choice(cycles, min(opening, cycles[-1]), why if start else "the start of the run")


def _has_dot(replay: Replay) -> bool:
    return bool((replay.program.code["op"] == isa.ROWS).any())


def _first_work(replay: Replay, is_work: NDArray[np.bool_]) -> tuple[int, list[int]]:
    """The end of the last stall before such instructions, and their cycles in one basic block."""
    cycles, extents = replay.program.code["cycle"], replay.program.basic_blocks.tolist()
    work = [cycles[first:end][is_work[first:end]].tolist() for first, end, _ in extents]
    has_work, firsts, stall_ends = np.array(list(map(bool, work))), list[list[int]](), [0]

    def sink(events: Events) -> None:
        if firsts:
            return
        stall_ends.extend(events["end"][events["kind"] == STALL].tolist())
        blocks = events[events["kind"] == BASIC_BLOCK]
        for block in blocks[has_work[blocks["what"]]][:1]:
            firsts.append([int(block["start"]) + cycle for cycle in work[block["what"]]])

    replay.play(sink)
    first = firsts[0] if firsts else [0]
    return max(end for end in stall_ends if end <= first[0]), first
