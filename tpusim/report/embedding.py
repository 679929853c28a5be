"""A costed lookup as plain text. It renders the data of `Embedding.to_dict()`."""

import math

import numpy as np

from tpusim.errors import format_bytes
from tpusim.report import text
from tpusim.report.text import Record, labelled, printable, seconds_text, text_bar

HOT = 1.25  # a core with this much of the mean load is a hot spot
_FEW = 8  # rows a tile, below which chance alone would make one

CAUSES = {
    "sort": "sorting the ids",
    "simd": "copying and adding rows",
    "hbm_wait": "waiting for HBM",
    "spmem_wait": "waiting for SPMEM",
    "flush_wait": "waiting to write",
    "barrier": "between phases",
}
BOUNDS = {
    "hbm_bandwidth": "HBM bandwidth. Move fewer bytes: bf16, narrower rows, or hot rows in SPMEM.",
    "hot_channel": "one HBM channel, which holds a much used row. De-duplication under a "
    "sharding, or hot rows in SPMEM, would spare it.",
    "imbalance": "imbalance. Most tiles wait for the few that have the work.",
    "hbm_latency": "HBM latency. Each tile has all the requests in flight that it can, so only "
    "fewer fetches would help: more repeats to de-duplicate, or hot rows in SPMEM.",
    "spmem_latency": "SPMEM latency. The tiles wait for rows that are already on the chip.",
    "flush": "writes. The tiles wait for room to flush rows; fewer bags or rows would help.",
    "simd": "the SIMD units, which take every row a few lanes at a time. Narrower rows would help.",
    "sort": "sorting the ids. Replicated tables need no sort.",
    "barrier": "the barriers between phases. A larger batch, or fewer minibatches, would help.",
}


