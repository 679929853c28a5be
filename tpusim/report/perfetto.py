"""A timeline in Chrome's JSON trace format, which Perfetto opens.

A core, or the DMA queues, is a process, and each of its tracks a thread.
"""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from tpusim.profiler.timeline import Slice, Timeline, Track
from tpusim.report.summary import Record

MOST_SLICES = 100_000

_KERNELS = Track("Program", "Kernels", "step")


def write_trace(stream: BinaryIO, run: Record, timeline: Timeline) -> None:
    about = {key: run[key] for key in ("chip", "accuracy", "clock_hz", "cycles")}
    about["left_out"] = timeline.omission or "nothing"
    stream.write(
        f'{{"displayTimeUnit":"ns","otherData":{json.dumps(about)},"traceEvents":['.encode()
    )
    for number, event in enumerate(_events(timeline, run["clock_hz"])):
        stream.write(f"{',' * bool(number)}\n{json.dumps(event, separators=(',', ':'))}".encode())
    stream.write(b"\n]}\n")


def _events(timeline: Timeline, clock_hz: float) -> Iterator[dict[str, Any]]:
    kernels = [Slice(stage.start, stage.end, stage.name) for stage in timeline.stages]
    tracks = {_KERNELS: kernels} | timeline.slices
    groups = {group: pid for pid, group in enumerate(dict.fromkeys(t.group for t in tracks), 1)}
    for group, pid in groups.items():
        yield from name_events("process", {"pid": pid}, group, pid)
    for tid, (track, slices) in enumerate(tracks.items(), len(groups) + 1):
        place = {"pid": groups[track.group], "tid": tid}
        yield from name_events("thread", place, track.name, tid)
        merged = [] if track is _KERNELS else _merged(timeline, track)
        for each in sorted([*slices, *merged], key=lambda each: each[:2]):
            # Perfetto rounds to nanoseconds. Doing that first keeps neighbours from overlapping.
            start_ns, end_ns = (round(cycle * 1e9 / clock_hz) for cycle in each[:2])
            times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
            names = {"ph": "X", "name": each.name, "cat": track.kind}
            yield names | place | times | {"args": _details(each)}


def name_events(what: str, place: dict[str, int], name: str, rank: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": f"{what}_name", **place, "args": {"name": name}}
    yield {"ph": "M", "name": f"{what}_sort_index", **place, "args": {"sort_index": rank}}


def _merged(timeline: Timeline, track: Track) -> Iterator[Slice]:
    """A slice for each bin in which the track is busy, where the timeline has no slices."""
    edges, busy = timeline.edges, timeline.busy[track]
    for stage in (stage for stage in timeline.stages if stage.sliced_until < stage.end):
        cut = np.clip(edges, stage.sliced_until, stage.end)
        for at in np.flatnonzero((np.diff(cut) > 0) & (busy > 0)).tolist():
            name = f"merged: {busy[at]:.0%} of the time"
            yield Slice(int(cut[at]), int(cut[at + 1]), name, busy=float(busy[at]))


def _details(each: Slice) -> dict[str, Any]:
    details: dict[str, Any] = {"cycle": each.start, "cycles": each.end - each.start}
    if each.step is not None:
        details["step"] = str(list(each.step))
    if each.source:
        details["source"] = each.source
    if each.busy < 1:
        details["busy"] = round(each.busy, 4)
    if each.size_bytes:
        details |= {"bytes": each.size_bytes, "queued_cycles": each.queued_cycles}
    return details
