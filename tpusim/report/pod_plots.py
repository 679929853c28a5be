"""Collectives, timelines and rankings as matplotlib figures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, PercentFormatter
from numpy.typing import NDArray

from tpusim.report import pod
from tpusim.report.plots import titled_figure
from tpusim.report.spans import Span, by_track
from tpusim.report.style import COLOURS
from tpusim.report.text import Record

MAX_ROWS = 48

_MAX_OUTLINED = 150
_LABELS = {
    "compute": "compute",
    "communication": "communication",
    "idle": "bubble",
    "step": "pass, not in detail",
}


def plot_collective(
    run: Record, streams: Sequence[Sequence[tuple[float, float]]], busy: NDArray[np.float64]
) -> Figure:
    """`busy` is the share of the time that each link works, as `[*chip, axis, direction]`."""
    figure = titled_figure(pod.headline(run), 3.4, font_size="large")
    steps, links = figure.subplots(1, 2)
    rows = {
        f"stream {number}": [Span("", "", *span, kind="communication") for span in spans]
        for number, spans in enumerate(streams)
    }
    _rows(steps, rows)
    steps.set_title("The steps of each stream", loc="left")
    for axis in range(busy.shape[-2]):
        shares = np.sort(busy[..., axis, :], axis=None)[::-1]
        if shares.any():
            edges = np.arange(len(shares) + 1)
            links.stairs(shares, edges, baseline=None, label="xyz"[axis], lw=4 - axis)
    links.set(xlabel="links, the busiest first", ylim=(0, 1.05))
    links.set_title("How long each link works", loc="left")
    links.yaxis.set_major_formatter(PercentFormatter(1))
    if busy.any():
        links.legend(title="axis")
    return figure


def plot_timeline(title: str, spans: Sequence[Span]) -> Figure:
    tracks = by_track(spans)
    several = len({group for group, _ in tracks}) > 1
    rows = {f"{group}, " * several + track: own for (group, track), own in tracks.items()}
    if len(rows) > MAX_ROWS:
        rows = {name: own for name, own in rows.items() if own[0].kind != "communication"}
    figure = titled_figure(title, 1.6 + 0.28 * len(rows), font_size="large")
    _rows(figure.subplots(), rows)
    _legend(figure, [kind for kind in _LABELS if any(span.kind == kind for span in spans)])
    return figure


def plot_ranking(plan: Record, most: int) -> Figure:
    steps = plan["steps"][: max(most, 1)]
    notes = (", recomputed" * x["recompute"] + ", offloaded" * bool(x["offload"]) for x in steps)
    names = [pod.mesh_text(x["mesh"]) + note for x, note in zip(steps, notes, strict=True)]
    figure = titled_figure(pod.plan_title(plan), 1.8 + 0.3 * len(steps), font_size="large")
    times, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    places, left = np.arange(len(steps)), np.zeros(len(steps))
    kinds = ("compute", "communication", "idle")
    for kind in kinds:
        causes = [_LABELS[kind], *["host"] * (kind == "communication")]
        widths = [sum(step["breakdown"][cause] for cause in causes) for step in steps]
        bars = times.barh(places, widths, left=left, color=COLOURS[kind])
        left += widths
    times.bar_label(bars, [f" {step['utilization']:.0%}" for step in steps])
    times.set(xlabel="step time, and the share of the MXUs' peak", xlim=(0, 1.1 * left.max()))
    times.set_yticks(places, names)
    times.invert_yaxis()
    times.xaxis.set_major_formatter(EngFormatter("s"))
    memory.barh(places, [step["hbm_bytes"] / 2**30 for step in steps], color=COLOURS["memory"])
    memory.axvline(steps[0]["hbm_limit_bytes"] / 2**30, color="black", ls="--", lw=1)
    memory.set_xlabel("GiB of HBM on a chip, and its limit")
    _legend(figure, kinds)
    return figure


def _rows(axes: Axes, rows: dict[str, list[Span]]) -> None:
    for place, spans in enumerate(rows.values()):
        axes.broken_barh(
            [(span.start, span.end - span.start) for span in spans],
            (place - 0.4, 0.8),
            facecolors=[COLOURS[span.kind] for span in spans],
            edgecolor="white",
            linewidth=0.5 * (len(spans) <= _MAX_OUTLINED),
        )
    axes.set_yticks(range(len(rows)), list(rows), parse_math=False)
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(EngFormatter("s"))


def _legend(figure: Figure, kinds: Sequence[str]) -> None:
    patches = [Patch(color=COLOURS[kind], label=_LABELS[kind]) for kind in kinds]
    figure.legend(handles=patches, loc="outside lower right", ncols=4, frameon=False)
