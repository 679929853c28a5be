"""A placement's figures as text, as a row of a sweep, and as a plot."""

from typing import TYPE_CHECKING

import numpy as np

from tpusim.report.style import COLOURS
from tpusim.report.text import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LIGHT_LOAD = 0.1
_LEAST_SHOWN = 0.05  # accelerators: a cause that would print as 0.0 is left to the JSON
_UNITS = (("days", 2 * 86400, 86400), ("h", 2 * 3600, 3600), ("min", 120, 60), ("s", 0, 1))
_LABELS = {"cpu": "CPU", "ram": "RAM", "hbm": "HBM", "io_cpu": "I/O CPU"}


def text(run: Record) -> str:
    count, settings = run["accelerators"], run["settings"]
    stranded = sum(run["stranded_accelerators"].values())
    others = [
        f"{_LABELS.get(name, name)} {share:.0%}"
        for name, share in run["allocation_by_resource"].items()
        if name != "accelerators"
    ]
    rows = [("Allocated", _part(run["allocation"] * count, count))]
    rows += [("Stranded", _part(stranded, count) + "  idle while jobs wait")]
    rows += [(f"  {cause}", _part(amount, count)) for cause, amount in _causes(run)]
    cost = f"${run['waste_dollars_per_year']:,.0f} a year"
    if (span := run["makespan_seconds"]) is not None:
        rows += [("Stalled", _part(run["stalled_accelerators"], count) + "  held, waiting for I/O")]
        cost = f"${run['waste_dollars']:,.0f} in this run, or {cost}"
    rows += [("Waste", f"{cost}, at ${settings['dollars_per_hour']:g} an accelerator-hour")]
    rows += [("Also allocated", ", ".join(others))] if others else []
    for name, key in ("Waiting", "waiting_seconds"), ("Completion", "completion_seconds"):
        if run[key]:
            rows += [(name, ", ".join(f"{what} {_time(x)}" for what, x in run[key].items()))]
    if run["stretch"]:
        rows += [("Stretch", ", ".join(f"{what} {x:.2f}x" for what, x in run["stretch"].items()))]
    if run["unplaced_jobs"]:
        oversized = f" ({run['oversized_jobs']:,} would fit no node even if it were empty)"
        unplaced = f"{run['unplaced_jobs']:,}{oversized * bool(run['oversized_jobs'])}"
        rows += [("Jobs not placed", unplaced)]

    width = max(len(name) for name, _ in rows)
    when = "At the end, as no job leaves:" if span is None else f"Means over {_time(span)}:"
    lines = [_title(run), when, *(f"  {name:{width}}  {value}" for name, value in rows)]
    if run["allocation"] < _LIGHT_LOAD and not run["unplaced_jobs"]:
        lines += ["The load is too light to tell policies apart. To fill the nodes, try fill 1.3."]
    return "\n".join(lines + run["notes"])


def headline(run: Record) -> dict[str, float]:
    """The first is what a sweep plots. Where jobs leave, a stalled one raises the allocation."""
    figures = {}
    if run["waiting_seconds"]:
        figures["completion_s"] = run["completion_seconds"]["mean"]
        figures["waiting_s"] = run["waiting_seconds"]["mean"]
    figures["allocation"] = run["allocation"]
    figures["stranded"] = sum(run["stranded_accelerators"].values()) / run["accelerators"]
    if run["waiting_seconds"]:
        figures["stalled"] = run["stalled_accelerators"] / run["accelerators"]
    return figures | {"unplaced": run["unplaced_jobs"], "waste_$/yr": run["waste_dollars_per_year"]}


def figure(run: Record) -> "Figure":
    from tpusim.report.plots import draw_bars, titled_figure  # matplotlib is slow to import

    whole = titled_figure(_title(run), 4.6)
    panels = whole.subplot_mosaic("UW;QW", height_ratios=(2.2, 1), width_ratios=(2, 1))
    usage, queue, wasted = (panels[key] for key in "UQW")
    line, percent = run["timeline"], 100 / run["accelerators"]
    if "seconds" in line:
        unit, size = _unit(run["makespan_seconds"])
        x, label = np.array(line["seconds"]) / size, f"Time ({unit})"
    else:
        x, label = np.array(line["accelerators_asked"]) * percent, "Accelerators asked for (%)"
    parts = {"allocated": COLOURS["compute"], "stranded": COLOURS["idle"]}
    shares = [np.array(line[name]) * percent for name in parts]
    usage.stackplot(x, *shares, labels=list(parts), colors=list(parts.values()), alpha=0.85)
    usage.set(
        ylabel="Accelerators (%)", ylim=(0, 100 if run["allocation"] >= _LIGHT_LOAD else None)
    )
    usage.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    usage.margins(x=0)
    queue.sharex(usage)
    queue.fill_between(x, line["waiting_jobs"], color=COLOURS["step"])
    queue.set(xlabel=label, ylabel="Jobs waiting", ylim=(0, 1.1 * max(1, *line["waiting_jobs"])))
    queue.margins(x=0)

    waste = [(cause, amount, COLOURS["idle"]) for cause, amount in _causes(run)]
    waste += [("stalled on I/O", run["stalled_accelerators"], COLOURS["communication"])]
    draw_bars(wasted, "Accelerators wasted", [(*row, f"{row[1]:,.1f}") for row in waste])
    wasted.set_xlabel(f"${run['waste_dollars_per_year']:,.0f} a year", parse_math=False)
    if not any(amount for _, amount, _ in waste):
        wasted.set_yticks([])
        wasted.text(0.5, 0.5, "none", ha="center", transform=wasted.transAxes)
    return whole


def _title(run: Record) -> str:
    settings = run["settings"]
    policy = settings["policy"] + ", reserving I/O" * settings["reserve_io"]
    jobs = f"{run['jobs']:,} {'made-up I/O-heavy ' * settings['made_up_load']}jobs"
    return f"{policy}: {jobs} on {run['nodes']:,} nodes with {run['accelerators']:,} accelerators"


def _causes(run: Record) -> list[tuple[str, float]]:
    """Those that strand any, the largest first."""
    words = {"accelerators": "in fragments", "model": "wrong model", "policy": "by the policy"}
    ranked = sorted(run["stranded_accelerators"].items(), key=lambda item: -item[1])
    return [
        (words.get(cause) or f"for {_LABELS.get(cause, cause)}", amount)
        for cause, amount in ranked
        if amount >= _LEAST_SHOWN
    ]


def _part(amount: float, count: int) -> str:
    return f"{amount / count:7.2%}  {amount:{len(f'{count:,.1f}')},.1f}"


def _unit(seconds: float) -> tuple[str, int]:
    return next((unit, size) for unit, least, size in _UNITS if seconds >= least)


def _time(seconds: float) -> str:
    unit, size = _unit(seconds)
    return f"{seconds / size:,.1f} {unit}"
