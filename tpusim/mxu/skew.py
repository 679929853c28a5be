"""The delay lines round the mesh, which skew rows into wavefronts and de-skew the results.

Each row of PEs has one ring of activations. Its first k stages are the skew of row k, and the next
C are the activation registers of the PEs themselves.
"""

import numpy as np

from tpusim.jit import inlined
from tpusim.mxu.mesh_state import Floats, Mesh
from tpusim.numerics.words import Words, as_float, as_word


@inlined
def slot_at(head: int, stage: int, slots: int) -> int:
    """The slot of the wavefront at `stage`."""
    slot = head + stage
    return slot if slot < slots else slot - slots


@inlined
def skew_left(mesh: Mesh, unit: int, lane: int, row: Words) -> None:
    """Put element k of `row` at stage 0 of the ring of PE row k."""
    rings, head, slots = mesh.activations[unit, lane], mesh.clock[unit].head, mesh.edge.shape[2]
    for k in range(np.uint64(len(rings))):
        rings[k, np.uint64(head)] = rings[k, np.uint64(head + slots)] = row[k] >> 16


@inlined
def skew_top(edge: Words, head: int, youngest: int, oldest: int, top: Floats) -> None:
    """Give column c its element of the row at stage c, from `youngest` to `oldest`."""
    for c in range(youngest, min(oldest + 1, len(top))):
        top[c] = as_float(edge[slot_at(head, c, len(edge)), c])


@inlined
def deskew_bottom(edge: Words, head: int, youngest: int, oldest: int, bottom: Floats) -> None:
    """Add each sum of the last row of PEs to its wavefront's result row."""
    last_row = len(edge) - len(bottom) - 1
    for c in range(max(youngest - last_row, 0), oldest - last_row + 1):
        slot, column = np.uint64(slot_at(head, last_row + c, len(edge))), np.uint64(c)
        edge[slot, column] = as_word(bottom[column])
