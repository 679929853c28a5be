"""What both engines run: phases, in which each tile works through its own list of tasks.

A task fetches one row, puts it through the SIMD unit, and may flush one row.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tpusim.structs import Int32, Struct, StructArray

Ints = NDArray[np.int64]
Indices = NDArray[np.int32]  # of ids, bags and the like, where there are millions
Floats = NDArray[np.float32]
IntOrArray = TypeVar("IntOrArray", int, NDArray[np.signedinteger])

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

# Each table has one array of each role. Array 0, `NOTHING`, stands for no row.
ROLES = ("ids", "table", "output", "gradients", "accumulator", "spmem")
IDS, TABLE, OUTPUT, GRADIENTS, ACCUMULATOR, SPMEM = range(len(ROLES))
NOTHING = 0

GRANULE_BYTES = 32  # rows are padded to granules, and SPMEM is addressed in them

FETCH, FLUSH = range(2)  # the two *sides* of a tile: its reads and its writes

# What a tile's SIMD unit can spend a cycle on, until the tile ends its phase.
STATES = ("simd", "hbm_wait", "spmem_wait", "flush_wait")
WORKING, HBM_WAIT, SPMEM_WAIT, FLUSH_WAIT = range(len(STATES))


class Task(Struct, align=True):
    row: Annotated[Ints, (2,)]  # by side, as are the next two
    array: Annotated[NDArray[np.int16], (2,)]
    channel: Annotated[NDArray[np.int16], (2,)]  # numbered through the chip; -1 if not in HBM
    op: Int32
    cycles: Int32
    gain: np.float32


class ArraySpec(Struct):
    """The layout of an array's rows, and what it costs to move one."""

    format: int
    width: int
    stride_bytes: int
    moved_bytes: int
    latency_cycles: Annotated[Ints, (2,)]  # by side, as is the next
    channel_cycles: Annotated[Ints, (2,)]


def array_of(table: IntOrArray, role: int | IntOrArray) -> IntOrArray:
    """The number of a table's array in a role."""
    number: IntOrArray = 1 + table * len(ROLES) + role
    return number


def role_of(array: IntOrArray) -> tuple[IntOrArray, IntOrArray]:
    """The table of an array, and its role."""
    return divmod(array - 1, len(ROLES))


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
    arrays: StructArray[ArraySpec]
    tasks: StructArray[Task]
    phases: tuple[str, ...]  # the kind of each
    edges: Ints  # [phase, tile + 1]: where each tile's tasks begin, and the last's end
    uses: Ints  # [side, array]: how many tasks move one of its rows
    rows_per_tile: Ints  # the table rows that each tile fetches from HBM


class Counters(NamedTuple):
    """What an engine counts."""

    cycles: int
    state_cycles: Ints  # [phase, tile, state]
    served_cycles: Ints  # the cycles that each channel gave to the SparseCores


def zero_counters(schedule: Schedule) -> tuple[Ints, Ints]:
    """`state_cycles` and `served_cycles`, before the first cycle."""
    hardware = schedule.hardware
    shape = len(schedule.phases), hardware.cores * hardware.tiles, len(STATES)
    return np.zeros(shape, np.int64), np.zeros(hardware.pipes * hardware.channels, np.int64)
