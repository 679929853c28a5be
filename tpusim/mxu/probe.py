"""A debugger's view of a mesh: the registers of every PE, between two cycles."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.mxu.state import (
    ACTIVE,
    HOLD_INT32_SUMS,
    HOLD_WEIGHTS,
    MOVING,
    SHADOW,
    Floats,
    Halves,
    Mesh,
)


@dataclass(frozen=True, eq=False)
class Registers:
    """Copies, as the last cycle left them. What moves reads as zero where no row is passing."""

    weights: Floats  # [R, C]
    shadow: NDArray[Any]  # [R, C]: the next weights or, if sums stay, those waiting to drain
    activations: Floats  # [lane, R, C]
    partial_sums: NDArray[Any]  # [lane, R, C]
    valid: NDArray[np.bool_]  # [lane, R, C]: where a row is passing


def _widened(halves: Halves) -> Floats:
    return (halves.astype(np.uint32) << 16).view(np.float32)


def read_registers(mesh: Mesh, unit: int) -> Registers:
    mode, head = mesh.clock[unit]["mode"], mesh.clock[unit]["head"]
    pes = mesh.pes[unit, :, 1:]
    lane, k, c = np.ix_(*map(np.arange, pes[MOVING:].shape))
    slot = (head + 1 + k + c) % mesh.control.shape[1]  # the head has already moved on
    valid = mesh.control[unit]["lanes"][slot] > lane
    activations = np.where(valid, _widened(mesh.activations[unit][lane, k, slot]), np.float32(0))
    turn = mesh.clock[unit]["turn"] if mode == HOLD_WEIGHTS else 0
    moving = np.where(valid, np.roll(mesh.pes[unit, MOVING:], -turn, 1)[:, 1:], np.float32(0))
    held = pes[:MOVING].view(np.int32 if mode == HOLD_INT32_SUMS else np.float32).copy()
    if mode == HOLD_WEIGHTS:
        return Registers(_widened(mesh.weights[unit]), held[SHADOW], activations, moving, valid)
    return Registers(moving[0], held[SHADOW], activations, held[ACTIVE][np.newaxis], valid)
