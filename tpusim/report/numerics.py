"""Validations and comparisons of formats, as text and as HTML, from their `to_dict()`."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from tpusim.report.lines import LABEL_WIDTH, labelled, listed

Record = Mapping[str, Any]

_MOST_BINS = 5  # in text, where they take one line
_KINDS = {"overflows": "Overflows", "underflows": "Underflows", "nans": "NaNs"}
_COLUMNS = ("Format", "Max error", "RMS rel.", "SNR dB", "Overflow", "Underflow", "NaN", "Cycles")


def _study_rows(check: Record) -> list[tuple[str, str]]:
    """Labels and texts for the distribution of the errors, and for what went out of range."""
    levels = check["ulps"]["percentiles"]
    names = {"50": "median", "100": "max"}
    spread = (f"{names.get(p, f'p{p}')} {_figure(x)}" for p, x in levels.items())
    rows = [("Error, ULPs", listed(spread)), ("Histogram", _bins(check["ulps"]["histogram"]))]
    if not any(check[kind]["count"] for kind in _KINDS):
        return [*rows, ("Range", "no overflows, underflows or NaNs")]
    return rows + [(label, _tally(check[kind])) for kind, label in _KINDS.items()]


def study_lines(check: Record) -> list[str]:
    return [line for row in _study_rows(check) for line in labelled(*row)]


def validation_text(check: Record) -> str:
    verdict = [line for row in _verdict_rows(check) for line in labelled(*row)]
    return "\n".join(verdict + study_lines(check))


def validation_html(check: Record) -> str:
    rows = [row for row in (*_verdict_rows(check), *_study_rows(check)) if row[0] != "Histogram"]
    facts = (_cell(label, "th") + _cell(text) for label, text in rows)
    bins = check["ulps"]["histogram"]
    tallest = max(each["count"] for each in bins)
    bars = (
        f"<td>{_figure(each['up_to'], 8)}</td><td>{each['count']:,}</td><td>"
        f'<div style="background:#3b7dd8;height:1em;width:{1 + 200 * each["count"] // tallest}px">'
        "</div></td>"
        for each in bins
    )
    return _table(facts) + _table(["<th>ULPs, up to</th><th>Elements</th><th></th>", *bars])


def comparison_text(comparison: Record) -> str:
    rows = [_COLUMNS, *map(_cells, comparison["rows"])]
    full = [row for row in rows if len(row) == len(_COLUMNS)]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    lines = [_caption(comparison)]
    for name, *rest in rows:
        figures = "  ".join(map(str.rjust, rest, widths[1:]))
        lines += labelled(name, *rest) if len(rest) == 1 else [name.ljust(LABEL_WIDTH) + figures]
    return "\n".join(lines)


def comparison_html(comparison: Record) -> str:
    rows = ["".join(f"<th>{name}</th>" for name in _COLUMNS)]
    for name, *rest in map(_cells, comparison["rows"]):
        figures = "".join(f"<td>{escape(text)}</td>" for text in rest)
        wide = _cell(rest[0], columns=len(_COLUMNS) - 1)
        rows.append(_cell(name, "th") + (wide if len(rest) == 1 else figures))
    return f"<p>{escape(_caption(comparison))}</p>{_table(rows)}"


def _verdict_rows(check: Record) -> list[tuple[str, str]]:
    used = check["bound_used"]
    text = (
        f"{'passed' if check['ok'] else 'FAILED'}: the largest error is "
        f"{_figure(check['max_abs_error'])}; the worst, at index {check['worst_index']} of output "
        f"{check['worst_output']}, uses {_figure(used and 100 * used)}% of its bound"
    )
    if check["unchecked"]:
        text += f"; {check['unchecked']:,} elements have no bound and were not judged"
    moved = f"moves the exact result by up to {_figure(check['rounding_error'])}"
    return [("Check", text), ("Rounding", f"rounding the operands {moved}")]


def _bins(histogram: Sequence[Record]) -> str:
    """The fullest run of bins. The first of them takes in those before it."""
    counts = [each["count"] for each in histogram]
    starts = range(max(len(counts) - _MOST_BINS, 0) + 1)
    start = max(starts, key=lambda first: sum(counts[first : first + _MOST_BINS]))
    names = {0: "exact", None: "infinite"}
    shares = {
        names.get(x["up_to"]) or f"<={_figure(x['up_to'], 8)}": x["count"]
        for x in histogram[start : start + _MOST_BINS]
    }
    shares[next(iter(shares))] += sum(counts[:start])
    shares["more"] = sum(counts[start + _MOST_BINS :])
    return listed(f"{name} {_figure(100 * n / sum(counts), 2)}%" for name, n in shares.items() if n)


def _tally(tally: Record) -> str:
    if not (first := tally["first"]):
        return "none"
    text = f"{tally['count']:,}; the first is from {first['op']}"
    if first["kernel"]:
        text += f" at {first['source']}, in {first['kernel']}"
    return text + (f" at grid step {tuple(first['grid_step'])}" if first["grid_step"] else "")


def _caption(comparison: Record) -> str:
    return f"Formats on {comparison['chip']}, against float64 on the original arrays"


def _cells(row: Record) -> Sequence[str]:
    name = row["dtype"] + " scaled" * row["scaled"]
    if row["problem"]:
        return name, f"not compared: {row['problem']}"
    endless = "inf" if row["rms_relative_error"] == 0 else "-inf"
    snr = endless if row["snr_db"] is None else f"{row['snr_db']:.1f}"
    counts = (f"{row[key]:,}" for key in (*_KINDS, "cycles"))
    return name, _figure(row["max_abs_error"]), _figure(row["rms_relative_error"]), snr, *counts


def _table(rows: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _cell(text: str, tag: str = "td", columns: int = 1) -> str:
    return f'<{tag} colspan="{columns}" style="text-align:left">{escape(text)}</{tag}>'


def _figure(value: float | None, digits: int = 3) -> str:
    return "inf" if value is None else f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"
