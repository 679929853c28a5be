"""What a run's summary says of its slice: the chips, the links and the collectives."""

from tpusim.errors import format_bytes
from tpusim.profiler.modules import grouped
from tpusim.report.text import WIDTH, Record, aligned, elided, labelled, printable

_MAX_COLLECTIVES = 8


def slice_facts(run: Record) -> dict[str, str]:
    """By label. There are none unless the run was on a slice."""
    if "topology" not in run:
        return {}
    mesh = ", ".join(f"{printable(name)}={size}" for name, size in run["mesh"].items())
    words = f"{run['topology']}, as the mesh {mesh}"
    if run["chips"] > 1:
        first = min(filter(None, run["chip_cycles"]))
        ending = "" if first == run["cycles"] else f", which ends last (the first, at {first:,})"
        words += (
            f". Rates, traffic and energy are for all {run['chips']:,} chips, and the rest is for "
            f"chip {run['last_chip']}{ending}"
        )
    return {"Slice": words, "Links": _links(run)}


def slice_lines(run: Record) -> list[str]:
    return [line for fact in slice_facts(run).items() for line in labelled(*fact)]


def _links(run: Record) -> str:
    if not (links := run["links"]):
        return "none is used"
    busiest = max(links, key=lambda link: link["utilization"])
    return (
        f"{format_bytes(sum(link['bytes'] for link in links))} over {len(links):,}; the busiest, "
        f"{busiest['link']}, works {busiest['utilization']:.0%} of the time"
    )


def collective_rows(run: Record) -> list[Record]:
    """Totals for each line's collectives of one kind and size, with the longest waits first."""
    keyed = (((x["name"], *x["axes"], x["source"], x["bytes"]), x) for x in run["collectives"])
    rows = [
        {
            "label": f"{own[0]['name']} over {'+'.join(own[0]['axes']) or 'one chip'}"
            + f" ({own[0]['source']})" * bool(own[0]["source"]),
            "bytes": own[0]["bytes"],
            "calls": len(own),
            "cycles": sum(x["end"] - x["start"] for x in own),
            "stall_cycles": sum(x["stall_cycles"] for x in own),
        }
        for own in grouped(keyed).values()
    ]
    return sorted(rows, key=lambda row: (-row["stall_cycles"], -row["cycles"]))


def collectives_table(run: Record) -> list[str]:
    if not run.get("collectives"):
        return []
    rows = collective_rows(run)
    shown, hidden = rows[:_MAX_COLLECTIVES], len(rows[_MAX_COLLECTIVES:])
    cells = [
        ("", format_bytes(x["bytes"]), *(f"{x[n]:,}" for n in ("calls", "cycles", "stall_cycles")))
        for x in shown
    ]
    heading, *figures = aligned([("", "Array", "Calls", "In flight", "Waited"), *cells])
    room, lines = WIDTH - len(heading), []
    for row, line in zip(shown, figures, strict=True):
        name = f"  {elided(row['label'], WIDTH - 2)}"
        lines += [name.ljust(room) + line] if len(name) <= room else [name, " " * room + line]
    return ["Collectives".ljust(room) + heading, *lines, *[f"  and {hidden:,} more"] * bool(hidden)]
