"""A profile as a table: a row for each source line, the costliest first, and then the scopes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from tpusim.profiler.line_profile import Line, Profile
from tpusim.report.text import column_widths, elided, printable

_BUNDLES_SHOWN = 4
_SLOTS_SHOWN = 2
_SCOPES_SHOWN = 20
_SHORT_SCOPE_CHARACTERS = 16
_HEADINGS = ("line", "share", "cycles", "stalls", "spills", "busiest slots")


def profile_table(profile: Profile, bundles: bool = False) -> RenderableType:
    """`bundles` puts each line's first bundles beneath it. Rows are cut at the console's edge."""
    return _Table(profile.ranked(), bundles)


@dataclass(frozen=True)
class _Table:
    """Laid out here, because a rich `Table` has no rows that span its columns."""

    profile: Profile
    bundles: bool

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for text, style in self._rows(options.max_width):
            row = Text(text.rstrip(), style)
            if row.cell_len > options.max_width:
                row.truncate(max(options.max_width - 3, 0), overflow="crop")
                row.append("...")
            yield row

    def _rows(self, width: int) -> Iterator[tuple[str, str]]:
        by_cost = sorted(
            self.profile.scopes.items(), key=lambda x: -x[1]["cycles"] - x[1]["stalls"]
        )
        scopes = dict(by_cost[:_SCOPES_SHOWN])
        files = {line.file for line in self.profile.lines}
        lines = [
            (
                printable(line.location) if len(files) > 1 else str(line.number),
                *self._figures(line.cycles, line.stalls, line.spills),
                _busiest_slots(line),
            )
            for line in self.profile.lines
        ]
        totals = [("", *self._figures(**total), "") for total in scopes.values()]
        widths = column_widths([_HEADINGS, *lines, *totals])

        def row(cells: tuple[str, ...], text: str) -> str:
            first, last = cells[0].ljust(widths[0]), cells[-1].ljust(widths[-1])
            figures = map(str.rjust, cells[1:-1], widths[1:])
            return "  ".join([first, *figures, last, printable(text.expandtabs(4))])

        yield row(_HEADINGS, "source"), "bold"
        if len(files) == 1:
            yield printable(Path(*files).name), "bold"
        for line, cells in zip(self.profile.lines, lines, strict=True):
            if len(line.scope) > _SHORT_SCOPE_CHARACTERS:  # a module's path would hide the line
                yield f"[{elided(line.scope, width - 2)}]", "dim"
                yield row(cells, line.text), ""
            else:
                yield row(cells, f"[{line.scope}] " * bool(line.scope) + line.text), ""
            for text in _first_bundles(line) if self.bundles else ():
                yield f"    {text}", "dim"
        if any(scopes):
            yield "By scope", "bold"
            for scope, cells in zip(scopes, totals, strict=True):
                figures = "  ".join(map(str.rjust, cells[1:-1], widths[1:]))
                yield (
                    f"  {figures}  {elided(scope or '(in no scope)', width - len(figures) - 4)}",
                    "",
                )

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
