"""Builds the `Timeline` of a whole run from its kernels' event logs and its SparseCore jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tpusim.engines.kernel_record import Record
from tpusim.engines.replay import Replay
from tpusim.profiler.event_reader import Bins, EventReader
from tpusim.profiler.timeline import Slice, Stage, Timeline, Track
from tpusim.sparsecore import Record as SparseRecord

_MAX_BINS = 2000


def make_timeline(
    runs: Sequence[tuple[Replay, Record]],
    max_slices: int,
    starts: Sequence[int] = (),
    jobs: Sequence[tuple[int, SparseRecord]] = (),
) -> Timeline:
    """It has at most `max_slices` slices, and as many bins over all its tracks.

    The kernels follow one another, unless `starts` says when each begins. `jobs` are those of the
    SparseCores, each with its start.
    """
    starts = starts or [0, *accumulate(record.cycles for _, record in runs[:-1])]
    cycles = max([starts[-1] + runs[-1][1].cycles, *(start + job.cycles for start, job in jobs)])
    cores = max(len(replay.spans) for replay, _ in runs)
    max_tracks = cores * (runs[0][0].program.chip.mxus + 9) + 2
    max_tracks += max((record.ids_per_tile.size for _, record in jobs), default=0)
    bins = max(min(_MAX_BINS, max_slices // max_tracks), 1)
    edges = np.append(np.arange(0, cycles, -(-cycles // bins)), cycles)
    sums: Bins = defaultdict(lambda: np.zeros(len(edges) - 1))
    slices: dict[Track, list[Slice]] = defaultdict(list)
    stages: list[Stage] = []
    budget = max_slices // (len(runs) + len(jobs))
    for start, (replay, record) in zip(starts, runs, strict=True):
        stages.append(EventReader(replay, record, start, edges, sums, budget).read(slices))
    for track, found in _sparsecore_slices(jobs, budget, stages, cycles):
        slices[track].append(found)
        sums[track] += np.diff(np.clip(edges, found.start, found.end))
    for start, job in jobs:
        rate = (job.traffic["hbm_read"] + job.traffic["hbm_write"]) / max(job.cycles, 1)
        sums["hbm"] += rate * np.diff(np.clip(edges, start, start + job.cycles))

    tracks = [track for track in sums if isinstance(track, Track)]
    tracks.sort(key=lambda t: (len(t.group), t.group, t.kind == "communication"))
    busy = {track: np.clip(sums[track] / np.diff(edges), 0, 1) for track in tracks}
    in_flight = np.maximum(sums["in_flight"], 0) / np.diff(edges)
    ordered = {track: slices[track] for track in tracks}
    return Timeline(edges, busy, ordered, stages, np.maximum(sums["hbm"], 0), in_flight)


def _sparsecore_slices(
    jobs: Sequence[tuple[int, SparseRecord]], budget: int, stages: list[Stage], cycles: int
) -> Iterator[tuple[Track, Slice]]:
    """Each tile's work, and the TensorCores' waits for it."""
    for start, record in jobs:
        for core, tile, first, end, phase in sorted(record.intervals(max(budget, 1))):
            track = Track(f"SparseCore {core}", f"Tile {tile}", "memory")
            yield track, Slice(start + first, start + end, phase)
    ends, starts = [0, *(x.end for x in stages)], [*(x.start for x in stages), cycles]
    for end, start in zip(ends, starts, strict=True):
        if end < start:
            track = Track("Core 0", "SparseCore waits", "communication")
            yield track, Slice(end, start, "wait for a lookup")
