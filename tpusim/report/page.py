"""A run as one self-contained HTML page, and as a card for a notebook."""

from collections.abc import Sequence
from typing import BinaryIO

from tpusim.errors import Error
from tpusim.profiler.advice import LEAST_SPEEDUP, Advice
from tpusim.profiler.cycle_window import CycleWindow
from tpusim.profiler.line_profile import Profile
from tpusim.profiler.roofline import Roofline
from tpusim.profiler.timeline import Timeline
from tpusim.report import summary
from tpusim.report.fused_graph import graph_svg
from tpusim.report.op_tracks import OpKey, op_bars
from tpusim.report.roofline_picture import RooflinePicture
from tpusim.report.templates import render
from tpusim.report.text import Record
from tpusim.report.timeline_data import timeline_data
from tpusim.report.window_data import window_data

MAX_SLICES = 30_000
MAX_BYTES = 5_000_000


def write_page(
    stream: BinaryIO,
    run: Record,
    timeline: Timeline,
    window: CycleWindow,
    roofline: Roofline | None,
    profile: Profile,
    advice: Sequence[Advice] | Error,
) -> None:
    """In place of the advice, an error says why there is none."""
    labels = [bar.label for bar in op_bars(run, timeline.stages)]
    sizes = [sum(size for *_, size in stage.buffers) for stage in timeline.stages]
    fullest = sizes.index(max(sizes))
    slider = window_data(window, labels)
    values = dict(
        run=run,
        roofline=roofline,
        roof=roofline and RooflinePicture(roofline, run),
        key=OpKey(run),
        lines=profile.ranked().lines,
        fullest=timeline.stages[fullest]._replace(name=labels[fullest]),
        launches={kernel["op"]: kernel for kernel in reversed(run["kernels"])},
        picture=graph_svg(run["ops"]) if summary.is_graph(run) else "",
        advice=() if isinstance(advice, Error) else advice,
        no_advice=str(advice) if isinstance(advice, Error) else "",
        least_speedup=LEAST_SPEEDUP,
        why_window=window.why,
    )
    for shown in (timeline, timeline.without_slices()):
        data = timeline_data(run, shown) | {"window": slider}
        text = render("page.html", data=data, omission=shown.omission, **values)
        if len(page := text.encode("utf-8", "backslashreplace")) < MAX_BYTES:
            stream.write(page)
            return
    start, stop = window.cycles.start, window.cycles.stop
    raise Error(
        f"with the window {start}:{stop} the page would take {len(page) / 1e6:.1f} MB, and it may "
        f"take {MAX_BYTES / 1e6:g}; try {start}:{(start + stop + 1) // 2}"
    )


def card(run: Record) -> str:
    """It has no script, so it shows in a notebook that is not trusted too."""
    return render("card.html", run=run)
