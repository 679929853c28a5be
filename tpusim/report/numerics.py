"""Validations, as text and as HTML, from their `to_dict()`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape

from tpusim.report.text import Record, labelled, listed

_MAX_BINS = 5  # in text, where they take one line
KINDS = {"overflows": "Overflows", "underflows": "Underflows", "nans": "NaNs"}


def _study_rows(check: Record) -> list[tuple[str, str]]:
    """Labels and texts for the distribution of the errors, and for what went out of range."""
    levels = check["ulps"]["percentiles"]
    names = {"50": "median", "100": "max"}
    spread = (f"{names.get(p, f'p{p}')} {figure_text(x)}" for p, x in levels.items())
    rows = [("Error, ULPs", listed(spread)), ("Histogram", _bins(check["ulps"]["histogram"]))]
    if any(check[kind]["count"] for kind in KINDS):
        rows += [(label, _tally(check[kind])) for kind, label in KINDS.items()]
    else:
        rows.append(("Range", "no overflows, underflows or NaNs"))
    rows = [("End to end", check.get("end_to_end", "")), *rows]
    rows.append(("On silicon", _silicon(check.get("silicon_ulps", {}))))
    return [(label, text) for label, text in rows if text]


def study_lines(check: Record) -> list[str]:
    return [line for row in _study_rows(check) for line in labelled(*row)]


def validation_text(check: Record) -> str:
    verdict = [line for row in _verdict_rows(check) for line in labelled(*row)]
    return "\n".join(verdict + study_lines(check))


def validation_html(check: Record) -> str:
    rows = [row for row in (*_verdict_rows(check), *_study_rows(check)) if row[0] != "Histogram"]
    facts = (html_cell(label, "th") + html_cell(text) for label, text in rows)
    bins = check["ulps"]["histogram"]
    tallest = max((each["count"] for each in bins), default=1)
    bars = (
        f"<td>{figure_text(each['up_to'], 8)}</td><td>{each['count']:,}</td><td>"
        f'<div style="background:#3b7dd8;height:1em;width:{1 + 200 * each["count"] // tallest}px">'
        "</div></td>"
        for each in bins
    )
    return html_table(facts) + html_table(["<th>ULPs, up to</th><th>Elements</th><th></th>", *bars])


def verdict_text(check: Record, figure: Callable[[float | None], str]) -> str:
    """An op's share of its own bound is not that of the outputs' error, so they are told apart."""
    used, op = check["bound_used"], check.get("worst_op")
    text = "passed: " if check["ok"] else "FAILED: "
    text += f"{check['problem']}; " if check.get("problem") else ""
    count = sum(each["count"] for each in check["ulps"]["histogram"])
    special = check.get("non_finite", 0)
    if 0 < special == count and check["max_abs_error"] == 0:
        text += "every element is NaN or infinite, as it is in float64"
    else:
        text += f"the largest error against NumPy in float64 is {figure(check['max_abs_error'])}"
        text += f", and {special:,} elements are NaN or infinite" * bool(special)
    if used is not None and math.isfinite(used):
        worst = f". Judged one by one, the worst op, {op}," if op else "; the worst"
        text += f"{worst} uses {figure(100 * used)}% of its {'own ' * bool(op)}bound"
    elif op:
        text += f". The worst op is {op}"
    if not check["ok"] and check["worst_index"] and not (used is not None and used <= 1):
        text += f", at index {list(check['worst_index'])}"
        text += f" of output {check['worst_output']}" * bool(check["worst_output"])
    if check["unchecked"]:
        text += f"; {check['unchecked']:,} elements have no bound, and differ"
    return text


def _verdict_rows(check: Record) -> list[tuple[str, str]]:
    moved = f"moves the exact result by up to {figure_text(check['rounding_error'])}"
    return [
        ("Check", verdict_text(check, figure_text)),
        ("Rounding", f"rounding the operands {moved}"),
    ]


def _silicon(ulps: Mapping[str, float | None]) -> str:
    known = sorted(((x, name) for name, x in ulps.items() if x is not None), reverse=True)
    unknown = listed(name for name, x in ulps.items() if x is None)
    figures = listed(f"{name} {x:,g}" for x, name in known)
    parts = [f"the real chip is off by up to, in ULPs: {figures}"] * bool(known)
    return "; ".join(parts + [f"the real chip's error is not known for {unknown}"] * bool(unknown))


def _bins(histogram: Sequence[Record]) -> str:
    """The fullest run of bins. The first of them takes in those before it."""
    counts = [each["count"] for each in histogram]
    starts = range(max(len(counts) - _MAX_BINS, 0) + 1)
    start = max(starts, key=lambda first: sum(counts[first : first + _MAX_BINS]))
    if not counts:
        return ""
    names = {0: "exact", None: "infinite"}
    shares = {
        names.get(x["up_to"]) or f"<={figure_text(x['up_to'], 8)}": x["count"]
        for x in histogram[start : start + _MAX_BINS]
    }
    shares[next(iter(shares))] += sum(counts[:start])
    shares["more"] = sum(counts[start + _MAX_BINS :])
    return listed(
        f"{name} {figure_text(100 * n / sum(counts), 2)}%" for name, n in shares.items() if n
    )


def _tally(tally: Record) -> str:
    if not (first := tally["first"]):
        return "none"
    text = f"{tally['count']:,}; the first is from {first['op']}"
    if first["kernel"]:
        text += f" at {first['source']}, in {first['kernel']}"
    return text + (f" at grid step {tuple(first['grid_step'])}" if first["grid_step"] else "")


def html_table(rows: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def html_cell(text: str, tag: str = "td", columns: int = 1) -> str:
    return f'<{tag} colspan="{columns}" style="text-align:left">{escape(text)}</{tag}>'


def figure_text(value: float | None, digits: int = 3) -> str:
    return "inf" if value is None else f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"
