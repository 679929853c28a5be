"""Lays a roofline out on logarithmic axes, for the page and the figure to draw alike."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tpusim.errors import format_bytes
from tpusim.profiler.roofline import Point, Roofline
from tpusim.report.op_tracks import OpKey
from tpusim.report.style import rate_text
from tpusim.report.text import Record

_MAX_MARKS = 2000
_LANE = 0.09  # of each axis, beyond its scale, for the ops that have no place on it
_LABEL_ROOM = 0.035, 0.06  # of the width and the height, that a number takes

Place = tuple[float, float]  # from 0 to 1, rightwards and upwards


class Mark(NamedTuple):
    x: float
    y: float
    is_dot: bool  # whether the op uses the MXUs
    colour: str
    size: float  # 1 for the costliest
    text: str
    group: str  # its label, with repeated layers folded


class RooflinePicture:
    """Ops with no HBM traffic go in a lane at the right, and those with no arithmetic below."""

    def __init__(self, roofline: Roofline, run: Record) -> None:
        self._roofline, self._run, self._key = roofline, run, OpKey(run)
        points = sorted(roofline.points, key=lambda point: -self._key.ranks[point.op])
        self._points, (self._low, self._high) = points[-_MAX_MARKS:], roofline.span
        rates = [point.rate / 1.5 for point in self._points if point.rate]
        self._slowest = min(roofline.roof(self._low), roofline.rate / 3, *rates)
        self._fastest = max(roofline.peak * 2, 0, *(point.rate * 1.3 for point in self._points))
        self.right = 1 - _LANE * any(point.intensity == math.inf for point in self._points)
        self.bottom = _LANE * any(not point.rate for point in self._points)

        self.start = self._place(self._low, roofline.roof(self._low))
        self.ridge = self._place(roofline.ridge, roofline.peak)
        self.whole = self._place(roofline.intensity, roofline.rate)
        self.vpu_ridge = None  # where a second roof begins, if ops are under it
        if roofline.unit == "FLOP" and any(x.unit == "op" and x.rate for x in self._points):
            ridge = max(roofline.vpu_peak / roofline.bandwidth, self._low)
            self.vpu_ridge = self._place(ridge, max(roofline.vpu_peak, self._slowest))
        self.x_ticks = [(self._x(x), f"{x:g}") for x in _ticks(self._low, self._high)]
        self.x_ticks += [(1 - _LANE / 2, "no HBM")] * (self.right < 1)
        self.y_ticks = [(self._y(y), f"{y / 1e12:g}") for y in _ticks(self._slowest, self._fastest)]
        self.y_ticks += [(_LANE / 2, "copies")] * (self.bottom > 0)
        self.marks = list(map(self._mark, self._points))  # the costliest last, and so on top

    def numbers(self) -> Iterator[tuple[Place, Place, str, str]]:
        """For each numbered op: its point, a free place near that, its number and its colour."""
        marks = {point.op: mark for point, mark in zip(self._points, self.marks, strict=True)}
        own = {op: marks[op] for each in self._key.marked if (op := each["ops"][-1]) in marks}
        (wide, tall), taken = _LABEL_ROOM, [self.whole, *{mark[:2] for mark in self.marks}]
        steps = [(a, b) for a in range(-3, 4) for b in range(-3, 4) if a or b]
        steps.sort(key=lambda step: (math.hypot(*step), step[1], -step[0]))
        for op, mark in own.items():
            near = [(mark.x + a * wide, mark.y + b * tall) for a, b in steps]
            near = [(x, y) for x, y in near if 0.02 < x < 0.99 and 0.02 < y < 0.98]
            near.sort(key=lambda place: abs(place[1] - self.ridge[1]) < tall / 2)  # on the roof
            free = (
                (x, y)
                for x, y in near
                if all(abs(x - u) > 0.9 * wide or abs(y - v) > 0.9 * tall for u, v in taken)
            )
            taken.append(next(free, near[0]))
            yield mark[:2], taken[-1], self._key.number(op), mark.colour

    def _x(self, intensity: float) -> float:
        return self.right * math.log(intensity / self._low, self._high / self._low)

    def _y(self, rate: float) -> float:
        share = math.log(rate / self._slowest, self._fastest / self._slowest)
        return self.bottom + (1 - self.bottom) * share

    def _place(self, intensity: float, rate: float) -> Place:
        return 1 - _LANE / 2 if intensity == math.inf else self._x(intensity), self._y(rate)

    def _mark(self, point: Point) -> Mark:
        row, folded = self._run["ops"][point.op], self._key.folded
        if point.rate:
            place = self._place(point.intensity, point.rate)
            each = f"{point.intensity:.3g} {point.unit}s a byte"
            work = f"{rate_text(point.rate, point.unit)}, {each if row['hbm_bytes'] else 'no HBM'}"
        else:  # in the order in which they ran
            place = (point.op + 0.5) / len(self._run["ops"]) * self.right, _LANE / 2
            work = f"no arithmetic, {format_bytes(row['hbm_bytes'])} of HBM traffic"
        cost = f"{row['cycles']:,} cycles, {row['cycles'] / self._run['cycles']:.1%} of the run"
        group = folded[self._key.ranks[point.op]]
        size = math.sqrt(group["cycles"] / max(folded[0]["cycles"], 1))
        text = f"{row['label']}\n{work}\n{cost}"
        return Mark(
            *place, point.unit == "FLOP", self._key.colour(point.op), size, text, group["label"]
        )


def _ticks(least: float, most: float) -> list[float]:
    powers = range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 1)
    digits = (1, 2, 5) if most < 50 * least else (1, 3) if most < 1000 * least else (1,)
    rounded = [digit * 10.0**power for power in powers for digit in digits]
    return [tick for tick in rounded if least <= tick <= most]
