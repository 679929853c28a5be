"""The TensorCores' load on HBM. Their DMAs have priority, and the SparseCores get what is left.

A load is rows of (pipe, start, end): cycles, counted from the start of the job, in which every
channel of that HBM pipe is busy. Rows may come in any order, and those that overlap queue.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.sparsecore.tasks import Ints

_NEVER = 1 << 62
_MAX_CYCLES = 1 << 48


def hbm_load(events: NDArray[np.void], chip: Chip, cores: int, start_cycle: int = 0) -> Ints:
    """The load in part of the event log of a kernel that runs on `cores` TensorCores.

    The kernel starts `start_cycle` after the job does, which may be negative. A DMA's channel
    time is spread evenly over its pipe's channels, just before the DMA is done.
    """
    from tpusim.memory.pipes import HBM_ROUTE, make_pipes  # imports Numba

    loads = []
    for pipe, number in enumerate(np.unique(make_pipes(chip, cores)[1][:, HBM_ROUTE])):
        dmas = events[(events["pipe"] == number) & (events["pipe_cycles"] > 0)]
        dmas = dmas[np.argsort(dmas["end"], kind="stable")]
        # Rounding the running total keeps many small DMAs from each taking a whole cycle.
        lengths = np.diff(-(-np.cumsum(dmas["pipe_cycles"]) // chip.hbm_channels), prepend=0)
        ends = dmas["end"] + start_cycle
        loads.append(np.stack([np.full_like(ends, pipe), ends - lengths, ends], axis=1))
    return np.concatenate(loads)


class BusyIntervals(NamedTuple):
    """A load as each pipe's disjoint intervals, in order, and then a sentinel that never starts."""

    intervals: Ints  # [interval, 2]: its start and its end
    firsts: Ints  # each pipe's first interval

    def cycles_before(self, end: int) -> Ints:
        """How long each pipe is busy for."""
        lengths = np.diff(np.minimum(self.intervals, end))[:, 0]
        cycles: Ints = np.add.reduceat(lengths, self.firsts)
        return cycles


def busy_intervals(load: ArrayLike | None, chip: Chip, pipes: int) -> BusyIntervals:
    """The load on the first `pipes` of the chip."""
    rows = _checked(load, 1 if chip.cores_share_hbm else chip.cores)
    parts = []
    for pipe in range(pipes):
        own = rows[rows[:, 0] == pipe]
        _, starts, ends = own[np.argsort(own[:, 1], kind="stable")].T
        lengths = ends - starts
        totals = np.cumsum(lengths)
        ends = totals + np.maximum.accumulate(ends - totals)
        intervals = np.maximum(np.stack([ends - lengths, ends], axis=1), 0)
        parts.append(np.vstack([intervals[intervals[:, 0] < ends], [_NEVER, _NEVER]]))
    return BusyIntervals(np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])]))


def _checked(load: ArrayLike | None, pipes: int) -> Ints:
    shape = "load must be rows of three integers: pipe, start and end"
    try:
        rows = np.asarray(() if load is None else load)
    except (TypeError, ValueError):
        raise Error(shape) from None
    if not rows.size:
        return np.empty((0, 3), np.int64)
    if rows.ndim != 2 or rows.shape[1] != 3 or rows.dtype.kind not in "iu":
        raise Error(shape)
    pipe, start, end = rows.astype(np.float64).T
    if (bad := np.flatnonzero((pipe < 0) | (pipe >= pipes) | (end < start))).size:
        raise Error(
            f"load[{bad[0]}] is {rows[bad[0]].tolist()}; its pipe must be from 0 to {pipes - 1}, "
            "and it cannot end before it starts"
        )
    if max(-start.min(), start.max() + (end - start).sum()) > _MAX_CYCLES:
        raise Error(f"load spans over {_MAX_CYCLES:,} cycles; count from the start of the job")
    return rows.astype(np.int64)
