"""A measurement, its target, and the table that shows them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import isnan, nan

from tpusim.report.text import column_widths, number_text

Unit = tuple[str, float]  # its name, and how many of the measured unit it holds

MILLISECONDS: Unit = ("ms", 1e-3)
MEBIBYTES: Unit = ("MiB", 2**20)
KILOCYCLES_PER_SECOND: Unit = ("kcycle/s", 1e3)
MODULES: Unit = ("modules", 1)


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[[float, float], bool]  # of our figure and the peer's


def at_most(ratio: float) -> Target:
    return Target(f"<= {_ratio(ratio)}", lambda ours, peer: ours <= ratio * peer)


def within(limit: float, text: str) -> Target:
    return Target(f"<= {text}", lambda ours, _: ours <= limit)


def at_least(ratio: float) -> Target:
    return Target(f">= {_ratio(ratio)}", lambda ours, peer: ours >= ratio * peer)


@dataclass(frozen=True)
class Row:
    name: str
    unit: Unit
    ours: float = nan
    peer: float = nan
    target: Target | None = None
    skipped: str = ""  # the reason
    timed_out: bool = False  # the peer was stopped, so its time and the ratio are only bounds

    @property
    def verdict(self) -> str:
        if self.skipped:
            return f"skipped: {self.skipped}"
        if self.target is None:
            return ""
        return "met" if self.target.holds(self.ours, self.peer) else "MISSED"

    def cells(self) -> tuple[str, ...]:
        unit, scale = self.unit
        ours, peer = (
            "" if isnan(x) else f"{number_text(x / scale)} {unit}" for x in (self.ours, self.peer)
        )
        ratio, target = _ratio(self.ours / self.peer), self.target.text if self.target else ""
        if self.timed_out:
            peer, ratio = f"> {peer} (timed out)", f"< {ratio}"
        return self.name, ours, peer, ratio, target, self.verdict


def beside(
    name: str, unit: Unit, ours: float, peers: Mapping[str, float], target: Target, best=min
) -> Iterator[Row]:
    """A row for each peer. The target applies to the strongest: for a rate, `best` is `max`."""
    strongest = best(peers, key=peers.get)
    for peer, figure in peers.items():
        yield Row(f"{name}, vs {peer}", unit, ours, figure, target if peer == strongest else None)


def table(rows: Iterable[Row]) -> str:
    heading = ("Benchmark", "tpusim", "Peer", "Ratio", "Target", "Result")
    return markdown([heading, *map(Row.cells, rows)])


def markdown(cells: Iterable[tuple[str, ...]]) -> str:
    """An aligned table, to read in a terminal or to paste into the docs."""
    lines = list(cells)
    widths = column_widths(lines)
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _ratio(ratio: float) -> str:
    if isnan(ratio):
        return ""
    return f"1/{number_text(1 / ratio)}" if 0 < ratio < 0.1 else number_text(ratio)
