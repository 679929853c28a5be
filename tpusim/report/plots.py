"""A run as one matplotlib figure, and the parts that other figures share."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.patches import Patch

from tpusim.profiler.roofline import Roofline
from tpusim.profiler.timeline import Timeline
from tpusim.report import style
from tpusim.report.style import COLOURS, COMPONENTS, energy_text
from tpusim.report.text import Record

MAX_SLICES = 30_000  # only the bins are drawn, and this leaves room for them

_INK, MUTED, _PAPER = "#1d2733", "#5d6b7c", "#f3f5f8"


class ReportFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def titled_figure(title: str, height: float, font_size: float | str = 13) -> Figure:
    figure = ReportFigure(figsize=(11, height), dpi=110, layout="constrained")
    figure.suptitle(title, x=0.008, ha="left", size=font_size, weight="bold", parse_math=False)
    return figure


def legend_above(axes: Axes, **options: Any) -> Legend:
    options |= {"bbox_to_anchor": (1, 1), "borderaxespad": 0, "frameon": False}
    return axes.legend(loc="lower right", ncols=4, fontsize=9, **options)


def plot_run(run: Record, timeline: Timeline, roofline: Roofline | None) -> Figure:
    tall = min(0.23 * len(timeline.busy), 30)
    headline = (
        f"{style.title(run)}: {run['cycles']:,} cycles, {style.time_text(run['seconds'])}, "
        f"{run['utilization']:.0%} of the MXUs' peak"
    )
    figure = titled_figure(headline, tall + 3.9, font_size=14)
    parts = figure.add_gridspec(2, 1, height_ratios=(tall + 0.9, 2.6))
    top, bottom = figure.add_subfigure(parts[0]), figure.add_subfigure(parts[1])
    _timeline(top.subplots(), timeline, run["clock_hz"])

    causes, roofs, energy = bottom.subplots(1, 3)
    rows = [
        (cause, cycles, style.CAUSE_COLOURS[cause], f"{cycles / run['cycles']:.0%}")
        for cause, cycles in run["breakdown"].items()
    ]
    draw_bars(causes, "Where the cycles went", rows)
    _roofline(roofs, roofline)
    rows = [
        (COMPONENTS[part][0], joules, COMPONENTS[part][1], energy_text(joules))
        for part, joules in run["estimated_energy_joules"].items()
    ]
    draw_bars(energy, f"Energy (estimate): {energy_text(sum(row[1] for row in rows))}", rows)
    return figure


def _timeline(axes: Axes, timeline: Timeline, clock_hz: float) -> None:
    tracks = [track for track in timeline.busy if track.kind != "step"]
    microseconds = timeline.edges * 1e6 / clock_hz
    for row, track in enumerate(tracks):
        # A bar is as tall as the unit is busy.
        half = 0.4 * np.append(timeline.busy[track], 0)
        axes.axhspan(row - 0.4, row + 0.4, color=_PAPER, linewidth=0)
        colour = COLOURS[track.kind]
        axes.fill_between(
            microseconds, row + 0.4, row + 0.4 - 2 * half, step="post", color=colour, linewidth=0
        )
    several = len({track.group for track in tracks}) > 2
    names = [
        f"{t.name} DMA" if t.group == "DMA queues" else f"{t.group} {t.name}" if several else t.name
        for t in tracks
    ]
    axes.set_yticks(range(len(tracks)), names)
    axes.set(xlim=(0, microseconds[-1]), ylim=(len(tracks) - 0.4, -0.6))
    axes.set_xlabel("µs", color=MUTED, labelpad=0)
    tidy_axes(axes, "Timeline", "bottom")
    keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind != "step"]
    legend_above(axes, handles=keys, handlelength=1)


def draw_bars(axes: Axes, heading: str, rows: Sequence[tuple[str, float, str, str]]) -> None:
    rows = [row for row in rows if row[1]]
    names, sizes, colours, labels = ([row[column] for row in rows] for column in range(4))
    bars = axes.barh(np.array(names), np.array(sizes), color=colours, height=0.66)
    axes.bar_label(bars, list(map(str, labels)), padding=4, size=9, color=_INK)
    axes.set(xticks=[], ylim=(max(len(rows), 5) - 0.5, -0.5))
    axes.margins(x=0.22)
    tidy_axes(axes, heading)


def _roofline(axes: Axes, roofline: Roofline | None) -> None:
    tidy_axes(axes, "Roofline", "bottom", "left")
    if roofline is None:
        axes.text(0.5, 0.5, "no arithmetic", ha="center", color=MUTED)
        axes.set(xticks=[], yticks=[])
        return
    (low, high), ridge, peak = roofline.span, roofline.ridge, roofline.peak / 1e12
    axes.loglog([low, ridge], [roofline.roof(low) / 1e12, peak], color=COLOURS["memory"], lw=2)
    axes.loglog([ridge, high], [peak, peak], color=COLOURS["compute"], lw=2)
    point = roofline.intensity, roofline.rate / 1e12
    axes.plot(*point, "o", color=_INK)
    label = style.rate_text(roofline.rate, roofline.unit)
    axes.annotate(label, point, xytext=(6, -12), textcoords="offset points", size=9, color=_INK)
    axes.set_xlabel(f"{roofline.unit}s for each byte of HBM traffic", size=9, color=MUTED)
    axes.set_ylabel(f"T{roofline.unit}/s", size=9, color=MUTED)
    axes.margins(x=0, y=0.12)
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")


def tidy_axes(axes: Axes, heading: str, *spines: str) -> None:
    axes.set_title(heading, loc="left", size=10, weight="bold", color=_INK)
    for side, spine in axes.spines.items():
        spine.set(visible=side in spines, color="#c5cdd8")
    axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
