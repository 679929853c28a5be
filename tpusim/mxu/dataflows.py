"""The sequencer that takes a whole matmul through one mesh, a tile at a time.

It issues each row as soon as it can, so the cycle count comes from stepping, not from a formula.
There are two orders of issue: one where weights stay, and one where sums stay.
"""

from typing import NamedTuple

import numpy as np

from tpusim.jit import inlined, jit
from tpusim.mxu import ports
from tpusim.mxu.mesh import tick
from tpusim.mxu.mesh_state import HOLD_WEIGHTS, Mesh
from tpusim.mxu.vector_runs import copy_run, zero_run
from tpusim.numerics.words import Words, as_float, canonical, flushed
from tpusim.structs import Struct, StructArray


class Progress(Struct):
    cycle: int
    drain_cycles: int
    rows_in_mesh: int
    # Counts over all tiles.
    streamed: int
    transferred: int
    switched: int
    collected: int
    to_collect: int


class Job(NamedTuple):
    left: Words  # each tile streams all the rows of R of these columns
    top: Words  # each tile takes C of these columns
    output: Words
    left_row: Words  # [R]
    top_row: Words  # [1, C]
    progress: StructArray[Progress]  # [1]
    row_tiles: int
    tiles: int
    overlap: bool
    is_integer: bool


def make_job(mesh: Mesh, a: Words, b: Words, overlap: bool, is_integer: bool) -> Job:
    """The job of `a @ b`, given as the bits of float32 values."""
    rows, cols = mesh.activations.shape[2], mesh.edge.shape[3]
    weights_stay = mesh.clock[0]["mode"] == HOLD_WEIGHTS
    left = a if weights_stay else a.T
    row_tiles = -(-left.shape[1] // rows)
    tiles = row_tiles * -(-b.shape[1] // cols)
    progress = Progress.zeros(1)
    progress["to_collect"] = tiles * (len(a) if weights_stay else rows)
    return Job(
        left=np.ascontiguousarray(left),
        top=np.ascontiguousarray(b),
        output=np.full((len(a), b.shape[1]), 0, np.int32),  # a lazy zero page would fault twice
        left_row=np.zeros(rows, np.int32),
        top_row=np.zeros((1, cols), np.int32),
        progress=progress,
        row_tiles=row_tiles,
        tiles=tiles,
        overlap=overlap,
        is_integer=is_integer,
    )


@jit
def advance(mesh: Mesh, job: Job, cycles: int) -> None:
    """Run `cycles` cycles, or until the last result has been collected."""
    progress = job.progress[0]
    weights_stay = mesh.clock[0].mode == HOLD_WEIGHTS
    for _ in range(cycles):
        if progress.collected == progress.to_collect:
            return
        if weights_stay:
            _load_and_stream(mesh, job)
        else:
            _stream_and_drain(mesh, job)
        tick(mesh, 0)
        left_mesh = ports.leaving(mesh, 0)
        if weights_stay and left_mesh.lanes:
            _add_pass(mesh, job)
        elif not weights_stay and left_mesh.rows:
            _store_drained(mesh, job)
        progress.cycle += 1


@inlined
def _load_and_stream(mesh: Mesh, job: Job) -> None:
    """Weights stay: a tile is loaded a row a cycle, then switched in as its stream begins."""
    progress, rows = job.progress[0], len(job.left_row)
    tile, index = divmod(progress.streamed, len(job.left))
    if progress.transferred >= (tile + 1) * rows:
        if index == 0:
            ports.issue_switch(mesh, 0)
            progress.switched += 1
        _fetch(job.left, index, tile % job.row_tiles, job.left_row)
        ports.enter_row(mesh, 0, job.left_row)
        progress.streamed += 1

    tile, k = divmod(progress.transferred, rows)
    if _may_begin(job, tile, len(job.left)):
        _fetch(job.top, tile % job.row_tiles * rows + k, tile // job.row_tiles, job.top_row[0])
        ports.issue_write(mesh, 0, job.top_row, k, 1, 0, job.top_row.shape[1])
        progress.transferred += 1


@inlined
def _stream_and_drain(mesh: Mesh, job: Job) -> None:
    """Sums stay: a tile is streamed, then switched out and drained a row a cycle."""
    progress, rows, depth = job.progress[0], len(job.left_row), len(job.left)
    tile, index = divmod(progress.streamed, depth)
    if tile > progress.switched and progress.transferred == progress.switched * rows:
        ports.issue_switch(mesh, 0)
        progress.switched += 1
    if progress.transferred < progress.switched * rows:
        ports.issue_drain(mesh, 0, progress.transferred % rows)
        progress.transferred += 1

    may_begin = _may_begin(job, tile, rows)
    if may_begin or (job.overlap and tile < job.tiles):
        index = index if may_begin else depth  # past the end: zeros fill the wait for a drain
        _fetch(job.left, index, tile % job.row_tiles, job.left_row)
        _fetch(job.top, index, tile // job.row_tiles, job.top_row[0])
        ports.enter_row(mesh, 0, job.left_row)
        ports.enter_top(mesh, 0, job.top_row[0])
        progress.streamed += may_begin
        progress.rows_in_mesh += 1
    progress.rows_in_mesh -= ports.leaving(mesh, 0).lanes
    progress.drain_cycles += progress.rows_in_mesh == 0


@inlined
def _may_begin(job: Job, tile: int, results_per_tile: int) -> bool:
    """With overlap a tile waits for the switch of the one before; without, for all its results."""
    progress = job.progress[0]
    before = progress.switched if job.overlap else progress.collected // results_per_tile
    return tile <= before and tile < job.tiles


@inlined
def _fetch(matrix: Words, row: int, tile: int, target: Words) -> None:
    """One tile's share of a row, with zeros past the edges of the matrix."""
    start = tile * len(target)
    count = min(len(target), matrix.shape[1] - start) if row < len(matrix) else 0
    if count:
        copy_run(matrix[row], start, target, 0, count)
    zero_run(target, count, len(target) - count)


@inlined
def _add_pass(mesh: Mesh, job: Job) -> None:
    """Add a result row to the accumulators, which lie outside the mesh and take no time."""
    sums = job.top_row[0]
    ports.read_result(mesh, 0, 0, sums)
    tile, row = divmod(job.progress[0].collected, len(job.left))
    output = job.output[row, tile // job.row_tiles * len(sums) :]
    for c in range(min(len(sums), len(output))):
        if job.is_integer:
            output[c] += np.int32(as_float(sums[c]))
        else:
            output[c] = canonical(flushed(as_float(output[c]) + as_float(sums[c])))
    job.progress[0].collected += 1


@inlined
def _store_drained(mesh: Mesh, job: Job) -> None:
    sums, rows = job.top_row[0], len(job.left_row)
    ports.read_drained(mesh, 0, sums)
    tile, k = divmod(job.progress[0].collected, rows)
    row, col = tile % job.row_tiles * rows + k, tile // job.row_tiles * len(sums)
    if row < len(job.output):
        copy_run(sums, 0, job.output[row], col, min(len(sums), job.output.shape[1] - col))
    job.progress[0].collected += 1
