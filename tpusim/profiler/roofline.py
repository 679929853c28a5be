"""The roofline model of a run and of its ops: FLOPs a byte and a second, against the peaks."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpusim.chips import Chip
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.profiler.energy import count_work
from tpusim.profiler.timeline_builder import Runs


class Point(NamedTuple):
    """One op. If it only moves data, its intensity and its rate are 0."""

    op: int  # its place in the run's `ops`
    unit: str
    intensity: float  # infinite if its arrays stay on the chip
    rate: float


@dataclass(frozen=True)
class Roofline:
    unit: str  # "FLOP" for the MXUs' work, or "op" for a lane of a VPU instruction
    intensity: float  # units for each byte of HBM traffic
    rate: float  # units a second
    peak: float
    bandwidth: float  # bytes a second, as published
    vpu_peak: float
    points: tuple[Point, ...]  # none if the run is one op

    @property
    def ridge(self) -> float:
        """The intensity at which the two roofs meet."""
        return self.peak / self.bandwidth

    @property
    def span(self) -> tuple[float, float]:
        """Intensities that frame the run, the ridge and the ops."""
        own = [point.intensity for point in self.points if 0 < point.intensity < math.inf]
        whole = self.intensity, self.ridge
        return min(min(whole) / 10, min(own, default=math.inf) / 2), max(
            max(whole) * 10, max(own, default=0) * 2
        )

    def roof(self, intensity: float) -> float:
        return min(self.peak, intensity * self.bandwidth)


def make_roofline(chip: Chip, run: Mapping[str, Any], runs: Runs) -> Roofline | None:
    """The MXUs' roofline or, where they do nothing, the VPU's. A plain copy has none.

    `run` is the result's JSON.
    """
    rows, cores, seconds = run["ops"], run["cores"], run["seconds"]
    lanes = Counter[int]()  # of the ops with no dot
    for kernel, (replay, record) in zip(run["kernels"], runs, strict=True):
        if not rows[kernel["op"]]["flops"]:
            lanes[kernel["op"]] += count_work([(replay.program, record)])["alu_lanes"]
    hbm_bytes = run["traffic"]["hbm_read"] + run["traffic"]["hbm_write"]
    if not hbm_bytes or not (work := run["flops"] or lanes.total()):
        return None
    bandwidth = chip.hbm_bandwidth * (1 if chip.cores_share_hbm else cores / chip.cores)
    vpu_peak = cores * chip.vector_slots * SUBLANES * LANES * chip.clock_hz
    points = [_point(at, row, lanes[at], chip) for at, row in enumerate(rows) if row["calls"]]
    rate, unit, peak = work / seconds, "op", vpu_peak
    if run["flops"]:  # utilization already weighs each dot by its dtype's peak
        unit, peak = "FLOP", rate / run["utilization"]
    own = tuple(points) if len(points) > 1 else ()
    return Roofline(unit, work / hbm_bytes, rate, peak, bandwidth, vpu_peak, own)


def _point(op: int, row: Mapping[str, Any], lanes: int, chip: Chip) -> Point:
    work = row["flops"] or lanes
    intensity = work / row["hbm_bytes"] if row["hbm_bytes"] else math.inf if work else 0
    rate = work * chip.clock_hz / max(row["cycles"], 1)
    return Point(op, "FLOP" if row["flops"] else "op", intensity, rate)
