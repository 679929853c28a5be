"""The fused graph as a picture. It takes the rows of `Result.to_dict()["ops"]`."""

from collections import Counter
from collections.abc import Sequence
from html import escape

from tpusim.profiler.op_rows import op_label
from tpusim.report.text import Record, elided

MAX_BOXES = 200
_BOX_CHARACTERS = 64
_LEFT, _BOX_WIDTH, _BOX_HEIGHT, _PITCH, _WIDTH = 130, 430, 46, 60, 960
_MEMORY_COLOURS = {"HBM": "#2f7ed8", "CMEM": "#f0922b", "VMEM": "#2e9e5b"}


def members_text(row: Record) -> str:
    counts = Counter[str](row["members"])
    return ", ".join(name + f" x{n}" * (n > 1) for name, n in counts.items()) or "a kernel"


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
        _text(_LEFT + 8, top + 18, elided(op_label(row), _BOX_CHARACTERS)),
        _text(_LEFT + 8, top + 36, f"{', '.join(row['results'])} ← {members_text(row)}", "#5b6675"),
        _text(beside, top + 18, f"{row['source'] if row.get('scope') else ''}  {cycles}".strip()),
        _text(beside, top + 36, note, "#b23a35", 72),
    ]


def _text(x: int, y: int, text: str, colour: str = "#1c2430", most: int = _BOX_CHARACTERS) -> str:
    cut = text if len(text) <= most else text[: most - 1] + "…"
    whole = f"<title>{escape(text)}</title>" * (cut != text)
    return f'<text x="{x}" y="{y}" fill="{colour}">{whole}{escape(cut)}</text>' if text else ""
