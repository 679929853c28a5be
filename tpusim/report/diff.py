"""What a change bought, as text and as HTML. Both take `Diff.to_dict()`."""

from collections.abc import Callable, Iterator, Sequence
from html import escape

from tpusim.errors import format_bytes
from tpusim.report import text
from tpusim.report.text import WIDTH, Record, printable, seconds_text

_TEXT_ROWS, _HTML_ROWS = 8, 20
_LEAST_ROOM = 20  # for a name, or for a detail beside it
_FLOP_UNITS = ("", "k", "M", "G", "T", "P", "E")
_TOTALS: dict[str, tuple[str, Callable[[float], str]]] = {
    "Time": ("seconds", seconds_text),
    "Cycles": ("cycles", "{:,.0f}".format),
    "FLOPs": ("flops", lambda flops: text.scaled(flops, _FLOP_UNITS).strip()),
    "HBM traffic": ("hbm_bytes", format_bytes),
    "Energy, estimated": ("estimated_energy_joules", text.joules_text),
    "Kernels": ("kernels", "{:,.0f}".format),
}
_TABLES = {"causes": "By cause", "modules": "By module", "ops": "By op", "lines": "By line"}

Table = list[tuple[str, ...]]  # of a name, a detail and three figures, with the headings first


def diff_text(diff: Record) -> str:
    tables = ("\n".join(_lines(table)) for table in _tables(diff, _TEXT_ROWS))
    return "\n\n".join([text.paragraph(_headline(diff)), *tables])


def _lines(table: Table) -> Iterator[str]:
    heading, *figures = text.aligned([("", *row[2:]) for row in table])
    room = max(WIDTH - len(heading), _LEAST_ROOM)
    yield table[0][0].ljust(room) + heading
    for (name, detail, *_), cells in zip(table[1:], figures, strict=True):
        start = printable(f"  {name}  {detail}").rstrip()
        if not detail:
            start = f"  {text.elided(name, room - 2)}"
        elif len(start) > room and len(name) + _LEAST_ROOM > room:
            yield f"  {text.elided(name, WIDTH - 2)}"
            start = printable(f"    {detail}")
        start = start if len(start) <= room else f"{start[: room - 3]}..."
        yield (start.ljust(room) + cells).rstrip()


def diff_html(diff: Record) -> str:
    rows = []
    for table in _tables(diff, _HTML_ROWS):
        for number, (name, detail, *figures) in enumerate(table):
            tag, padding = ("td", "1px 10px") if number else ("th", "12px 10px 1px")
            style = f"padding:{padding};text-align:"
            cells = [
                f'<{tag} style="{style}left">{escape(name)} <small>{escape(detail)}</small></{tag}>'
            ]
            cells += (
                f'<{tag} style="{style}right;white-space:nowrap">{escape(x)}</{tag}>'
                for x in figures
            )
            rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<div><p><b>{escape(_headline(diff))}</b></p><table>{''.join(rows)}</table></div>"


def _headline(diff: Record) -> str:
    before, after = (
        f"{text.shortened(diff[side]['name']) or 'a program'} on {text.machine(diff[side])}"
        for side in ("before", "after")
    )
    speedup = diff["speedup"]
    ratio = max(speedup, 1 / speedup)
    amount = f"{ratio:,.2f}x" if ratio >= 1.01 else f"{100 * (ratio - 1):.2g}%"
    verdict = (
        "the same time" if speedup == 1 else f"{amount} {'faster' if speedup > 1 else 'slower'}"
    )
    return f"{before}: {verdict}" if before == after else f"From {before} to {after}: {verdict}"


def _tables(diff: Record, most: int) -> Iterator[Table]:
    before, after = diff["before"], diff["after"]
    totals: Table = [("", "", "Before", "After", "Change")]
    for label, (key, shown) in _TOTALS.items():
        old, new = before[key], after[key]
        change = "" if old == new or not old else f"{new / old - 1:+,.1%}"
        totals.append((label, "", shown(old), shown(new), change))
    totals.append(("Utilisation", "", *(f"{x['utilization']:.1%}" for x in (before, after)), ""))
    yield [*totals, ("Bound by", "", printable(before["bound"]), printable(after["bound"]), "")]

    # Cycles of different lengths cannot be subtracted.
    unit = "cycles" if before["clock_hz"] == after["clock_hz"] else "seconds"
    for key, title in _TABLES.items():
        if rows := [row for row in diff[key] if any(_sums([row], unit))]:
            table: Table = [
                (f"{title}, in cycles" if unit == "cycles" else title, "", *totals[0][2:])
            ]
            table += ((x["name"], x["detail"], *_figures([x], unit)) for x in rows[:most])
            if rest := rows[most:]:
                table.append((f"and {len(rest):,} more", "", *_figures(rest, unit)))
            yield table


def _sums(rows: Sequence[Record], unit: str) -> list[float]:
    return [sum(x[side][unit] for x in rows if x[side]) for side in ("before", "after")]


def _figures(rows: Sequence[Record], unit: str) -> tuple[str, str, str]:
    """A dash stands for what one run does not have."""
    shown = "{:,.0f}".format if unit == "cycles" else seconds_text
    old, new = _sums(rows, unit)
    was, now = (any(row[side] for row in rows) for side in ("before", "after"))
    change = "" if old == new else ("+" if new > old else "-") + shown(abs(new - old))
    return shown(old) if was else "-", shown(new) if now else "-", change
