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
from tpusim.profiler.timeline import Timeline, Track
from tpusim.report import style
from tpusim.report.op_plots import draw_op_key, draw_op_tracks, draw_roofline
from tpusim.report.op_tracks import OpKey, named_tracks
from tpusim.report.style import COLOURS, COMPONENTS, INK, PAPER, energy_text
from tpusim.report.style import MUTED as MUTED
from tpusim.report.text import Record

MAX_SLICES = 30_000  # only the bins are drawn, and this leaves room for them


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
    key, named = OpKey(run), named_tracks(run, timeline.stages, levels=2)
    tall = min(0.23 * (len(timeline.busy) + len(named)), 30)
    headline = (
        f"{style.title(run)}: {run['cycles']:,} cycles, {style.time_text(run['seconds'])}, "
        f"{run['utilization']:.0%} of the MXUs' peak"
    )
    heights = [tall + 0.9, *[3.4] * bool(key.marked), 1.9 if key.marked else 2.6]
    figure = titled_figure(headline, sum(heights) + 0.4, font_size=14)
    parts = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    top, *middle, bottom = (figure.add_subfigure(parts[at]) for at in range(len(heights)))
    _timeline(tracks := top.subplots(), timeline, run["clock_hz"], list(named))
    draw_op_tracks(tracks, named, key, run)

    if key.marked:
        roofs, ops = middle[0].subplots(1, 2, width_ratios=(5, 4))
        causes, energy = bottom.subplots(1, 2)
        tidy_axes(ops, "The costliest ops")
        draw_op_key(ops, key, run["cycles"])
    else:
        causes, roofs, energy = bottom.subplots(1, 3)
    rows = [
        (cause, cycles, style.CAUSE_COLOURS[cause], f"{cycles / run['cycles']:.0%}")
        for cause, cycles in run["breakdown"].items()
    ]
    draw_bars(causes, "Where the cycles went", rows)
    tidy_axes(roofs, "Roofline", "bottom", "left")
    draw_roofline(roofs, roofline, run)
    rows = [
        (COMPONENTS[part][0], joules, COMPONENTS[part][1], energy_text(joules))
        for part, joules in run["estimated_energy_joules"].items()
    ]
    draw_bars(energy, f"Energy (estimate): {energy_text(sum(row[1] for row in rows))}", rows)
    return figure


def _timeline(axes: Axes, timeline: Timeline, clock_hz: float, above: list[str]) -> None:
    """The rows named `above` are left empty, and count up to -1."""
    tracks = [track for track in timeline.busy if track.kind != "step"]
    microseconds = timeline.edges * 1e6 / clock_hz
    for row, track in enumerate(tracks):
        # A bar is as tall as the unit is busy.
        half = 0.4 * np.append(timeline.busy[track], 0)
        axes.axhspan(row - 0.4, row + 0.4, color=PAPER, linewidth=0)
        colour = COLOURS[track.kind]
        axes.fill_between(
            microseconds, row + 0.4, row + 0.4 - 2 * half, step="post", color=colour, linewidth=0
        )
    several = len({track.group for track in tracks if track not in timeline.whole}) > 2
    names = [_track_name(t, several, t in timeline.whole) for t in tracks]
    axes.set_yticks(range(-len(above), len(tracks)), [*above, *names])
    axes.set(xlim=(0, microseconds[-1]), ylim=(len(tracks) - 0.4, -0.6 - len(above)))
    axes.set_xlabel("µs", color=MUTED, labelpad=0)
    tidy_axes(axes, "Timeline", "bottom")
    keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind != "step"]
    legend_above(axes, handles=keys, handlelength=1)


def _track_name(track: Track, with_group: bool, is_whole: bool) -> str:
    if track.group == "DMA queues":
        return f"{track.name} DMA"
    if is_whole and not track.group.startswith("Core"):
        return f"{track.group}: {track.name}"
    return f"{track.group} {track.name}" if with_group else track.name


def draw_bars(axes: Axes, heading: str, rows: Sequence[tuple[str, float, str, str]]) -> None:
    rows = [row for row in rows if row[1]]
    names, sizes, colours, labels = ([row[column] for row in rows] for column in range(4))
    bars = axes.barh(np.array(names), np.array(sizes), color=colours, height=0.66)
    axes.bar_label(bars, list(map(str, labels)), padding=4, size=9, color=INK)
    axes.set(xticks=[], ylim=(max(len(rows), 5) - 0.5, -0.5))
    axes.margins(x=0.22)
    tidy_axes(axes, heading)


def tidy_axes(axes: Axes, heading: str, *spines: str) -> None:
    axes.set_title(heading, loc="left", size=10, weight="bold", color=INK)
    for side, spine in axes.spines.items():
        spine.set(visible=side in spines, color="#c5cdd8")
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
