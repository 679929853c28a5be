"""Lets the transposes of a basic block share the VMEM through which they pass.

Lowering gives every input of a transpose its own tiles. Once the instructions have an order, each
*square* of up to 128 rows needs a slot only from its first store to its last read.
"""

from collections import deque

import numpy as np

from tpusim.compiler.vliw.alias_analysis import Cells
from tpusim.compiler.vliw.instruction_order import Indices
from tpusim.core import isa
from tpusim.memory.layout import LANES, SUBLANES

_SLOT_TILES = LANES // SUBLANES
_SPARE_SLOTS = 8  # a slot that is reused at once would make a store wait for the XLU


def share_staging(
    code: isa.Code, cells: Cells, ordered: Indices, first_tile: int, tiles: int
) -> tuple[isa.Code, Cells, int]:
    """Code whose staging takes `tiles` from `first_tile` on, rewritten to take fewer; and those."""
    if tiles <= _SPARE_SLOTS * _SLOT_TILES:
        return code, cells, tiles
    accesses = ordered[((code["op"] == isa.TRANSPOSE) | (code["flags"] == isa.STAGED))[ordered]]
    addresses = code["imm"][accesses]
    starts = np.unique(code["imm"][code["op"] == isa.TRANSPOSE])
    squares = np.searchsorted(starts, addresses, side="right") - 1
    slots = _slots(squares.tolist())
    if (needed := (max(slots, default=-1) + 1) * _SLOT_TILES) >= tiles:
        return code, cells, tiles
    code, cells = isa.concatenate([code]), cells.copy()
    places = (first_tile + np.array(slots, np.int32) * _SLOT_TILES) * SUBLANES
    code["imm"][accesses] = places + addresses - starts[squares]
    cells[accesses] = cells.max() + 1 + np.array(slots, np.int32)[:, None]
    return code, cells, needed


def _slots(squares: list[int]) -> list[int]:
    """The slot for each access, given the square that it touches."""
    last = {square: place for place, square in enumerate(squares)}
    slot_of: dict[int, int] = {}
    free, count = deque[int](), 0
    for place, square in enumerate(squares):
        if square not in slot_of:
            if len(free) < _SPARE_SLOTS:
                free.appendleft(count)
                count += 1
            slot_of[square] = free.popleft()
        if last[square] == place:
            free.append(slot_of[square])
    return [slot_of[square] for square in squares]
