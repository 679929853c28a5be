"""The parts of a run's figure that show its ops: their bars, their key, and the roofline."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from tpusim.profiler.roofline import Roofline
from tpusim.report import style
from tpusim.report.op_tracks import Bar, OpKey
from tpusim.report.roofline_picture import RooflinePicture
from tpusim.report.style import COLOURS, INK, MUTED
from tpusim.report.text import Record, elided

_TRACK_CHARACTERS = 150  # that fit across the timeline
_KEY_CHARACTERS = 66


def draw_op_tracks(
    axes: Axes, tracks: Mapping[str, Sequence[Bar]], key: OpKey, run: Record
) -> None:
    """Each bar has the longest of its names that fits, down to its number."""
    scale = 1e6 / run["clock_hz"]
    for row, bars in enumerate(tracks.values(), -len(tracks)):
        spans = [(bar.start * scale, (bar.end - bar.start) * scale) for bar in bars]
        rooms = [(bar.end - bar.start) / run["cycles"] * _TRACK_CHARACTERS for bar in bars]
        colours, edges = [key.colour(bar.op) for bar in bars], [0.6 * (x > 0.5) for x in rooms]
        axes.broken_barh(spans, (row - 0.42, 0.84), facecolors=colours, edgecolor="w", lw=edges)
        for bar, (start, length), room in zip(bars, spans, rooms, strict=True):
            if text := next((x for x in key.names(bar) if len(x) + 0.3 < room), ""):
                place = start + length / 2, row + 0.04
                axes.text(*place, text, ha="center", va="center", size=7.5, c="w", parse_math=False)


def draw_op_key(axes: Axes, key: OpKey, cycles: int) -> None:
    for row, op in enumerate(key.marked):
        share, calls = op["cycles"] / cycles, f" ×{op['calls']:,}" * (op["calls"] > 1)
        label = f"{row + 1}  {elided(op['label'], _KEY_CHARACTERS - len(calls))}{calls}"
        axes.text(0, row, label, size=8.5, color=INK, parse_math=False, in_layout=False)
        bar = axes.barh(row + 0.28, share, height=0.28, color=key.colour(op["ops"][0]))
        axes.bar_label(bar, [f"{share:.1%}"], padding=4, size=8, color=MUTED)
    axes.set(xticks=[], yticks=[], ylim=(len(style.OP_COLOURS) - 0.4, -0.5))
    axes.margins(x=0.15)


def draw_roofline(axes: Axes, roofline: Roofline | None, run: Record) -> None:
    if roofline is None:
        axes.text(0.5, 0.5, "no arithmetic", ha="center", color=MUTED)
        axes.set(xticks=[], yticks=[])
        return
    roof = RooflinePicture(roofline, run)
    axes.axvspan(roof.right, 1, color=style.PAPER, lw=0)
    axes.axhspan(0, roof.bottom, color=style.PAPER, lw=0)
    axes.plot(*zip(roof.start, roof.ridge, strict=True), color=COLOURS["memory"], lw=2)
    axes.plot([roof.ridge[0], 1], [roof.ridge[1]] * 2, color=COLOURS["compute"], lw=2)
    if roof.vpu_ridge:
        x, y = roof.vpu_ridge
        axes.plot([x, 1], [y, y], ":", color=style.CAUSE_COLOURS["vector"], lw=2)
        axes.text(roof.right - 0.01, y + 0.02, "VPU's peak", ha="right", size=8, color=MUTED)
    if marks := roof.marks:
        axes.scatter(
            [mark.x for mark in marks],
            [mark.y for mark in marks],
            [(4 + 5 * mark.size) ** 2 for mark in marks],
            facecolors=[mark.colour if mark.is_dot else "w" for mark in marks],
            edgecolors=[mark.colour for mark in marks],
            zorder=3,
        )
    for point, place, number, colour in roof.numbers():
        line = {"arrowstyle": "-", "color": colour, "lw": 0.8, "shrinkA": 0}
        axes.annotate(number, point, place, ha="center", va="center", size=8.5, arrowprops=line)
    axes.plot(*roof.whole, "x" if marks else "o", color=INK, mew=2, zorder=4)
    rate = style.rate_text(roofline.rate, roofline.unit)
    if marks:
        note = f"× the whole run, at {rate}\n○ an op with no dot, in VPU ops"
        axes.text(0.02, 0.98, note, va="top", size=8, color=MUTED)
    else:
        axes.annotate(rate, roof.whole, (6, -12), textcoords="offset points", size=9, color=INK)
    axes.set_xticks(*zip(*roof.x_ticks, strict=True))
    axes.set_yticks(*zip(*roof.y_ticks, strict=True))
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.set_xlabel(f"{roofline.unit}s for each byte of HBM traffic", size=9, color=MUTED)
    axes.set_ylabel(f"T{roofline.unit}/s", size=9, color=MUTED)
