"""The result of `goodput`."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from tpusim.io.json_values import to_json
from tpusim.report import goodput as views

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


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
        public = [each.name for each in fields(self) if each.compare]
        return {"format": FORMAT, **{name: to_json(getattr(self, name)) for name in public}}

    def plot(self) -> "Figure":
        """Where the time went, goodput over the checkpoint interval, and when faults struck."""
        return views.figure(self.to_dict(), self._first_interruption_seconds)

    def __repr__(self) -> str:
        return views.text(self.to_dict())

    def _headline(self) -> dict[str, float | None]:
        return views.headline(self.to_dict())
