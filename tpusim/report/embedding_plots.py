"""A costed lookup as one matplotlib figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from tpusim.report.embedding import heading
from tpusim.report.plots import MUTED, draw_bars, legend_above, tidy_axes, titled_figure
from tpusim.report.style import COLOURS, time_text
from tpusim.report.text import Record
from tpusim.sparsecore.job_record import Interval

_PHASE_COLOURS = {
    "sort": COLOURS["step"],
    "gather": COLOURS["memory"],
    "spread": COLOURS["memory"],
    "combine": COLOURS["compute"],
    "update": COLOURS["compute"],
}
_CAUSE_COLOURS = {"sort": COLOURS["step"], "barrier": COLOURS["step"], "simd": COLOURS["compute"]}


def plot_embedding(run: Record, intervals: Sequence[Interval]) -> Figure:
    headline = f"{heading(run)}: {time_text(run['seconds'])}, bound by {run['bound']}"
    figure = titled_figure(headline, 8)
    parts = figure.add_gridspec(3, 1, height_ratios=(1.2, 1, 0.85))
    top, middle, bottom = (figure.add_subfigure(parts[row]) for row in range(3))
    _timeline(top.subplots(), run, intervals)

    cores, tiles, channels = middle.subplots(1, 3, width_ratios=(1, 2, 2))
    rows, imbalance = np.array(run["rows_per_tile"]), run["imbalance"]
    _load(cores, rows.sum(axis=1)[None], f"Rows a core ({imbalance['core']:.2f}×)")
    _load(tiles, rows, f"Rows a tile ({imbalance['tile']:.2f}×)")
    busy = 100 * np.array(run["cycles_per_channel"]) / max(run["cycles"], 1)
    _load(channels, busy, f"% of the time a channel is busy ({imbalance['channel']:.2f}×)")

    timed = [other for other in run["alternatives"] if "cycles" in other]
    causes, sources, *others = bottom.subplots(1, 2 + bool(timed))
    shares = [
        (cause, cycles, _CAUSE_COLOURS.get(cause, COLOURS["idle"]), f"{cycles / run['cycles']:.0%}")
        for cause, cycles in run["breakdown"].items()
        if cycles
    ]
    draw_bars(causes, "Where the cycles went", shares)
    rates = [
        ("fetched", run["rows_fetched"] / max(run["ids"], 1), COLOURS["memory"]),
        ("de-duplicated", run["deduplication_rate"], COLOURS["compute"]),
        ("SPMEM hit", run["spmem_hit_rate"], COLOURS["communication"]),
    ]
    draw_bars(sources, "The row of each id", [(*rate, f"{rate[1]:.0%}") for rate in rates])
    for axes in others:
        times = [("as given", run["seconds"], COLOURS["memory"])]
        times += [(other["change"], other["seconds"], COLOURS["step"]) for other in timed]
        draw_bars(axes, "With one option changed", [(*time, time_text(time[1])) for time in times])
    return figure


def _timeline(axes: Axes, run: Record, intervals: Sequence[Interval]) -> None:
    cores, tiles = np.shape(run["rows_per_tile"])
    scale = 1e6 * run["seconds"] / max(run["cycles"], 1)
    for phase in dict.fromkeys(each.phase for each in intervals):
        own = np.array([each[:4] for each in intervals if each.phase == phase]).T
        colour = _PHASE_COLOURS.get(phase, COLOURS["communication"])  # of phases that were merged
        lines = own[0] * (tiles + 1) + own[1], own[2] * scale, own[3] * scale
        axes.hlines(*lines, color=colour, linewidth=110 / cores / (tiles + 1), label=phase)
    middles = np.arange(cores) * (tiles + 1) + (tiles - 1) / 2
    axes.set_yticks(middles, [f"core {core}" for core in range(cores)])
    axes.set(xlim=(0, 1e6 * run["seconds"] or 1), ylim=(cores * (tiles + 1) - 1, -1))
    axes.set_xlabel("µs", color=MUTED, labelpad=0)
    tidy_axes(axes, "When each tile is at work", "bottom")
    if intervals:
        for line in legend_above(axes).get_lines():
            line.set_linewidth(6)


def _load(axes: Axes, load: NDArray[np.int64 | np.float64], title: str) -> None:
    """A bar for each unit, in a shade for each group of them, and a line at the mean."""
    shades = np.resize([COLOURS["memory"], "#8fbcec"], len(load)).repeat(load.shape[1])
    axes.bar(np.arange(load.size), load.ravel(), color=shades, width=0.8)
    axes.axhline(load.mean(), color=MUTED, linewidth=1, linestyle="--")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlim=(-0.6, load.size - 0.4), ylim=(0, 1.05 * load.max() or 1))
    tidy_axes(axes, title, "bottom")
