"""A profile as a table: a row for each source line, in source order, and then the scopes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from tpusim.profiler.line_profile import Line, Profile
from tpusim.report.text import column_widths

_BUNDLES_SHOWN = 4
_SLOTS_SHOWN = 2
_HEADINGS = ("line", "share", "cycles", "stalls", "spills", "busiest slots")


def profile_table(profile: Profile, bundles: bool = False) -> RenderableType:
    """`bundles` puts each line's first bundles beneath it. Rows are cut at the console's edge."""
    return _Table(profile, bundles)


@dataclass(frozen=True)
class _Table:
    """Laid out here, because a rich `Table` has no rows that span its columns."""

    profile: Profile
    bundles: bool

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for text, style in self._rows():
            row = Text(text.rstrip(), style)
            if row.cell_len > options.max_width:
                row.truncate(max(options.max_width - 3, 0), overflow="crop")
                row.append("...")
            yield row

    def _rows(self) -> Iterator[tuple[str, str]]:
        scopes = self.profile.scopes
        lines = [
            (
                str(line.number),
                *self._figures(line.cycles, line.stalls, line.spills),
                _busiest_slots(line),
            )
            for line in self.profile.lines
        ]
        totals = [("", *self._figures(**total), "") for total in scopes.values()]
        widths = column_widths([_HEADINGS, *lines, *totals])

        def row(cells: tuple[str, ...], text: str) -> str:
            figures = map(str.rjust, cells[:-1], widths)
            return "  ".join([*figures, cells[-1].ljust(widths[-1]), text.expandtabs(4)])

        yield row(_HEADINGS, "source"), "bold"
        pairs = zip(self.profile.lines, lines, strict=True)
        for file, group in groupby(pairs, key=lambda pair: pair[0].file):
            yield Path(file).name, "bold"
            for line, cells in group:
                yield row(cells, (f"[{line.scope}] " if line.scope else "") + line.text), ""
                for text in _first_bundles(line) if self.bundles else ():
                    yield " " * (widths[0] + 2) + text, "dim"
        if any(scopes):
            yield "By scope", "bold"
            for scope, cells in zip(scopes, totals, strict=True):
                yield row(cells, scope or "(in no scope)"), ""

    def _figures(self, cycles: int, stalls: int, spills: int) -> tuple[str, ...]:
        counts = (f"{count:,}" if count else "-" for count in (cycles, stalls, spills))
        return f"{(cycles + stalls) / self.profile.cycles:.1%}", *counts


def _busiest_slots(line: Line) -> str:
    """The busiest slot, and the next unless it is nearly idle."""
    ranked = sorted(line.slot_use.items(), key=lambda item: -item[1])[:_SLOTS_SHOWN]
    busy = [f"{slot} {share:.0%}" for slot, share in ranked if share >= 0.01]
    return ", ".join(busy) or (f"{ranked[0][0]} <1%" if ranked[0][1] else "-")


def _first_bundles(line: Line) -> Iterator[str]:
    yield from line.bundles[:_BUNDLES_SHOWN]
    if len(line.bundles) > _BUNDLES_SHOWN:
        yield f"and {len(line.bundles) - _BUNDLES_SHOWN:,} more"
