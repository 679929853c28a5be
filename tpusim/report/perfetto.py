"""A timeline in Chrome's JSON trace format, which Perfetto opens.

A core, or the DMA queues, is a process, and each of its tracks a thread. On a slice, each chip is a
process, and so are the links together.
"""

import json
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from tpusim.profiler.timeline import Slice, Timeline, Track
from tpusim.profiler.whole_tracks import Tracks
from tpusim.report import style
from tpusim.report.op_tracks import module_tracks, op_bars
from tpusim.report.spans import Span, by_track
from tpusim.report.text import Record

Event = dict[str, object]

MAX_SLICES = 100_000

_PROGRAM = "Program"


def trace_tracks(run: Record, timeline: Timeline) -> Tracks:
    """All that a trace shows of one chip."""
    return _program_tracks(run, timeline) | {
        track: slices if track in timeline.whole else [*slices, *_merged(timeline, track)]
        for track, slices in timeline.slices.items()
    }


def write_trace(stream: BinaryIO, run: Record, tracks: Tracks, omission: str) -> None:
    about = {"title": style.title(run)}
    about |= {key: run[key] for key in ("chip", "accuracy", "clock_hz", "cycles")}
    about["left_out"] = omission or "nothing"
    opening = f'{{"displayTimeUnit":"ns","otherData":{json.dumps(about)},"traceEvents":['
    stream.write(opening.encode())
    for number, event in enumerate(_events(run, tracks)):
        stream.write(f"{',' * bool(number)}\n{json.dumps(event, separators=(',', ':'))}".encode())
    stream.write(b"\n]}\n")


def write_spans(stream: BinaryIO, title: str, spans: Iterable[Span]) -> None:
    """The trace of a run on many chips."""
    tracks = by_track(spans)
    events, threads = _metadata(list(tracks))
    for (ids, names), own in zip(threads, tracks.values(), strict=True):
        events += names
        events += [_event(x.name, x.kind, ids, x.start * 1e9, x.end * 1e9) for x in own]
    trace = {"otherData": {"title": title}, "traceEvents": events}
    stream.write(json.dumps(trace, separators=(",", ":")).encode())


def _program_tracks(run: Record, timeline: Timeline) -> Tracks:
    """The user's function, its modules and its kernels, unless those are all one."""
    kernels = [
        Slice(bar.start, bar.end, bar.label, run["ops"][bar.op]["source"])
        for bar in op_bars(run, timeline.stages)
    ]
    is_one = [kernel.name for kernel in kernels] == [run["name"]]
    tracks = {} if is_one else {"Function": [Slice(0, run["cycles"], run["name"])]}
    for name, bars in module_tracks(run, timeline.stages).items():
        tracks[name] = [Slice(bar.start, bar.end, bar.name, bar.label) for bar in bars]
    tracks["Kernels"] = kernels
    return {Track(_PROGRAM, name, "step"): slices for name, slices in tracks.items()}


def _events(run: Record, tracks: Tracks) -> Iterator[Event]:
    clock_hz = run["clock_hz"]
    processes, threads = _metadata([(track.group, track.name) for track in tracks])
    yield from processes
    yield {"ph": "M", "name": "process_labels", "pid": 1, "args": {"labels": style.title(run)}}
    for (ids, names), (track, slices) in zip(threads, tracks.items(), strict=True):
        yield from names
        for each in sorted(slices, key=lambda each: each[:2]):
            start_ns, end_ns = (cycle * 1e9 / clock_hz for cycle in each[:2])
            yield _event(each.name, track.kind, ids, start_ns, end_ns) | {"args": _details(each)}


def _event(name: str, kind: str, ids: Event, start_ns: float, end_ns: float) -> Event:
    # Perfetto rounds to nanoseconds. Doing that first keeps neighbours from overlapping.
    start, end = round(start_ns), round(end_ns)
    times = {"ts": start / 1000, "dur": (end - start) / 1000}
    return {"ph": "X", "name": name, "cat": kind, **ids, **times}


def _metadata(tracks: list[tuple[str, str]]) -> tuple[list[Event], list[tuple[Event, list[Event]]]]:
    """The events that name the groups; and for each (group, name), its ids and such events."""
    pids = {group: pid for pid, group in enumerate(dict(tracks), 1)}
    processes, threads = [], []
    for name, pid in pids.items():
        processes += _names("process", {"pid": pid}, name, pid)
    for tid, (group, name) in enumerate(tracks, len(pids) + 1):
        ids: Event = {"pid": pids[group], "tid": tid}
        threads.append((ids, _names("thread", ids, name, tid)))
    return processes, threads


def _names(what: str, ids: Event, name: str, rank: int) -> list[Event]:
    return [
        {"ph": "M", "name": f"{what}_name", **ids, "args": {"name": name}},
        {"ph": "M", "name": f"{what}_sort_index", **ids, "args": {"sort_index": rank}},
    ]


def _merged(timeline: Timeline, track: Track) -> Iterator[Slice]:
    """A slice for each bin in which the track is busy, where the timeline has no slices."""
    edges, busy = timeline.edges, timeline.busy[track]
    for stage in (stage for stage in timeline.stages if stage.sliced_until < stage.end):
        cut = np.clip(edges, stage.sliced_until, stage.end)
        for at in np.flatnonzero((np.diff(cut) > 0) & (busy > 0)).tolist():
            name = f"merged: {busy[at]:.0%} of the time"
            yield Slice(int(cut[at]), int(cut[at + 1]), name, busy=float(busy[at]))


def _details(each: Slice) -> dict[str, object]:
    details: dict[str, object] = {"cycle": each.start, "cycles": each.end - each.start}
    if each.step is not None:
        details["step"] = str(list(each.step))
    if each.source:
        details["source"] = each.source
    if each.busy < 1:
        details["busy"] = round(each.busy, 4)
    if each.size_bytes:
        details |= {"bytes": each.size_bytes, "queued_cycles": each.queued_cycles}
    return details
