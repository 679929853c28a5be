"""The cycles of matmuls on a bare array with no overlap, from their shapes alone.

The sequencer and the mesh's control ring are the ones that `SystolicArray` steps. The PEs are left
out, since timing does not depend on values. Each tile starts on an empty mesh, so tiles that stream
the same number of rows take the same time, and only one of them is stepped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.mxu.dataflows import Job, Progress, advance
from tpusim.mxu.mesh_state import HOLD_SUMS, HOLD_WEIGHTS, MOVING, Mesh, make_mesh

MAX_STREAMED_ROWS = 1 << 28  # over the tiles that are stepped
_CYCLES_PER_CALL = 1 << 13  # between returns to Python, where Ctrl-C can interrupt


class Count(NamedTuple):
    tiles: int
    cycles: int
    drain_cycles: int
    mapping_efficiency: float  # the share of the PEs that hold an element, over all tiles


def count_matmuls(
    rows: int, cols: int, dataflow: str, shapes: Sequence[tuple[int, int, int]]
) -> list[Count]:
    """What each matmul (M × K)(K × N), given as (M, N, K), takes on `rows` × `cols` PEs."""
    mapped = [{"ws": (k, n, m), "is": (k, m, n), "os": (m, n, k)}[dataflow] for m, n, k in shapes]
    streams = {stream for _, _, stream in mapped}
    if sum(streams) > MAX_STREAMED_ROWS:
        raise Error(
            f"the distinct tiles stream {sum(streams):,} rows, and the limit is "
            f"{MAX_STREAMED_ROWS:,}; use smaller layers, or fewer"
        )
    stepped = {stream: _step_tile(rows, cols, dataflow == "os", stream) for stream in streams}
    counts = []
    for down, across, stream in mapped:
        tiles = -(-down // rows) * -(-across // cols)
        cycles, drain_cycles = stepped[stream]
        filled = down * across / (tiles * rows * cols)
        counts.append(Count(tiles, tiles * cycles, tiles * drain_cycles, filled))
    return counts


def _step_tile(rows: int, cols: int, sums_stay: bool, stream: int) -> tuple[int, int]:
    """The cycles of one tile, and those of them in which it only drains."""
    mesh = _without_pes(rows + cols, HOLD_SUMS if sums_stay else HOLD_WEIGHTS)
    progress = Progress.zeros(1)
    progress["to_collect"] = rows if sums_stay else stream
    no_values = np.zeros((stream, 0), np.int32)
    job = Job(
        left=no_values,
        top=no_values,
        output=no_values,
        left_row=np.zeros(rows, np.int32),
        top_row=np.zeros((1, 0), np.int32),
        progress=progress,
        row_tiles=1,
        tiles=1,
        overlap=False,
        is_integer=False,
    )
    while progress["collected"][0] < progress["to_collect"][0]:
        advance(mesh, job, _CYCLES_PER_CALL)
    return int(progress["cycle"][0]), int(progress["drain_cycles"][0])


def _without_pes(stages: int, mode: int) -> Mesh:
    """A mesh whose wavefronts cross all their stages, past registers of no width."""
    return make_mesh(1, stages, 0, 1, (1, 0), mode)._replace(
        pes=np.zeros((1, MOVING + 1, 1, 0), np.float32),
        weights=np.zeros((1, 0, 0), np.uint16),
        activations=np.zeros((1, 1, 0, 0), np.uint16),
    )
