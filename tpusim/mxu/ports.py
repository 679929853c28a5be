"""The ports of a mesh: what can be issued before a `tick`, and what has come out after it.

A cycle has room for a row on each lane, a switch, and one transfer: a write or a drain.
"""

from tpusim.jit import inlined
from tpusim.mxu.mesh_state import Control, Mesh
from tpusim.mxu.pe import output_word
from tpusim.mxu.skew import skew_left, slot_at
from tpusim.mxu.vector_runs import copy_run
from tpusim.numerics.words import Words, as_float


@inlined
def enter_row(mesh: Mesh, unit: int, row: Words) -> None:
    """Send R activations in from the left, on the next free lane."""
    clock = mesh.clock[unit]
    control = mesh.control[unit, clock.head]
    skew_left(mesh, unit, control.lanes, row)
    control.lanes += 1
    clock.lanes = max(clock.lanes, control.lanes)
    clock.cycles_to_idle = mesh.control.shape[1]


@inlined
def enter_top(mesh: Mesh, unit: int, row: Words) -> None:
    """Where sums stay, send C weights down to meet this cycle's row on the first lane."""
    copy_run(row, 0, mesh.edge[unit, 0, mesh.clock[unit].head], 0, mesh.edge.shape[3])


@inlined
def issue_switch(mesh: Mesh, unit: int) -> None:
    """Switch every PE as this cycle's wavefront reaches it."""
    _command(mesh, unit).switch = 1


@inlined
def issue_write(
    mesh: Mesh, unit: int, block: Words, row: int, rows: int, col: int, cols: int
) -> None:
    """Where weights stay, send `block[:rows, :cols]` to the shadow registers from PE(row, col)."""
    control = _command(mesh, unit)
    control.row, control.rows, control.col, control.cols = row, rows, col, cols
    for i in range(rows):
        copy_run(block[i], 0, mesh.transfers[unit, mesh.clock[unit].head, i], 0, cols)


@inlined
def issue_drain(mesh: Mesh, unit: int, row: int) -> None:
    """Where sums stay, fetch those in the shadow registers of one row of PEs."""
    control, cols = _command(mesh, unit), mesh.edge.shape[3]
    control.row, control.rows, control.col, control.cols = row, 1, 0, cols


@inlined
def leaving(mesh: Mesh, unit: int) -> Control:
    """The control word of the wavefront that the last tick took out of the mesh."""
    return mesh.control[unit, _leaving_slot(mesh, unit)]


@inlined
def read_result(mesh: Mesh, unit: int, lane: int, row: Words) -> None:
    """Fill `row` with the de-skewed sums of one of the `leaving` lanes."""
    sums = mesh.edge[unit, lane, _leaving_slot(mesh, unit)]
    for c in range(len(sums)):
        row[c] = output_word(as_float(sums[c]))


@inlined
def read_drained(mesh: Mesh, unit: int, row: Words) -> None:
    """Fill `row` with the sums that the `leaving` drain fetched."""
    copy_run(mesh.transfers[unit, _leaving_slot(mesh, unit), 0], 0, row, 0, mesh.edge.shape[3])


@inlined
def _command(mesh: Mesh, unit: int) -> Control:
    """The control word of this cycle's wavefront, put first in the chain of commands."""
    clock = mesh.clock[unit]
    control = mesh.control[unit, clock.head]
    if clock.command_stage:
        control.gap, clock.command_stage = clock.command_stage, 0
    clock.cycles_to_idle = mesh.control.shape[1]
    return control


@inlined
def _leaving_slot(mesh: Mesh, unit: int) -> int:
    slots = mesh.control.shape[1]
    return slot_at(mesh.clock[unit].head, slots - 1, slots)
