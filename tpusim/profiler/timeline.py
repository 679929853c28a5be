"""A run as tracks over time, in a size that does not grow with its grid.

Every track has its busy share in each of some equal *bins*, which cover the whole run. It also has
*slices*, which never overlap on a track, for as much of each kernel as a budget allows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Track(NamedTuple):
    group: str  # "Core 0", ..., or "DMA queues"
    name: str
    kind: str  # "compute", "memory", "communication", "idle" or "step"


class Slice(NamedTuple):
    start: int
    end: int
    name: str
    source: str = ""  # "file.py:12: its text"
    step: tuple[int, ...] | None = None  # the grid indices
    busy: float = 1.0  # under 1 where short pauses are merged in
    size_bytes: int = 0  # of a DMA
    queued_cycles: int = 0  # that a DMA spent behind earlier ones, before `start`


class Prefetch(NamedTuple):
    """Bytes that crossed HBM's pipe for a later kernel, in the idle cycles of an earlier one."""

    reader: str
    start: int  # of the earlier kernel
    end: int
    size_bytes: int
    pipe_cycles: float


class Stage(NamedTuple):
    """One kernel's place in the run."""

    name: str
    start: int
    sliced_until: int  # from here to `end` there are only bins
    end: int
    buffers: tuple[tuple[str, str, int], ...]  # in a core's VMEM: name, contents, bytes


@dataclass(frozen=True, eq=False)
class Timeline:
    edges: NDArray[np.int64]  # of the bins, in cycles
    busy: dict[Track, NDArray[np.float64]]  # a share for each bin; in the order to show them
    slices: dict[Track, list[Slice]]
    stages: list[Stage]
    hbm_bytes: NDArray[np.float64]  # moved in each bin
    in_flight_bytes: NDArray[np.float64]  # of DMAs started and not done: each bin's mean
    whole: frozenset[Track] = frozenset()  # whose slices cover the run, whatever its stages say

    def without_slices(self) -> "Timeline":
        stages = [stage._replace(sliced_until=stage.start) for stage in self.stages]
        slices: dict[Track, list[Slice]] = {track: [] for track in self.slices}
        return replace(self, slices=slices, stages=stages, whole=frozenset())

    @property
    def omission(self) -> str:
        """What the slices leave out, if anything."""
        missing = sum(stage.end - stage.sliced_until for stage in self.stages) / self.edges[-1]
        if not missing:
            return ""
        return (
            f"Only the start of a long kernel is shown slice by slice. The other {missing:.2%} of "
            f"the run is averaged over bins of {self.edges[1]:,} cycles."
        )
