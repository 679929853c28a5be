"""A run's modules and ops as short tables of text, in which repeated layers share a line."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from tpusim.errors import format_bytes
from tpusim.profiler.modules import folded_ops, module_tree
from tpusim.profiler.op_rows import main_result
from tpusim.report.text import WIDTH, Record, aligned, elided, printable

_MAX_MODULES = 12
_MAX_OP_LINES = 12
_MAX_REASONS = 3


def modules_table(rows: Sequence[Record], cycles: int) -> list[str]:
    """The costliest modules, as a tree. It is empty unless some op has a scope."""
    tree = module_tree(rows)
    if not any(module["scope"] for module in tree):
        return []
    modules = list(_outline(tree, 1))
    # No module costs more than its parent, which comes first, so these still form a tree.
    shown = sorted(
        sorted(range(len(modules)), key=lambda at: -modules[at][2]["cycles"])[:_MAX_MODULES]
    )
    figures = _figures([modules[at][2] for at in shown], "count", "Layers", cycles)
    room = WIDTH - len(figures[0])
    indents = [("  " * modules[at][0], modules[at][1]) for at in shown]
    names = [indent + elided(name, room - len(indent)) for indent, name in indents]
    lines = [
        name.ljust(room) + line for name, line in zip(["Modules", *names], figures, strict=True)
    ]
    hidden = len(modules) - len(shown)
    return lines + [f"  and {hidden:,} smaller"] * bool(hidden)


def _outline(modules: Sequence[Record], depth: int) -> Iterator[tuple[int, str, Record]]:
    """Each module's depth and name. One that only holds another shares a line with it."""
    for module in modules:
        start = len(module["scope"]) - len(module["name"])
        while len(inner := module["children"]) == 1 and inner[0]["calls"] == module["calls"]:
            module = inner[0]
        yield depth, module["scope"][start:] or module["name"], module
        yield from _outline(module["children"], depth + 1)


def ops_table(rows: Sequence[Record], cycles: int) -> list[str]:
    """The costliest ops. Long labels take a line of their own, above the result and the figures."""
    ranked = folded_ops(rows)
    heading, *figures = _figures(ranked[:_MAX_OP_LINES], "calls", "Calls", cycles)
    room = WIDTH - len(heading)
    lines, shown = ["Ops".ljust(room) + heading], 0
    while shown < len(ranked) and len(lines) <= _MAX_OP_LINES:
        *above, name = _name_lines(ranked[shown], room)
        lines += [*above, name.ljust(room) + figures[shown]]
        shown += 1
    if rest := ranked[shown:]:
        share = sum(op["cycles"] for op in rest) / max(cycles, 1)
        lines.append(f"  and {len(rest):,} more, with {share:.1%} of the cycles")
    return lines


def _name_lines(op: Record, room: int) -> list[str]:
    label, result = op["label"], main_result(op)
    line = f"at {op['source']}" if op["scope"] and op["source"] else ""  # or it is in the label
    details = f"{result} {line}".rstrip()
    if len(whole := printable(f"  {label} {details}")) <= room:
        return [whole]
    if line and len(details) > room - 4:
        label, details = f"{label} {result}", line
    return [f"  {elided(label, WIDTH - 2)}", f"    {elided(details, room - 4)}"]


def _figures(totals: Sequence[Record], count: str, title: str, cycles: int) -> list[str]:
    """The columns after the name, with their heading first."""
    cells = [
        (
            "",
            f"{x[count]:,}",
            f"{x['cycles']:,}",
            f"{x['cycles'] / max(cycles, 1):.1%}",
            format_bytes(x["hbm_bytes"]),
        )
        for x in totals
    ]
    return aligned([("", title, "Cycles", "Share", "HBM"), *cells])


def refusals(rows: Sequence[Record]) -> list[str]:
    """The commonest reasons why ops were not fused, each with its costliest op."""
    counts = Counter(row["not_fused"] for row in rows if row["not_fused"] and row["calls"])
    ranked = folded_ops(rows)
    lines = ["Not fused with its user"] * bool(counts)
    for reason, count in counts.most_common(_MAX_REASONS):
        op = next(op for op in ranked if any(rows[at]["not_fused"] == reason for at in op["ops"]))
        others = f" and {count - op['count']:,} more" * (count > op["count"])
        text = printable(f"{op['label']}{others}: {reason}")
        lines += textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="    ")
    return lines
