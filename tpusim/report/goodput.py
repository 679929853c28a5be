"""A job's goodput as text, as a row of a sweep, and as a plot, from `Goodput.to_dict()`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpusim.report.style import COLOURS
from tpusim.report.text import Record, number_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DAY_SECONDS = 86_400
# The description and the colour of each cause of lost time.
_CAUSES = {
    "checkpoints": ("paused to save", "#2f7ed8"),
    "rework": ("done, but lost to a fault", "#dc4b45"),
    "detection": ("hung until a fault is noticed", "#a05cc2"),
    "restart": ("restarting, or stalled for a replica", "#f0922b"),
    "repair": ("waiting, with no spare", "#5d6b7c"),
    "stragglers": ("held back by a slow host", "#c9a227"),
}
_BARS = 60
_LEAST_DRAWN = 0.001  # of the best goodput, which spares the curve a long flat tail


def text(run: Record) -> str:
    settings, bounds = run["settings"], run["confidence_interval"]
    interval = run["interval_seconds"]
    best = f"the best is {_time(run['best_interval_seconds'])}, for {run['best_goodput']:.2%}"
    is_best = interval == run["best_interval_seconds"]
    saves = f"after each {_time(interval)} of work"
    if interval + settings["step"] > settings["days"] * _DAY_SECONDS:
        saves = "none"
    rows = {
        "95% interval": bounds
        and f"{bounds[0]:.2%} to {bounds[1]:.2%}, from {settings['runs']} runs",
        "steps": f"{number_text(run['steps_per_day'])} a day, of {number_text(settings['step'])} s",
        "checkpoints": f"{saves}; {'that is the best' if is_best else best}",
        "interruptions": f"{number_text(run['interruptions_per_day'])} a day, "
        f"{number_text(run['interruptions_per_1000_chip_hours'])} per 1,000 chip-hours",
        "with spares": settings["spare_chips"]
        and f"goodput {run['goodput_with_spares']:.2%}; "
        f"{run['usable_share']:.1%} of the chips make healthy slices",
    }
    lines = [_title(run), *(f"  {name:15}{value}" for name, value in rows.items() if value)]
    if losses := _losses(run):
        lines += ["Lost time", *(f"  {x:13}{y:7.2%}  {_CAUSES[x][0]}" for x, y in losses)]
    return "\n".join([*lines, *run["notes"]])


def headline(run: Record) -> dict[str, float | None]:
    low, high = run["confidence_interval"] or (None, None)
    others = ("best_interval_seconds", "interruptions_per_day", "goodput_with_spares")
    return {"goodput": run["goodput"], "low": low, "high": high} | {x: run[x] for x in others}


def figure(run: Record, interruption_seconds: Sequence[float]) -> "Figure":
    """`interruption_seconds` are those of the first run."""
    from tpusim.report import plots  # matplotlib is slow to import

    whole, green = plots.titled_figure(_title(run), 3.6), COLOURS["compute"]
    causes, curve, timeline = whole.subplots(1, 3)
    rows = [(name, x, _CAUSES[name][1], f"{x:.2%}") for name, x in _losses(run)]
    kept = ("goodput", run["goodput"], green, f"{run['goodput']:.2%}")
    plots.draw_bars(causes, "Where the time went", [kept, *rows])

    points = [(x, y) for x, y in run["curve"] if y >= _LEAST_DRAWN * run["best_goodput"]]
    curve.semilogx(*zip(*points, strict=True), color=green, lw=2)
    curve.plot(run["interval_seconds"], run["goodput"], "o", color="black", clip_on=False)
    curve.set(xlabel="seconds of work between checkpoints", ylim=(0, 1))
    curve.minorticks_off()
    curve.yaxis.set_major_formatter("{x:.0%}")
    heading = f"Best interval: {_time(run['best_interval_seconds'])}"
    plots.tidy_axes(curve, heading, "bottom", "left")

    days = run["settings"]["days"]
    struck = [seconds / _DAY_SECONDS for seconds in interruption_seconds]
    timeline.hist(struck, _BARS, range=(0, days), color=_CAUSES["rework"][1])
    timeline.locator_params("y", integer=True)
    timeline.set(xlabel="day of the first run", xlim=(0, days), ylim=(0, None))
    heading = f"Interruptions in each {_time(days * _DAY_SECONDS / _BARS)}"
    plots.tidy_axes(timeline, heading, "bottom", "left")
    return whole


def _title(run: Record) -> str:
    chips, seconds = run["settings"]["chips"], run["settings"]["days"] * _DAY_SECONDS
    return f"Goodput {run['goodput']:.2%} on {chips:,} chips over {_time(seconds)}"


def _losses(run: Record) -> list[tuple[str, float]]:
    return sorted(((x, y) for x, y in run["lost"].items() if y), key=lambda loss: -loss[1])


def _time(seconds: float) -> str:
    for unit, size in (("days", _DAY_SECONDS), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{number_text(seconds / size)} {unit}"
    return f"{number_text(seconds)} s"
