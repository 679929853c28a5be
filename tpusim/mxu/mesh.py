"""One clock of a mesh of PEs. Every wavefront moves on by one anti-diagonal."""

import numpy as np

from tpusim.jit import inlined, jitable
from tpusim.mxu.mesh_state import HOLD_SUMS, HOLD_WEIGHTS, MOVING, SHADOW, Mesh
from tpusim.mxu.pe import hold_sums, output_word, pass_sums, switch
from tpusim.mxu.skew import deskew_bottom, skew_top, slot_at
from tpusim.mxu.vector_runs import zero_run
from tpusim.numerics.words import as_float, as_word


@inlined
def is_idle(mesh: Mesh, unit: int) -> bool:
    """Whether nothing is in flight, so that a tick would change nothing."""
    return mesh.clock[unit].cycles_to_idle == 0


@jitable
def tick(mesh: Mesh, unit: int) -> None:
    """Run one cycle. In each PE the switch comes first, then the transfer and the multiply-adds."""
    if is_idle(mesh, unit):
        return
    clock, slots = mesh.clock[unit], mesh.control.shape[1]
    _run_commands(mesh, unit)
    for lane in range(clock.lanes):
        _clock_lane(mesh, unit, lane)
    clock.head = slot_at(clock.head, slots - 1, slots)
    clock.sums_head = slot_at(clock.sums_head, mesh.pes.shape[2] - 1, mesh.pes.shape[2])
    clock.command_stage = min(clock.command_stage + 1, slots)
    clock.cycles_to_idle -= 1
    fresh = mesh.control[unit, clock.head]
    fresh.lanes = fresh.switch = fresh.rows = 0


@inlined
def _run_commands(mesh: Mesh, unit: int) -> None:
    """Do each wavefront's switch and transfer on its anti-diagonal."""
    mode, head = mesh.clock[unit].mode, mesh.clock[unit].head
    pes, slots = mesh.pes[unit], mesh.control.shape[1]
    rows, cols = pes.shape[1] - 1, pes.shape[2]
    stage = mesh.clock[unit].command_stage
    while stage < slots - 1:
        slot = slot_at(head, stage, slots)
        control = mesh.control[unit, slot]
        if control.switch:
            for k in range(max(stage - cols + 1, 0), min(stage + 1, rows)):
                switch(mode, pes, mesh.weights[unit], k, stage - k)
        if control.rows:
            block, row, col = mesh.transfers[unit, slot], control.row, control.col
            diagonal = stage - row - col
            for i in range(max(diagonal - control.cols + 1, 0), min(diagonal + 1, control.rows)):
                shadow, j = pes[SHADOW, row + i + 1], diagonal - i
                if mode == HOLD_WEIGHTS:
                    shadow[col + j] = as_float(block[i, j])
                elif mode == HOLD_SUMS:
                    block[i, j] = output_word(shadow[col + j])
                else:
                    block[i, j] = as_word(shadow[col + j])
        stage += control.gap


@inlined
def _clock_lane(mesh: Mesh, unit: int, lane: int) -> None:
    """Clock the PEs from a lane's youngest row to its oldest. The others have nothing to do.

    A gap between two rows carries stale operands. Where weights stay, their sums leave the mesh
    unread. Where sums stay, the caller must fill a gap with zeros.
    """
    mode, head = mesh.clock[unit].mode, mesh.clock[unit].head
    pes, edge, slots = mesh.pes[unit], mesh.edge[unit, lane], mesh.control.shape[1]
    rows, cols = pes.shape[1] - 1, pes.shape[2]
    youngest, oldest = 0, slots - 2
    while mesh.control[unit, slot_at(head, youngest, slots)].lanes <= lane:
        youngest += 1
        if youngest > oldest:  # the lane has emptied, and so have those above it
            mesh.clock[unit].lanes = min(mesh.clock[unit].lanes, lane)
            return
    while mesh.control[unit, slot_at(head, oldest, slots)].lanes <= lane:
        oldest -= 1

    rings, weights = mesh.activations[unit, lane], mesh.weights[unit]
    top, bottom = max(youngest - cols + 1, 0), min(oldest, rows - 1)
    if mode == HOLD_WEIGHTS:
        sums, sums_head = pes[MOVING + lane], mesh.clock[unit].sums_head
        zero_run(sums[sums_head], 0, cols)
        # Alternate the direction, to start with the rows that are still in the host's L1 cache.
        k, step = (top, 1) if head & 1 else (bottom, -1)
        for _ in range(top, bottom + 1):
            above = sums[np.uint64(slot_at(sums_head, k, rows + 1))]
            first, stop = max(youngest - k, 0), min(oldest - k + 1, cols)
            pass_sums(above, weights, rings, k, head, first, stop)
            k += step
        last_row = sums[slot_at(sums_head, max(rows - 1, 0), rows + 1)]
        deskew_bottom(edge, head, youngest, oldest, last_row)
    else:
        skew_top(edge, head, youngest, oldest, pes[MOVING + lane, 0])
        # From the bottom up, so that each row reads what the one above held in the last cycle.
        for k in range(bottom, top - 1, -1):
            first, stop = max(youngest - k, 0), min(oldest - k + 1, cols)
            hold_sums(mode, pes, rings, lane, k, head, first, stop)
