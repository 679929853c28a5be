"""What a sharded run and a training step share: a timeline, as a trace and as a plot."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from tpusim.io.outputs import atomic_write
from tpusim.report import TRACE_SUFFIXES
from tpusim.report.spans import Span

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TimelineResult:
    def spans(self) -> list[Span]:
        """What ran when: each has a `name`, `group`, `track`, `kind`, `start` and `end`."""
        raise NotImplementedError

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto, in Chrome's JSON format."""
        from tpusim.report.perfetto import write_spans

        with atomic_write(Path(path), TRACE_SUFFIXES) as stream:
            write_spans(stream, self._title, self.spans())

    def plot(self) -> "Figure":
        """The timeline, with a row for a chip's computing and one for each group of links."""
        from tpusim.report.pod_plots import plot_timeline  # matplotlib is slow to import

        return plot_timeline(self._title, self.spans())

    @property
    def _title(self) -> str:
        return repr(self).partition("\n")[0]
