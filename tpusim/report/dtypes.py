"""A comparison of formats, as text and as HTML, from its `to_dict()`."""

from collections.abc import Sequence
from html import escape

from tpusim.report.numerics import KINDS, figure_text, html_cell, html_table
from tpusim.report.text import (
    LABEL_WIDTH,
    Record,
    aligned,
    column_widths,
    elided,
    labelled,
    paragraph,
    printable,
)

_COLUMNS = ("Format", "Max error", "RMS rel.", "SNR dB", "Overflow", "Underflow", "NaN", "Cycles")
_LAYERS_SHOWN = 12  # in text
_NAME_WIDTH = 38
_LEGEND = (
    "By layer, worst first. SNR is that of its own product, in dB. Share is of the outputs' "
    "error, measured with that layer alone narrow"
)


def comparison_text(comparison: Record) -> str:
    rows = [_COLUMNS, *map(_cells, comparison["rows"])]
    widths = column_widths(row for row in rows if len(row) == len(_COLUMNS))
    lines = [_caption(comparison)]
    for name, *rest in rows:
        figures = "  ".join(map(str.rjust, rest, widths[1:]))
        lines += labelled(name, *rest) if len(rest) == 1 else [name.ljust(LABEL_WIDTH) + figures]
    lines += [line for label, text in _notes(comparison) for line in labelled(label, text)]
    if table := _layer_table(comparison):
        head, body = table[:2], table[2:]
        shown = [[elided(name, _NAME_WIDTH), *rest] for name, *rest in body[:_LAYERS_SHOWN]]
        lines += ["", paragraph(_legend(comparison)), *map(str.rstrip, aligned(head + shown, 0))]
        if more := len(body) - len(shown):
            lines.append(f"and {more} more, in .layers and the JSON")
        lines += ["", *(line for row in _remedies(comparison) for line in labelled(*row))]
    return "\n".join(lines)


def comparison_html(comparison: Record) -> str:
    rows = ["".join(f"<th>{name}</th>" for name in _COLUMNS)]
    for name, *rest in map(_cells, comparison["rows"]):
        wide = html_cell(rest[0], columns=len(_COLUMNS) - 1)
        rows.append(html_cell(name, "th") + (wide if len(rest) == 1 else _figures(rest)))
    page = f"<p>{escape(_caption(comparison))}</p>{html_table(rows)}"
    if not (table := _layer_table(comparison)):
        return page
    facts = (*_notes(comparison), *_remedies(comparison))
    page += html_table(html_cell(label, "th") + html_cell(text) for label, text in facts)
    layers = [html_cell(name, "th") + _figures(rest, "th") for name, *rest in table[:2]]
    layers += [html_cell(name) + _figures(rest) for name, *rest in table[2:]]
    return f"{page}<p>{escape(_legend(comparison))}</p>{html_table(layers)}"


def _caption(comparison: Record) -> str:
    return f"Formats on {comparison['chip']}, against float64 on the original arrays"


def _name(row: Record) -> str:
    return str(row["dtype"] + " scaled" * row["scaled"])


def _cells(row: Record) -> Sequence[str]:
    if row["problem"]:
        return _name(row), f"not compared: {row['problem']}"
    errors = map(figure_text, (row["max_abs_error"], row["rms_relative_error"]))
    return _name(row), *errors, _snr(row), *(f"{row[key]:,}" for key in (*KINDS, "cycles"))


def _snr(row: Record) -> str:
    endless = "inf" if row["rms_relative_error"] == 0 else "-inf"
    return endless if row["snr_db"] is None else f"{row['snr_db']:.1f}"


def _notes(comparison: Record) -> list[tuple[str, str]]:
    """For a model: how its rows were made, and how often each makes the same prediction."""
    rows = [row for row in comparison["rows"] if not row["problem"]]
    if not comparison.get("layers"):
        return []
    if comparison["weights_only"]:
        method = "weights alone, by output channel"
    else:
        method = "weights by output channel, activations by token"
    method += f", in blocks of {comparison['block']}" * bool(comparison["block"])
    agreements = [
        f"{_name(x)} {x['top1_agreement']:.1%}" for x in rows if x["top1_agreement"] is not None
    ]
    return [("Scales", method), *[("Same top-1", ", ".join(agreements))] * bool(agreements)]


def _legend(comparison: Record) -> str:
    has_gaps = any(x["snr_db"].keys() - x["share"].keys() for x in comparison["layers"])
    return _LEGEND + ", for the likeliest layers." * has_gaps + "." * (not has_gaps)


def _layer_table(comparison: Record) -> list[list[str]]:
    """Two rows of headings, and one for each layer."""
    layers = comparison.get("layers", ())
    names = [x for x in map(_name, comparison["rows"]) if any(x in y["snr_db"] for y in layers)]

    def badness(layer: Record) -> tuple[float, float]:
        own = (x for x in layer["snr_db"].values() if x is not None)
        return -max(layer["share"].values(), default=0), min(own, default=0)

    def cells(layer: Record, name: str) -> tuple[str, str]:
        snr, share = layer["snr_db"].get(name), layer["share"].get(name)
        endless = "-inf" if share else "inf"
        return endless if snr is None else f"{snr:.1f}", "-" if share is None else f"{share:.0%}"

    table = [["", *(x for name in names for x in (name.split()[0], ""))]]
    table.append(["Layer", *["SNR", "share"] * len(names)])
    for layer in sorted(layers, key=badness):
        table.append([printable(layer["name"]), *(x for name in names for x in cells(layer, name))])
    return table if layers else []


def _remedies(comparison: Record) -> list[tuple[str, str]]:
    found = []
    for row in comparison["rows"]:
        if not any(_name(row) in layer["snr_db"] for layer in comparison["layers"]):
            continue
        remedy, text = comparison["remedies"].get(_name(row)), "no layer stands out"
        if remedy and not (after := remedy["row"])["problem"]:
            text = f"leave in bf16, with keep={remedy['keep']!r}: SNR {_snr(after)} dB"
            if after["top1_agreement"] is not None:
                text += f", same top-1 {after['top1_agreement']:.1%}"
            text += f", {after['cycles']:,} cycles"
        found.append((_name(row), text))
    return found


def _figures(texts: Sequence[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