def embedding_report(run: Record) -> str:
    sections = [
        [text.paragraph(heading(run)), text.paragraph(run["accuracy"])],
        _tables(run),
        _totals(run),
        _loads(run),
        _breakdown(run),
        [*labelled("Bound by", BOUNDS[run["bound"]]), *_hot_spot(run)],
        _alternatives(run),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def heading(run: Record) -> str:
    cores, tiles = np.shape(run["rows_per_tile"])
    work = f"{run['update']} update" if run["update"] else "lookup"
    return (
        f"{work} on {run['chip']}: {cores} SparseCore{'s' * (cores > 1)} of {tiles} tiles, "
        f"{run['options']['sharding']} sharding"
    )


def _aligned(rows: list[list[str]]) -> list[str]:
    return [line.rstrip() for line in text.aligned(rows, name_width=11)]


def _tables(run: Record) -> list[str]:
    rows, notes = [["Source", "Table", "Bags", "Ids", "Max ids", "Max unique"]], []
    for table, *limits in zip(run["tables"], *run["limits_needed"].values(), strict=True):
        shape = f"{table['dtype']}[{table['rows']},{table['width']}]"
        counts = (f"{count:,}" for count in (table["bags"], table["ids"], *limits))
        rows.append([text.shortened(printable(table["name"])), shape, *counts])
        if table["note"]:
            notes += labelled("Note", printable(f"{table['name']}: {table['note']}."))
    return _aligned(rows) + notes


def _totals(run: Record) -> list[str]:
    minibatches, busy = run["minibatches"], run["hbm_utilization"]
    read, written = (format_bytes(run["traffic"][way]) for way in ("hbm_read", "hbm_write"))
    limits = " ".join(f"{name}={max(counts)}" for name, counts in run["limits_needed"].items())
    limits += " would take this batch at once"
    if minibatches > 1:
        limits += f"; under yours it runs as {minibatches} minibatches"
    if run["options"]["sharding"] == "replicated":
        limits = "none apply, since replicated tables have no partitions"
    rates = f"{run['deduplication_rate']:.1%} de-duplicated, {run['spmem_hit_rate']:.1%} SPMEM hits"
    size = f"{format_bytes(run['table_bytes'])}, {'in' if run['fits_hbm'] else 'TOO LARGE for'}"
    return [
        *labelled("Time", f"{seconds_text(run['seconds'])}, {run['cycles']:,} cycles"),
        *labelled("Rows", f"{run['rows_fetched']:,} fetched for {run['ids']:,} ids"),
        *labelled("Spared", rates),
        *labelled("HBM", f"{read} read, {written} written, channels {busy:.0%} busy"),
        *labelled("Tables", f"{size} {format_bytes(run['hbm_bytes'])} of HBM"),
        *labelled("Limits", limits),
    ]


def _loads(run: Record) -> list[str]:
    ids, fetched = np.array(run["ids_per_tile"]), np.array(run["rows_per_tile"])
    loads = {
        "ids a core": ids.sum(axis=1),
        "rows a core": fetched.sum(axis=1),
        "ids a tile": ids,
        "rows a tile": fetched,
        "cycles a channel": np.array(run["cycles_per_channel"]),
    }
    rows = [["Load", "Least", "Mean", "Most", "Imbalance"]]
    for name, load in loads.items():
        figures = (f"{figure:,.0f}" for figure in (load.min(), load.mean(), load.max()))
        rows.append([name, *figures, f"{load.max() / load.mean() if load.any() else 1:.2f}x"])
    return _aligned(rows)


def _breakdown(run: Record) -> list[str]:
    shares = {cause: cycles / run["cycles"] for cause, cycles in run["breakdown"].items() if cycles}
    return [
        f"{cause:13}{text_bar(share, ascii_only=True)} {share:6.1%}  {CAUSES[cause]}"
        for cause, share in shares.items()
    ]


def _hot_spot(run: Record) -> list[str]:
    """The cause and the cure, where one core or tile has far more than its share."""
    fetched, ids = np.array(run["rows_per_tile"]), np.array(run["ids_per_tile"])
    cores, sharding = fetched.sum(axis=1), run["options"]["sharding"]
    if fetched.mean() >= _FEW and run["imbalance"]["core"] >= HOT:
        advice = f"SparseCore {cores.argmax()} fetches {cores.max() / cores.sum():.0%} of the rows."
        strides = [t["stride"] for t in run["tables"] if t["stride"]]
        shared = max((math.gcd(stride, len(cores)) for stride in strides), default=1)
        if sharding == "mod" and shared > 1:
            advice += f" A table's ids all differ by multiples of {shared}, so id % {len(cores)} "
            advice += "misses cores. Shard by hash or by block."
        elif sharding == "block":
            advice += " The ids crowd into its block. Shard by mod or by hash."
        elif sharding == "mod":
            advice += " Shard by hash."
        return labelled("Hot spot", advice)
    if run["bound"] == "imbalance" and ids.mean() >= 1 and ids.max() >= 2 * ids.mean():
        core, tile = np.unravel_index(ids.argmax(), ids.shape)
        advice = f"Tile {tile} of SparseCore {core} has {ids.max() / ids.sum():.1%} of the ids."
        if run["update"]:
            advice += " One tile adds up all the gradients of a row, under any sharding."
        elif not run["options"]["deduplicate"]:
            advice += " De-duplicate them, or keep hot rows in SPMEM."
        else:  # a tile's ids are then not its work
            return []
        return labelled("Hot spot", advice)
    return []


def _alternatives(run: Record) -> list[str]:
    rows, refusals = [["With", "Time", "Speed-up", "Bound by"]], []
    for other in run["alternatives"]:
        if "refused" in other:
            refusals += labelled("Refused", f"{other['change']}: {other['refused']}")
        else:
            time, gain = seconds_text(other["seconds"]), run["cycles"] / max(other["cycles"], 1)
            rows.append([other["change"], time, f"{gain:.2f}x", other["bound"]])
    return _aligned(rows) + refusals if run["alternatives"] else []
