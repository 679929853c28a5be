"""The fused graph, as a table and as a picture. Both take the rows of `Result.to_dict()["ops"]`."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from html import escape

from tpusim.errors import format_bytes
from tpusim.report.text import Record

MAX_BOXES = 200
_MAX_LINES = 12
_MAX_REASONS = 4
_LEFT, _BOX_WIDTH, _BOX_HEIGHT, _PITCH, _WIDTH = 130, 430, 46, 60, 960
_MEMORY_COLOURS = {"HBM": "#2f7ed8", "CMEM": "#f0922b", "VMEM": "#2e9e5b"}


def members_text(row: Record) -> str:
    counts = Counter[str](row["members"])
    return ", ".join(name + f" x{n}" * (n > 1) for name, n in counts.items()) or "a kernel"


def ops_table(rows: Sequence[Record], cycles: int) -> list[str]:
    """Ops that are alike, as a model's layers are, share a line. The costliest come first."""
    totals: dict[tuple[str, str, str], Counter[str]] = {}
    for row in (row for row in rows if row["calls"]):
        total = totals.setdefault((row["name"], row["source"], row["results"][0]), Counter())
        total.update({figure: row[figure] for figure in ("calls", "cycles", "hbm_bytes")})
    ranked = sorted(totals.items(), key=lambda item: -item[1]["cycles"])
    lines = [f"{'Ops':<24}{'From':<18}{'Calls':>6}{'Cycles':>14}{'Share':>7}{'HBM':>11}"]
    for (name, source, _), total in ranked[:_MAX_LINES]:
        share, moved = total["cycles"] / max(cycles, 1), format_bytes(total["hbm_bytes"])
        lines.append(
            f"  {name[:21]:<22}{source[-17:]:<18}{total['calls']:>6,}{total['cycles']:>14,}"
            f"{share:>7.1%}{moved:>11}"
        )
    if rest := ranked[_MAX_LINES:]:
        share = sum(total["cycles"] for _, total in rest) / max(cycles, 1)
        lines.append(f"  and {len(rest):,} more, with {share:.1%} of the cycles")
    reasons = Counter((row["name"], row["not_fused"]) for row in rows if row["not_fused"])
    for number, ((name, reason), count) in enumerate(reasons.most_common(_MAX_REASONS)):
        text = f"{name}{f' ({count} times)' * (count > 1)}: {reason}"
        lines += ["", "Not fused with its user"] * (number == 0)
        lines += textwrap.wrap(text, 80, initial_indent="  ", subsequent_indent="    ")
    return lines


def graph_svg(rows: Sequence[Record]) -> str:
    """A box for each op, in order. An arc is an array, in the colour of the memory that has it."""
    shown, most = rows[:MAX_BOXES], max((row["cycles"] for row in rows), default=0)
    parts = [
        _text(_LEFT + 90 * number, 16, f"— {name}", colour)
        for number, (name, colour) in enumerate(_MEMORY_COLOURS.items())
    ]
    for number, row in enumerate(shown):
        top = 28 + number * _PITCH
        for source in row["reads"]:
            start, end = 28 + source * _PITCH + _BOX_HEIGHT - 12, top + 12
            bend = max(_LEFT - 16 - 24 * (number - source) ** 0.5, -30)
            parts.append(
                f'<path d="M{_LEFT} {start}C{bend:.0f} {start} {bend:.0f} {end} {_LEFT} {end}" '
                f'fill="none" stroke="{_MEMORY_COLOURS[rows[source]["memory"]]}" stroke-width="2"/>'
            )
        parts += _box(row, top, most)
    height = 28 + len(shown) * _PITCH + 12
    if len(rows) > len(shown):
        parts.append(_text(_LEFT, height - 8, f"The first {len(shown)} of {len(rows):,} ops."))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        'style="max-width:100%;background:#fff" font-family="sans-serif" font-size="12" '
        f'role="img" aria-label="The fused graph">{"".join(parts)}</svg>'
    )


def _box(row: Record, top: int, max_cycles: int) -> list[str]:
    frame = f'x="{_LEFT}" y="{top}" height="{_BOX_HEIGHT}" rx="4"'
    filled = _BOX_WIDTH * row["cycles"] / max(max_cycles, 1)
    cycles = f"{row['cycles']:,} cycles" if row["calls"] else ""
    note = f"not fused: {row['not_fused']}" if row["not_fused"] else ""
    beside = _LEFT + _BOX_WIDTH + 10
    return [
        f'<rect {frame} width="{filled:.0f}" fill="#d9f0e1"/>',
        f'<rect {frame} width="{_BOX_WIDTH}" fill="none" stroke="#94a0b0"/>',
        _text(_LEFT + 8, top + 18, f"{row['name']} → {', '.join(row['results'])}"),
        _text(_LEFT + 8, top + 36, members_text(row), "#5b6675"),
        _text(beside, top + 18, f"{row['source']}  {cycles}"),
        _text(beside, top + 36, note, "#b23a35", 72),
    ]


def _text(x: int, y: int, text: str, colour: str = "#1c2430", most: int = 64) -> str:
    cut = text if len(text) <= most else text[: most - 1] + "…"
    whole = f"<title>{escape(text)}</title>" * (cut != text)
    return f'<text x="{x}" y="{y}" fill="{colour}">{whole}{escape(cut)}</text>' if text else ""
