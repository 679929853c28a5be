"""A `Timeline` as the data of the page's script. What repeats is stored once, and numbered."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from tpusim.profiler.timeline import Timeline
from tpusim.report import style, summary
from tpusim.report.text import Record

_Item = TypeVar("_Item", bound=Hashable)


class Numbering(Generic[_Item]):
    """Gives each distinct item its place in `items`."""

    def __init__(self) -> None:
        self._places: dict[_Item, int] = {}

    def __call__(self, item: _Item) -> int:
        return self._places.setdefault(item, len(self._places))

    @property
    def items(self) -> list[_Item]:
        return list(self._places)


def timeline_data(run: Record, timeline: Timeline) -> dict[str, object]:
    number, tracks = Numbering[str](), []
    for track, slices in timeline.slices.items():
        rows = [
            (
                *(each.start, each.end - each.start, number(each.name), number(each.source)),
                number("" if each.step is None else str(list(each.step))),
                math.ceil(100 * each.busy),
                *((each.size_bytes, each.queued_cycles) if each.size_bytes else ()),
            )
            for each in slices
        ]
        busy = np.round(100 * timeline.busy[track], 1).tolist()
        tracks.append(track._asdict() | {"slices": rows, "busy": busy})
    reserved = (x["vmem_bytes"] + summary.resident_bytes(run, "vmem") for x in run["kernels"])
    stages = [
        (number(stage.name), stage.start, stage.sliced_until, stage.end, vmem_bytes)
        for stage, vmem_bytes in zip(timeline.stages, reserved, strict=True)
    ]
    rates = timeline.hbm_bytes / np.diff(timeline.edges) * run["clock_hz"] / 1e9
    return {
        "cycles": run["cycles"],
        "clockHz": run["clock_hz"],
        "cores": run["cores"],
        "binCycles": int(timeline.edges[1]),
        "colours": style.COLOURS,
        "tracks": tracks,
        "stages": stages,
        "hbmGBps": np.round(rates, 1).tolist(),
        "inFlightBytes": np.round(timeline.in_flight_bytes).astype(int).tolist(),
        "texts": number.items,
    }
