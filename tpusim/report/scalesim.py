"""A SCALE-Sim topology's run as plain text: a row for each layer, the totals, and the conventions.

It renders the data of `TopologyResult.to_dict()`.
"""

from collections.abc import Callable
from typing import Any

from tpusim.errors import format_bytes
from tpusim.report.text import Record, aligned, paragraph, printable, seconds_text, shortened

_COUNT, _SHARE = "{:,}".format, "{:.1%}".format

# The columns after the name. One appears if the layers have its figure.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "m": ("M", str),
    "n": ("N", str),
    "k": ("K", str),
    "products": ("Products", _COUNT),
    "tiles": ("Tiles", _COUNT),
    "mapping_efficiency": ("Mapped", _SHARE),
    "utilization": ("Util.", _SHARE),
    "cycles": ("Cycles", _COUNT),
    "drain_cycles": ("Drain", _COUNT),
    "scalesim_cycles": ("SCALE-Sim", _COUNT),
    "seconds": ("Time", seconds_text),
    "hbm_bytes": ("HBM", format_bytes),
    "bound": ("Bound by", str),
}
_STATIONARY = {"ws": "weight", "is": "input", "os": "output"}
_ONE_TILE = "One tile of each layer is stepped, and multiplied by the tiles."
_CHIP_CONVENTION = "Each layer is a program of its own, from HBM to HBM, timed from its shapes."


def topology_report(run: Record) -> str:
    is_bare = "dataflow" in run
    remarks = [_array_convention(run), _ONE_TILE] if is_bare else [_CHIP_CONVENTION]
    if any(layer["kind"] == "depthwise" for layer in run["layers"]):
        remarks.append("DP in a name means depthwise: one product for each channel.")
    remarks += run["notes"]
    heading = [_array_heading(run)] if is_bare else [_chip_heading(run), run["accuracy"]]
    return "\n".join([*map(paragraph, heading), "", *_table(run), "", *map(paragraph, remarks)])


def _array_heading(run: Record) -> str:
    return (
        f"{run['topology']} on {run['chip']}: {run['rows']}x{run['cols']} PEs, "
        f"{_STATIONARY[run['dataflow']]}-stationary, no overlap, no memory stalls"
    )


def _chip_heading(run: Record) -> str:
    return (
        f"{run['topology']} on {run['chip']}: {run['cores']} core{'s' * (run['cores'] > 1)} at "
        f"{run['clock_hz'] / 1e9:g} GHz, {run['dtype']}, {run['precision']} precision"
    )


def _array_convention(run: Record) -> str:
    drains = run["dataflow"] == "os"
    return (
        f"SCALE-Sim = Cycles{' - Drain' * drains} - 1 for each product: its stall-free compute "
        f"cycles. It reports the index of the last cycle{', and drains for free' * drains}."
    )


def _table(run: Record) -> list[str]:
    layers = run["layers"]
    trivial = {"products": 1, "drain_cycles": 0}  # a column of nothing else is left out
    shown = [key for key in _COLUMNS if {x.get(key) for x in layers} - {None, trivial.get(key)}]

    def cells(name: str, figures: Record) -> list[str]:
        return [name, *(_COLUMNS[key][1](figures[key]) if key in figures else "" for key in shown)]

    rows = [
        ["Layer", *(_COLUMNS[key][0] for key in shown)],
        *(cells(shortened(printable(layer["name"])), layer) for layer in layers),
        cells("Total", run),
    ]
    lines = aligned(rows, name_width=0)
    rule = "-" * len(lines[0])
    return [lines[0], rule, *lines[1:-1], rule, lines[-1].rstrip()]
