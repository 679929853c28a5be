"""A `Timeline` as the data of the page's script. What repeats is stored once, and numbered."""

import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import numpy as np

from tpusim.profiler.timeline import Timeline
from tpusim.report import style, summary
from tpusim.report.op_tracks import OpKey, named_tracks, op_bars
from tpusim.report.text import Record

_MAX_BARS = 10_000  # on a row of ops, which a long loop may pass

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
                number(str(list(each.step)) if each.step else ""),
                math.ceil(100 * each.busy),
                *((each.size_bytes, each.queued_cycles) if each.size_bytes else ()),
            )
            for each in slices
        ]
        busy = np.round(100 * timeline.busy[track], 1).tolist()
        flags = {"whole": True} if track in timeline.whole else {}
        tracks.append(track._asdict() | {"slices": rows, "busy": busy} | flags)
    ops = op_bars(run, timeline.stages)
    reserved = (x["vmem_bytes"] + summary.resident_bytes(run, "vmem") for x in run["kernels"])
    stages = [
        (number(bar.label), stage.start, stage.sliced_until, stage.end, vmem_bytes)
        for bar, stage, vmem_bytes in zip(ops, timeline.stages, reserved, strict=True)
    ]
    if (each := math.ceil(len(stages) / _MAX_BARS)) > 1:
        groups = (stages[at : at + each] for at in range(0, len(stages), each))
        stages = [(number(""), x[0][1], x[0][1], x[-1][3], max(y[4] for y in x)) for x in groups]
    rates = timeline.hbm_bytes / np.diff(timeline.edges) * run["clock_hz"] / 1e9
    return {
        "cycles": run["cycles"],
        "clockHz": run["clock_hz"],
        "cores": run["cores"],
        "binCycles": int(timeline.edges[1]),
        "colours": style.COLOURS,
        "tracks": [*_op_rows(run, timeline, number), *tracks],
        "stages": stages,
        "hbmGBps": np.round(rates, 1).tolist(),
        "inFlightBytes": np.round(timeline.in_flight_bytes).astype(int).tolist(),
        "texts": number.items,
    }


def _op_rows(run: Record, timeline: Timeline, number: Numbering[str]) -> Iterator[object]:
    key = OpKey(run)
    for name, bars in named_tracks(run, timeline.stages).items():
        if len(bars) <= _MAX_BARS:
            rows = [
                (x.start, x.end - x.start, *map(number, (key.colour(x.op), *key.names(x))))
                for x in bars
            ]
            yield {"group": "Program", "name": name, "bars": rows}
