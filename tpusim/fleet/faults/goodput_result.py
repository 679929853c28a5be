"""What `goodput` finds, and its views: text, JSON and a figure."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from tpusim.fleet.faults.scenario import DAY_SECONDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1

# The meaning and the colour of each cause of lost time.
_CAUSES = {
    "checkpoints": ("paused to save", "#2f7ed8"),
    "rework": ("done, but lost to a fault", "#dc4b45"),
    "detection": ("hung until a fault is noticed", "#a05cc2"),
    "restart": ("restarting, or stalled for a replica", "#f0922b"),
    "repair": ("waiting, with no spare", "#5d6b7c"),
    "stragglers": ("held back by a slow host", "#c9a227"),
}
_GREEN = "#2e9e5b"
_BARS = 60
_LEAST_DRAWN = 0.001  # of the best goodput, which spares the curve a long flat tail


@dataclass(frozen=True, repr=False, kw_only=True)
class Goodput:
    """Means over the runs. `goodput` and the shares in `lost` add up to 1."""

    goodput: float  # the share of the time that went into steps that were kept
    confidence_interval: tuple[float, float] | None  # 95%; one run gives none
    lost: dict[str, float]
    goodput_with_spares: float  # as a share of the time of all chips
    steps_per_day: float
    interval_seconds: float  # of work between checkpoints, in whole steps
    best_interval_seconds: float
    best_goodput: float
    interruptions_per_1000_chip_hours: float
    interruptions_per_day: float
    interrupted_day_share: float  # of the days, those with an interruption
    faults_per_day: float  # of hosts, spares included
    usable_share: float  # of all chips, those that make whole healthy slices
    run_goodputs: list[float]
    curve: list[tuple[float, float]]  # each interval that was tried, and its goodput
    notes: list[str]
    settings: dict[str, Any]  # with the defaults filled in
    _first_interruption_seconds: list[float] = field(compare=False)  # those of the first run

    def to_dict(self) -> dict[str, Any]:
        from tpusim.tuner.trials import plain

        public = [each.name for each in fields(self) if each.compare]
        return {"format": FORMAT, **{name: plain(getattr(self, name)) for name in public}}

    def plot(self) -> "Figure":
        """Where the time went, goodput over the checkpoint interval, and when faults struck."""
        from tpusim.report.plots import (  # matplotlib is slow to import
            ReportFigure,
            draw_bars,
            tidy_axes,
        )

        figure = ReportFigure(figsize=(11, 3.6), dpi=110, layout="constrained")
        figure.suptitle(self._title(), x=0.008, ha="left", size=13, weight="bold")
        causes, curve, timeline = figure.subplots(1, 3)
        rows = [(name, x, _CAUSES[name][1], f"{x:.2%}") for name, x in self._losses()]
        kept = ("goodput", self.goodput, _GREEN, f"{self.goodput:.2%}")
        draw_bars(causes, "Where the time went", [kept, *rows])

        points = [(x, y) for x, y in self.curve if y >= _LEAST_DRAWN * self.best_goodput]
        curve.semilogx(*zip(*points, strict=True), color=_GREEN, lw=2)
        curve.plot(self.interval_seconds, self.goodput, "o", color="black", clip_on=False)
        curve.set(xlabel="seconds of work between checkpoints", ylim=(0, 1))
        curve.minorticks_off()
        curve.yaxis.set_major_formatter("{x:.0%}")
        tidy_axes(curve, f"Best interval: {_span(self.best_interval_seconds)}", "bottom", "left")

        days = self.settings["days"]
        struck = [seconds / DAY_SECONDS for seconds in self._first_interruption_seconds]
        timeline.hist(struck, _BARS, range=(0, days), color=_CAUSES["rework"][1])
        timeline.locator_params("y", integer=True)
        timeline.set(xlabel="day of the first run", xlim=(0, days), ylim=(0, None))
        heading = f"Interruptions in each {_span(days * DAY_SECONDS / _BARS)}"
        tidy_axes(timeline, heading, "bottom", "left")
        return figure

    def __repr__(self) -> str:
        runs, bounds = self.settings["runs"], self.confidence_interval
        best = f"the best is {_span(self.best_interval_seconds)}, for {self.best_goodput:.2%}"
        is_best = self.interval_seconds == self.best_interval_seconds
        saves = f"after each {_span(self.interval_seconds)} of work"
        if self.interval_seconds + self.settings["step"] > self.settings["days"] * DAY_SECONDS:
            saves = "none"
        rows = {
            "95% interval": bounds and f"{bounds[0]:.2%} to {bounds[1]:.2%}, from {runs} runs",
            "steps": f"{_figure(self.steps_per_day)} a day, of {_figure(self.settings['step'])} s",
            "checkpoints": f"{saves}; {'that is the best' if is_best else best}",
            "interruptions": f"{_figure(self.interruptions_per_day)} a day, "
            f"{_figure(self.interruptions_per_1000_chip_hours)} per 1,000 chip-hours",
            "with spares": self.settings["spare_chips"]
            and f"goodput {self.goodput_with_spares:.2%}; "
            f"{self.usable_share:.1%} of the chips make healthy slices",
        }
        lines = [self._title(), *(f"  {name:15}{text}" for name, text in rows.items() if text)]
        if losses := self._losses():
            lines += ["Lost time", *(f"  {x:13}{y:7.2%}  {_CAUSES[x][0]}" for x, y in losses)]
        return "\n".join([*lines, *self.notes])

    def _headline(self) -> dict[str, float | None]:
        low, high = self.confidence_interval or (None, None)
        return {
            "goodput": self.goodput,
            "low": low,
            "high": high,
            "best_interval_seconds": self.best_interval_seconds,
            "interruptions_per_day": self.interruptions_per_day,
            "goodput_with_spares": self.goodput_with_spares,
        }

    def _title(self) -> str:
        chips, seconds = self.settings["chips"], self.settings["days"] * DAY_SECONDS
        return f"Goodput {self.goodput:.2%} on {chips:,} chips over {_span(seconds)}"

    def _losses(self) -> list[tuple[str, float]]:
        return sorted(((x, y) for x, y in self.lost.items() if y), key=lambda loss: -loss[1])


def _span(seconds: float) -> str:
    for unit, size in (("days", DAY_SECONDS), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{_figure(seconds / size)} {unit}"
    return f"{_figure(seconds)} s"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
