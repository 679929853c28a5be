"""Finds which loads and stores of a basic block may touch the same memory."""

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.numerics.formats import FORMATS

Cells = NDArray[np.int32]

_BITS = np.array([fmt.bits for fmt in FORMATS], np.int64)


def memory_cells(code: isa.Code) -> Cells:
    """Two cell numbers for each instruction. Accesses that share no cell are independent.

    Where addresses can be compared, a cell is as many rows as an access can span; otherwise it is
    the whole buffer. Loads from a buffer that the basic block never stores to have none.
    """
    cells = np.full((len(code), 2), isa.NONE, np.int32)
    op, buffer = code["op"], code["unit"]
    count = 0
    for written in np.unique(buffer[op == isa.STORE]):
        at = np.flatnonzero((op >= isa.LOAD) & (op <= isa.TRANSPOSE) & (buffer == written))
        accesses = isa.take(code, at)
        ends = np.zeros((len(at), 2), np.int64)
        bits = _BITS[accesses["format"]]  # of a row, since a buffer may be seen in several formats
        is_fixed = accesses["s"][0] == isa.NONE
        if np.ptp(accesses["s"]) == 0 and (is_fixed or np.ptp(bits) == 0):
            reach = ((accesses["rows"] - 1) * accesses["stride"] + 1) * bits - 1
            firsts = accesses["imm"] * bits
            ends = np.stack([firsts, firsts + reach], axis=1) - firsts.min()
            ends //= reach.max() + 1
        cells[at] = ends + count
        count = cells[at].max() + 1
    return cells
