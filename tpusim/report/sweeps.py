"""A sweep of simulations as a table and as a plot. Each result is given as its columns, by name."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpusim.errors import Error, suggest
from tpusim.report.text import Record, aligned, assignments, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LINES_NAMED = 12
_MAX_NOTES = 6
_LOG_SPAN = 30  # values further apart than this ratio get a logarithmic axis


def table(settings: Sequence[Record], results: Sequence[Record]) -> str:
    rows = [[*settings[0], *results[0]]] + [
        [*map(label, setting.values()), *(_cell(result.get(name)) for name in results[0])]
        for setting, result in zip(settings, results, strict=True)
    ]
    return "\n".join(aligned(rows))


def note_lines(notes: Sequence[Sequence[str]]) -> list[str]:
    """The commonest of the results' notes."""
    counts = Counter(note for own in notes for note in own)
    return [
        note if count == len(notes) else f"In {count} of the {len(notes)} rows: {note}"
        for note, count in counts.most_common(_MAX_NOTES)
    ]


def figure(
    settings: Sequence[Record], results: Sequence[Record], x: str | None, y: str | None
) -> "Figure":
    from tpusim.report.plots import ReportFigure  # matplotlib is slow to import

    x = _chosen("keyword", x, settings[0])
    y = _chosen("column", y, results[0])
    values = [setting[x] for setting in settings]
    is_numeric = all(type(value) in (int, float) for value in values)
    lines: dict[str, list[tuple[float | str, Record]]] = {}
    for setting, result in zip(settings, results, strict=True):
        rest = assignments({name: value for name, value in setting.items() if name != x})
        place = setting[x] if is_numeric else _literal(label(setting[x]))
        lines.setdefault(rest, []).append((place, result))

    whole = ReportFigure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = whole.subplots()
    for name, points in lines.items():
        points = sorted(points, key=lambda point: point[0]) if is_numeric else points
        places, rows = zip(*points, strict=True)
        style = "o-" if is_numeric else "o"
        (line,) = axes.plot(places, [row.get(y) for row in rows], style, label=_literal(name))
        bounds = [(row.get("low"), row.get("high")) for row in rows]
        if y == next(iter(rows[0])) and all(None not in pair for pair in bounds):
            lows, highs = zip(*bounds, strict=True)
            axes.vlines(places, lows, highs, color=line.get_color())
    if is_numeric and 0 < _LOG_SPAN * min(values) < max(values):
        axes.set_xscale("log")
    axes.set(xlabel=_literal(x), ylabel=_literal(y))
    axes.grid(alpha=0.3)
    if 1 < len(lines) <= _MAX_LINES_NAMED:
        axes.legend()
    return whole


def _cell(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


def _chosen(kind: str, name: str | None, known: Record) -> str:
    if not known or (name is not None and name not in known):
        raise Error(f"the sweep has no {kind} {name!r}; {suggest(str(name), known)}")
    return name or next(iter(known))


def _literal(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
