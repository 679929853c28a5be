"""Reads from a schedule where a basic block's cycles go. `tpusim.core.units` has the causes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.core import isa, units
from tpusim.memory.layout import SUBLANES
from tpusim.mxu.unit import TRANSPOSED_COST

Cycles = NDArray[np.int64]
# A cause, the instructions that give rise to it, and for how many cycles from their issue.
_Claim = tuple[int, NDArray[np.bool_], Cycles | int]


def cycle_causes(
    code: isa.Code, issued: Cycles, length: int, chip: Chip, core: units.Units
) -> NDArray[np.int8]:
    """The cause of each of `length` cycles, given the cycle in which each instruction issues."""
    causes = np.full(length, units.SCALAR_CAUSE, np.int8)
    for cause, chosen, durations in _claims(code, issued, length, chip, core):
        starts = issued[chosen]
        causes[np.cumsum(_count(starts, length) - _count(starts + durations, length)) > 0] = cause
    return causes


def cycle_owners(
    code: isa.Code, issued: Cycles, length: int, chip: Chip, core: units.Units
) -> NDArray[np.int64]:
    """For each cycle, the place in `code` of the instruction that accounts for its cause.

    Where several do, it is the one that lasts longest, and then the last. A cycle with nothing in
    flight goes to the next instruction to issue, or to `len(code)` if there is none.
    """
    cycles, control = np.arange(length), code["op"] < isa.LOAD
    owners = np.searchsorted(issued, cycles).astype(np.int64)
    scalar = units.SCALAR_CAUSE, control, core.latency_cycles[code["op"][control]]
    for _, chosen, durations in (scalar, *_claims(code, issued, length, chip, core)):
        ranks, places = np.zeros(length, np.int64), np.flatnonzero(chosen)
        np.maximum.at(ranks, issued[places], (issued[places] + durations) * len(code) + places)
        ends, longest = np.divmod(np.maximum.accumulate(ranks), max(len(code), 1))
        owners = np.where(ends > cycles, longest, owners)
    return owners


def _claims(
    code: isa.Code, issued: Cycles, length: int, chip: Chip, core: units.Units
) -> Iterator[_Claim]:
    """Later claims on a cycle take priority."""
    op, last = code["op"], code["flags"] & isa.LAST != 0
    in_vpu, in_mxu = (op >= isa.LOAD) & (op < isa.WEIGHTS), op >= isa.WEIGHTS
    yield units.VECTOR_CAUSE, in_vpu, core.latency_cycles[op[in_vpu]]

    launches, weights = (op == isa.ROWS) & last, op == isa.WEIGHTS
    rows, loaded = code["rows"][launches], code["rows"][weights] * code["lanes"][weights]
    loaded *= np.where(code["flags"][weights] & isa.TRANSPOSED, TRANSPOSED_COST, 1)
    launched, popped = issued[launches], issued[(op == isa.POP) & last]
    inside = np.cumsum(_count(launched, length, rows) - SUBLANES * _count(popped, length))
    empty = np.append(np.flatnonzero(inside <= 0), length)
    yield units.MXU_LATENCY_CAUSE, in_mxu, core.latency_cycles[op[in_mxu]]
    yield units.MXU_LATENCY_CAUSE, weights, -(-loaded // chip.mxu_weights_per_cycle)
    yield units.MXU_LATENCY_CAUSE, launches, empty[np.searchsorted(empty, launched)] - launched

    slots = core.slot[op]
    for slot in reversed(units.VECTOR_SLOTS):  # arithmetic before loads, and loads before stores
        full = _count(issued[slots == slot], length) == core.slot_count[slot]
        yield units.VECTOR_CAUSE, (slots == slot) & full[issued], 1
    yield units.MXU_CAUSE, launches, -(-rows // code["imm"][launches])


def _count(cycles: Cycles, length: int, weights: Cycles | None = None) -> Cycles:
    return np.bincount(cycles, weights, length + 1)[:length]
