"""What a model costs to serve, as a plot of latency against throughput and as a page."""

import io
from itertools import groupby
from typing import BinaryIO

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from tpusim.report import serving
from tpusim.report.plots import titled_figure
from tpusim.report.templates import render
from tpusim.report.text import Record

_MARKERS = "osD^vP"
_MAX_POINTS_IN_FULL = 64
_SVG_METADATA = ("Creator", "Date", "Format", "Type")


def plot(study: Record) -> Figure:
    """A line for each chip and format, through its batch sizes."""
    points, generates = study["points"], bool(study["new_tokens"])
    figure = titled_figure(f"{serving.title(study)}\n{serving.workload(study)}", 4.6, "large")
    panels = {"latency_seconds": "time of a forward pass"}
    if generates:
        panels = {
            "seconds_per_token": "time of a decode step",
            "time_to_first_token_seconds": "time to the first token",
        }
    chips = list(dict.fromkeys(point["chip"] for point in points))
    formats = list(dict.fromkeys(map(serving.format_of, points)))
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (key, label) in zip(row, panels.items(), strict=True):
        for (chip, fmt), group in groupby(points, lambda x: (x["chip"], serving.format_of(x))):
            line = sorted(group, key=lambda point: point["batch"])
            places = [(point[key], serving.throughput(point)) for point in line]
            look = dict(c=f"C{chips.index(chip)}", marker=_MARKERS[formats.index(fmt) % 6])
            axes.plot(*zip(*places, strict=True), label=f"{chip} {fmt}", lw=1, **look)
            for point, place in zip(line, places, strict=True):
                axes.annotate(point["batch"], place, (6, -9), textcoords="offset points", size=8)
                if not point["fits"]:
                    axes.plot(*place, markerfacecolor="white", **look)
        axes.set(xscale="log", yscale="log", xlabel=label)
        axes.margins(0.12)
        axes.grid(alpha=0.25)
        for axis, unit in ((axes.xaxis, "s"), (axes.yaxis, "")):
            low, high = axis.get_view_interval()
            steps = (1,) if high > 100 * low else (1, 2, 5) if high > 4 * low else None
            axis.set_major_locator(LogLocator(subs=steps) if steps else MaxNLocator(4))
            axis.set(major_formatter=EngFormatter(unit), minor_formatter=NullFormatter())
    row[0].set_ylabel("tokens a second in decode" if generates else "inputs a second")
    hollow = "\nHollow: does not fit" * (not all(point["fits"] for point in points))
    legend = figure.legend(
        *row[0].get_legend_handles_labels(),
        loc="outside right center",
        title=f"Numbers: batch size{hollow}",
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def write_page(stream: BinaryIO, study: Record) -> None:
    picture = io.StringIO()
    if len(study["points"]) > 1:
        with rc_context({"svg.hashsalt": "tpusim"}):
            plot(study).savefig(picture, format="svg", metadata=dict.fromkeys(_SVG_METADATA))
    svg = "".join(picture.getvalue().partition("<svg")[1:])
    shown = study["points"][:_MAX_POINTS_IN_FULL]
    page = render("serving.html", study=study, serving=serving, svg=svg, shown=shown)
    stream.write(page.encode("utf-8", "backslashreplace"))
