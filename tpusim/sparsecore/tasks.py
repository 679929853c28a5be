"""What both engines run: phases, in which each tile works through its own list of tasks.

A task fetches one row, puts it through the SIMD unit, and may flush one row.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Indices = NDArray[np.int32]  # of ids, bags and the like, where there are millions

# What the SIMD unit does. A tile has one running sum.
OPS = ("sort", "copy", "zero", "add", "scale", "step")
(
    SORT,  # only takes time: the plan already holds the order that it finds
    COPY,  # flush the row
    ZERO,  # flush the sum of an empty bag
    ADD,  # sum += gain * row; and if the task flushes, flush the sum and clear it
    SCALE,  # flush row + sum², and divide the sum by the root of that
    STEP,  # flush row - gain * sum, and clear the sum
) = range(len(OPS))

# Each table has one array of each role. The first array of all stands for no row.
ROLES = ("ids", "table", "output", "gradients", "accumulator", "spmem")
IDS, TABLE, OUTPUT, GRADIENTS, ACCUMULATOR, SPMEM = range(len(ROLES))
NOTHING = 0

GRANULE_BYTES = 32  # rows pad to it, and the rows of SPMEM are numbered in it

FETCH, FLUSH = range(2)  # the sides of a tile

# What a tile's SIMD unit can spend a cycle on, until the tile ends its phase.
STATES = ("simd", "hbm_wait", "spmem_wait", "flush_wait")
WORKING, HBM_WAIT, SPMEM_WAIT, FLUSH_WAIT = range(len(STATES))

TASK = np.dtype(
    [
        ("row", np.int64, (2,)),  # by side, as are the next two
        ("array", np.int16, (2,)),
        ("channel", np.int16, (2,)),  # numbered through the chip; -1 if not in HBM
        ("op", np.int32),
        ("cycles", np.int32),
        ("gain", np.float32),
    ],
    align=True,
)

ARRAY = np.dtype(
    [(name, np.int64) for name in ("format", "width", "stride_bytes", "moved_bytes")]
    + [("latency_cycles", np.int64, (2,)), ("channel_cycles", np.int64, (2,))]  # by side
)


def array_of(table: Any, role: Any) -> Any:
    return 1 + table * len(ROLES) + role


def role_of(array: Any) -> tuple[Any, Any]:
    """The table of an array, and its role."""
    return (array - 1) // len(ROLES), (array - 1) % len(ROLES)


class Hardware(NamedTuple):
    """The SparseCores in use, and the HBM that they reach."""

    cores: int
    tiles: int  # in a core
    requests: int
    barrier_cycles: int
    pipes: int
    channels: int  # in a pipe


@dataclass(frozen=True, eq=False)
class Schedule:
    hardware: Hardware
    arrays: NDArray[Any]
    tasks: NDArray[Any]
    phases: tuple[str, ...]  # the kind of each
    edges: NDArray[np.int64]  # [phase, tile + 1]: where each tile's tasks begin, and the last's end
    uses: Ints  # [side, array]: how many tasks move one of its rows
    rows_per_tile: Ints  # of tables, that it fetches from HBM


class Tally(NamedTuple):
    """What an engine counts."""

    cycles: int
    spent: NDArray[np.int64]  # [phase, tile, state]
    served: NDArray[np.int64]  # the cycles that each channel gave to the SparseCores


def blank_counts(schedule: Schedule) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """`spent` and `served`, before the first cycle."""
    hardware = schedule.hardware
    shape = len(schedule.phases), hardware.cores * hardware.tiles, len(STATES)
    return np.zeros(shape, np.int64), np.zeros(hardware.pipes * hardware.channels, np.int64)
