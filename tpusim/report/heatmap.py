"""A sweep as a heat map: the best time for each pair of values of two axes."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tpusim.errors import Error, suggest
from tpusim.report.plots import ReportFigure
from tpusim.report.text import Record, assignments, label
from tpusim.report.tuning import duration

Cells = dict[tuple[int, int], Record]  # the best trial at each row and column

_MAX_LABELLED = 20  # cells along an axis
_SLOWEST_SHADE = 4  # times the best; a wider scale would blur the choices that matter


def heat_map(tuning: Record, x: str | None, y: str | None) -> Figure:
    """Of `Tuning.to_dict()`. The default axes are the settings that vary, then the tiles."""
    trials, best = tuning["trials"], tuning["trials"][0]
    values = _values(trials)
    for name in (x, y):
        if name is not None and name not in values:
            raise Error(f"the sweep has no axis {name!r}; {suggest(str(name), values)}")
    if x is not None and x == y:
        raise Error(f"x and y are both {x!r}; name two axes")
    spare = iter([name for name in values if len(values[name]) > 1 and name not in (x, y)])
    y, x = y or next(spare, ""), x or next(spare, "")
    if not x:
        x, y = y, ""
    rows, columns = values.get(y, [""]), values.get(x, [""])
    cells: Cells = {}
    for trial in trials:
        at = {name: label(value) for name, value in _coordinates(trial).items()} | {"": ""}
        if x in at and y in at:
            cells.setdefault((rows.index(at[y]), columns.index(at[x])), trial)

    width, height = (min(len(labels), _MAX_LABELLED) for labels in (columns, rows))
    figure = ReportFigure(
        (max(0.95 * width + 3, 7), max(0.6 * height + 1.8, 3)), layout="constrained"
    )
    axes = figure.add_subplot()
    _paint(axes, cells, (len(rows), len(columns)), best, list(spare))
    for axis, name, labels in ((axes.xaxis, x, columns), (axes.yaxis, y, rows)):
        step = math.ceil(len(labels) / _MAX_LABELLED)
        places, texts = range(0, len(labels), step), labels[::step]
        axis.set_ticks(places, [text.replace(",", "\n") for text in texts], parse_math=False)
        axis.set_label_text(name, parse_math=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    title = f"Best: {assignments(_coordinates(best))}, {duration(best['seconds'] or 0)}"
    figure.suptitle(title, parse_math=False, wrap=True, fontsize=11)
    return figure


def _paint(
    axes: Axes, cells: Cells, shape: tuple[int, int], best: Record, hidden: list[str]
) -> None:
    ratios = np.full(shape, np.nan)
    for place, trial in cells.items():
        ratios[place] = (trial["seconds"] or np.nan) / (best["seconds"] or 1)
    slowest = float(np.nanmax(ratios, initial=1.05))
    top = min(slowest, _SLOWEST_SHADE)
    norm = LogNorm(1, top)
    image = axes.imshow(ratios, colormaps["viridis_r"], norm, aspect="auto", origin="lower")
    extend = "max" if slowest > top else "neither"
    bar = axes.figure.colorbar(image, label="time over the best", extend=extend)
    ticks = np.geomspace(1, top, 5).tolist()
    bar.set_ticks(ticks, labels=[f"{tick:.2f}×" for tick in ticks])
    bar.minorticks_off()
    for (row, column), trial in cells.items():
        corner = column - 0.5, row - 0.5
        if trial is best:
            outline = Rectangle(corner, 1, 1, fill=False, color="crimson", lw=2.5, clip_on=False)
            axes.add_patch(outline).set_zorder(3)
        if trial["seconds"] is None:
            axes.add_patch(Rectangle(corner, 1, 1, color="0.88", lw=0))
            text, ink = "cannot\nrun", "0.35"
        else:
            shown = [name for name in hidden if name in _coordinates(trial)][:3]
            rest = [assignments({name: _coordinates(trial)[name]}) for name in shown]
            text = "\n".join([duration(trial["seconds"]), *rest])
            ink = "white" if norm(ratios[row, column]) > 0.45 else "black"
        if max(shape) <= _MAX_LABELLED:
            axes.text(
                column, row, text, ha="center", va="center", size=7.5, color=ink, parse_math=False
            )


def _coordinates(trial: Record) -> Record:
    return {**trial["setting"], **trial["params"]}


def _values(trials: list[Record]) -> dict[str, list[str]]:
    """Each axis's labels: numbers in rising order, and text with its short ones first."""
    found: dict[str, dict[str, tuple[int, float, str]]] = {}
    for trial in trials:
        for name, value in _coordinates(trial).items():
            text = label(value)
            rank = (0, value, "") if isinstance(value, int | float) else (1, len(text), text)
            found.setdefault(name, {})[text] = rank
    return {name: sorted(ranks, key=ranks.__getitem__) for name, ranks in found.items()}
