"""What crosses an MXU, read from the static schedule. No values are needed.

All that is issued in cycle t reaches PE(k, c) in cycle t + k + c, so the cycles of issue tell which
PEs hold weights and which a row is passing. `mxu/mesh_state.py` describes the mesh.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from tpusim.chips import Chip
from tpusim.core import isa
from tpusim.memory.layout import ceil_div
from tpusim.mxu.unit import RESULT_ROWS, TRANSPOSED_COST


class Launch(NamedTuple):
    """Rows that enter the array, `rate` in each cycle."""

    start: int
    rows: int
    rate: int


class WeightLoad(NamedTuple):
    """One push's weights, and the cycles in which each stage of their life sets out."""

    pushed: int  # to the weight port
    written: int  # to the shadow registers
    switched: int  # to the registers that multiply
    replaced: int
    expires: int  # in every PE at once, with their basic block
    tile: int  # how many switches came before theirs, in that basic block
    row: int  # this and the next three are their block of PEs
    rows: int
    col: int
    cols: int


@dataclass(eq=False)
class Wavefronts:
    """Those of one MXU that show in a window of cycles."""

    launches: list[Launch] = field(default_factory=list)
    loads: list[WeightLoad] = field(default_factory=list)
    pops: list[int] = field(default_factory=list)  # the cycles that take results from the FIFO
    earlier_rows: int = 0  # those of launches left out, less those of pops left out

    def add(self, code: isa.Code, start: int, end: int, chip: Chip, window: range) -> None:
        """`code` has this MXU's instructions in a basic block that works from `start` to `end`."""
        oldest = window.start - 2 * chip.mxu_size  # what was issued by then has left the mesh
        op, is_last, cycles = (
            code["op"],
            code["flags"] & isa.LAST != 0,
            start + code["cycle"].astype(int),
        )
        launched = (op == isa.ROWS) & is_last
        columns = cycles[launched], code["rows"][launched], code["imm"][launched]
        for launch in map(Launch, *(column.tolist() for column in columns)):
            if launch.start + launch.rows <= oldest:
                self.earlier_rows += launch.rows
            elif launch.start < window.stop:
                self.launches.append(launch)
        popped = cycles[(op == isa.POP) & is_last]
        self.earlier_rows -= RESULT_ROWS * int((popped < window.start).sum())
        self.pops += popped[(window.start <= popped) & (popped < window.stop)].tolist()

        switches = [*cycles[launched & (code["flags"] & isa.SWITCH != 0)].tolist(), end, end]
        fields = (code[name][op == isa.WEIGHTS].tolist() for name in _WEIGHT_FIELDS)
        for cycle, flags, row, rows, col, cols in zip(*fields, strict=True):
            cost, pushed = rows * cols, start + cycle
            if flags & isa.TRANSPOSED:
                cost, rows, cols = cost * TRANSPOSED_COST, cols, rows
            written = pushed + ceil_div(cost, chip.mxu_weights_per_cycle) - 1
            tile = bisect_right(switches, written)
            switched, replaced = switches[tile : tile + 2]
            if replaced > oldest and pushed < window.stop:
                life = pushed, written, switched, replaced, end
                self.loads.append(WeightLoad(*life, tile, row, rows, col, cols))


_WEIGHT_FIELDS = ("cycle", "flags", "imm", "rows", "at", "lanes")
