"""A run as one self-contained HTML page, and as a card for a notebook."""

import math
from collections.abc import Sequence
from typing import BinaryIO

from tpusim.errors import Error
from tpusim.profiler.advice import LEAST_SPEEDUP, Advice
from tpusim.profiler.cycle_window import CycleWindow
from tpusim.profiler.line_profile import Profile
from tpusim.profiler.roofline import Roofline
from tpusim.profiler.timeline import Timeline
from tpusim.report import summary
from tpusim.report.fused_graph import graph_svg, members_text
from tpusim.report.templates import render
from tpusim.report.text import Record
from tpusim.report.timeline_data import timeline_data
from tpusim.report.window_data import window_data

MAX_SLICES = 30_000
MAX_BYTES = 5_000_000

_ROOF_BOX = (58, 14, 490, 226)  # left, top, right, bottom, in the picture's own units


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
    slider = window_data(window, [stage.name for stage in timeline.stages])
    values = dict(
        run=run,
        roofline=roofline,
        roof=roofline and _roof_geometry(roofline),
        lines=sorted(profile.lines, key=lambda line: -line.cycles - line.stalls),
        fullest=max(timeline.stages, key=lambda stage: sum(size for *_, size in stage.buffers)),
        picture=graph_svg(run["ops"]) if summary.is_graph(run) else "",
        members=members_text,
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


def _roof_geometry(roofline: Roofline) -> dict[str, object]:
    """Points and ticks on logarithmic axes."""
    left, top, right, bottom = _ROOF_BOX
    low, high = roofline.span
    slowest, fastest = min(roofline.roof(low), roofline.rate / 3), roofline.peak * 2

    def x(intensity: float) -> float:
        return round(left + (right - left) * math.log(intensity / low, high / low), 1)

    def y(rate: float) -> float:
        return round(bottom - (bottom - top) * math.log(rate / slowest, fastest / slowest), 1)

    def ticks(least: float, most: float) -> list[float]:
        powers = range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 1)
        digits = (1, 2, 5) if most < 1000 * least else (1,)
        rounded = [digit * 10.0**power for power in powers for digit in digits]
        return [tick for tick in rounded if least <= tick <= most]

    return {
        "box": _ROOF_BOX,
        "start": (x(low), y(roofline.roof(low))),
        "ridge": (x(roofline.ridge), y(roofline.peak)),
        "run": (x(roofline.intensity), y(roofline.rate)),
        "x_ticks": [(x(tick), f"{tick:g}") for tick in ticks(low, high)],
        "y_ticks": [(y(tick), f"{tick / 1e12:g}") for tick in ticks(slowest, fastest)],
    }
