"""What a sharded run and a training step share: a timeline, as a trace and as a plot."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpusim.io.outputs import whole_file
from tpusim.pod.task_timeline import Span, by_track
from tpusim.report import TRACE_SUFFIXES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Timed:
    def spans(self) -> list[Span]:
        """What ran when: each has a `name`, `group`, `track`, `kind`, `start` and `end`."""
        raise NotImplementedError

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto, in Chrome's JSON format."""
        with whole_file(Path(path), TRACE_SUFFIXES) as stream:
            trace = {"otherData": {"title": self._title}, "traceEvents": list(self._events())}
            stream.write(json.dumps(trace, separators=(",", ":")).encode())

    def plot(self) -> "Figure":
        """The timeline, with a row for a chip's computing and one for each group of links."""
        from tpusim.report.pod_plots import plot_timeline  # matplotlib is slow to import

        return plot_timeline(self._title, self.spans())

    @property
    def _title(self) -> str:
        return repr(self).partition("\n")[0]

    def _events(self) -> Iterator[dict[str, Any]]:
        from tpusim.report.perfetto import name_events

        tracks = by_track(self.spans())
        groups = {group: pid for pid, group in enumerate(dict(tracks.keys()), 1)}
        for group, pid in groups.items():
            yield from name_events("process", {"pid": pid}, group, pid)
        for tid, ((group, track), spans) in enumerate(tracks.items(), len(groups) + 1):
            place = {"pid": groups[group], "tid": tid}
            yield from name_events("thread", place, track, tid)
            for span in spans:
                start_ns, end_ns = round(span.start * 1e9), round(span.end * 1e9)
                times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
                yield {"ph": "X", "name": span.name, "cat": span.kind, **place, **times}
