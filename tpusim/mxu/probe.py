"""A debugger's view of a mesh: the registers of every PE, between two cycles."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tpusim.mxu import mesh_state
from tpusim.mxu.mesh_state import ACTIVE, MOVING, SHADOW, Bf16Bits, Floats, Mesh
from tpusim.numerics.formats import HostArray


@dataclass(frozen=True, eq=False)
class Registers:
    """Copies, as the last cycle left them. What moves reads as zero where no row is passing."""

    weights: Floats  # [R, C]
    shadow: HostArray  # [R, C]: the next weights or, if sums stay, those waiting to drain
    activations: Floats  # [lane, R, C]
    partial_sums: HostArray  # [lane, R, C]
    valid: NDArray[np.bool_]  # [lane, R, C]: where a row is passing


def _as_float32(bits: Bf16Bits) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def read_registers(mesh: Mesh, unit: int) -> Registers:
    mode, head = mesh.clock[unit]["mode"], mesh.clock[unit]["head"]
    pes = mesh.pes[unit, :, 1:]
    lane, k, c = np.ix_(*map(np.arange, pes[MOVING:].shape))
    slot = (head + 1 + k + c) % mesh.control.shape[1]  # the head has already moved on
    valid = mesh.control[unit]["lanes"][slot] > lane
    activations = np.where(valid, _as_float32(mesh.activations[unit][lane, k, slot]), np.float32(0))
    sums_head = mesh.clock[unit]["sums_head"] if mode == mesh_state.HOLD_WEIGHTS else 0
    moving = np.where(valid, np.roll(mesh.pes[unit, MOVING:], -sums_head, 1)[:, 1:], np.float32(0))
    held = pes[:MOVING].view(np.int32 if mode == mesh_state.HOLD_INT32_SUMS else np.float32).copy()
    if mode == mesh_state.HOLD_WEIGHTS:
        return Registers(_as_float32(mesh.weights[unit]), held[SHADOW], activations, moving, valid)
    return Registers(moving[0], held[SHADOW], activations, held[ACTIVE][np.newaxis], valid)
