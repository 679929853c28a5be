"""Tracks that come from no kernel's event log, and so have slices over the whole run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.timeline import Slice, Timeline, Track

Tracks = dict[Track, list[Slice]]


def with_tracks(timeline: Timeline, tracks: Mapping[Track, list[Slice]]) -> Timeline:
    """Each goes after the last track of its group."""
    edges, busy = timeline.edges, dict(timeline.busy)
    for track, slices in tracks.items():
        times = [cycle for each in slices for cycle in each[:2]]
        worked = np.cumsum([x for each in slices for x in (0, (each.end - each.start) * each.busy)])
        busy[track] = np.clip(np.diff(np.interp(edges, times, worked)) / np.diff(edges), 0, 1)
    groups = list(dict.fromkeys(track.group for track in busy))
    order, every = sorted(busy, key=lambda x: groups.index(x.group)), {**timeline.slices, **tracks}
    return replace(
        timeline,
        busy={track: busy[track] for track in order},
        slices={track: every[track] for track in order},
        whole=timeline.whole.union(tracks),
    )


def collective_tracks(collectives: Sequence[CollectiveRun], max_slices: int) -> Tracks:
    """A chip's waits, and what it has in flight over each set of axes."""
    tracks: Tracks = {}
    for x in collectives:
        if x.stall_cycles:
            wait = Slice(x.end - x.stall_cycles, x.end, f"wait for the {x.label}", x.source)
            tracks.setdefault(Track("Core 0", "Collective waits", "idle"), []).append(wait)
        flight = Slice(x.start, x.end, x.name, x.source, None, 1, x.bytes, x.start - x.issued)
        track = Track("Collectives", f"Over {x.axes_text}", "communication")
        tracks.setdefault(track, []).append(flight)
    fitted = {track: within(x, max_slices // len(tracks)) for track, x in tracks.items()}
    return {track: slices for track, slices in fitted.items() if slices}


def within(slices: Sequence[Slice], most: int) -> list[Slice]:
    """The same in order and with no overlap, and with neighbours merged if there are too many."""
    apart = list(_apart(slices))
    each = -(-len(apart) // max(most, 1))
    return (
        apart
        if each <= 1
        else [_merged(apart[at : at + each]) for at in range(0, len(apart), each)]
    )


def _apart(slices: Sequence[Slice]) -> Iterator[Slice]:
    ordered = sorted((x for x in slices if x.start < x.end), key=lambda x: x[:2])
    last = ordered[0] if ordered else None
    for each in ordered[1:]:
        assert last
        if each.end <= last.end:
            last = _merged([last, each])
        else:
            yield last
            last = each._replace(start=max(each.start, last.end))
    yield from [last] if last else []


def _merged(slices: Sequence[Slice]) -> Slice:
    start, end = slices[0].start, max(x.end for x in slices)
    names, sources = {x.name for x in slices}, {x.source for x in slices}
    busy = min(sum((x.end - x.start) * x.busy for x in slices) / (end - start), 1)
    name, source = names.pop() if len(names) == 1 else "merged", sources.pop() * (not sources)
    return Slice(start, end, name, source, None, busy, sum(x.size_bytes for x in slices))
