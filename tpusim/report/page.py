"""A run as one self-contained HTML page, and as a card for a notebook.

The templates escape all that they are given, and the page's script sets text and never markup.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import BinaryIO

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tpusim.errors import Error, format_bytes
from tpusim.profiler.advice import LEAST_SPEEDUP, Advice
from tpusim.profiler.line_profile import Profile
from tpusim.profiler.roofline import Roofline
from tpusim.profiler.timeline import Timeline
from tpusim.report import style, summary
from tpusim.report.fused_graph import graph_svg, members_text
from tpusim.report.text import Record

MAX_SLICES = 30_000
MAX_ROWS = 200  # of a table

_ROOF_BOX = (58, 14, 490, 226)  # left, top, right, bottom, in the picture's own units


def write_page(
    stream: BinaryIO,
    run: Record,
    timeline: Timeline,
    roofline: Roofline | None,
    profile: Profile,
    advice: Sequence[Advice] | Error,
) -> None:
    """In place of the advice, an error says why there is none."""
    lines = sorted(profile.lines, key=lambda line: -line.cycles - line.stalls)
    fullest = max(timeline.stages, key=lambda stage: sum(size for *_, size in stage.buffers))
    template = _templates().get_template("page.html")
    page = template.render(
        run=run,
        data=_script_data(run, timeline),
        omission=timeline.omission,
        roofline=roofline,
        roof=roofline and _roof_geometry(roofline),
        lines=lines,
        fullest=fullest,
        picture=graph_svg(run["ops"]) if summary.is_graph(run) else "",
        advice=() if isinstance(advice, Error) else advice,
        no_advice=str(advice) if isinstance(advice, Error) else "",
    )
    stream.write(page.encode("utf-8", "backslashreplace"))


def card(run: Record) -> str:
    """It has no script, so it shows in a notebook that is not trusted too."""
    return _templates().get_template("card.html").render(run=run)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("tpusim.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(
        style=style, summary=summary, max_rows=MAX_ROWS, least_speedup=LEAST_SPEEDUP
    )
    templates.filters.update(
        bytes=format_bytes,
        count="{:,}".format,
        percent="{:.1%}".format,
        members=members_text,
        joules=style.energy_text,
        sentence=lambda text: text[:1].upper() + text[1:],
    )
    return templates


def _script_data(run: Record, timeline: Timeline) -> dict[str, object]:
    texts: dict[str, int] = {}

    def number(text: str) -> int:
        return texts.setdefault(text, len(texts))

    tracks = []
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
        "texts": list(texts),
    }


def _roof_geometry(roofline: Roofline) -> dict[str, object]:
    """Points and ticks on logarithmic axes."""
    left, top, right, bottom = _ROOF_BOX
    low, high = roofline.span
    slowest, fastest = min(roofline.roof(low), roofline.rate / 3), roofline.peak * 2

    def x(intensity: float) -> float:
        return round(left + (right - left) * math.log(intensity / low, high / low), 1)

    def y(rate: float) -> float:
        return round(bottom - (bottom - top) * math.log(rate / slowest, fastest / slowest), 1)

    def ticks(least: float, most: float) -> list[float]:
        powers = range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 1)
        digits = (1, 2, 5) if most < 1000 * least else (1,)
        rounded = [digit * 10.0**power for power in powers for digit in digits]
        return [tick for tick in rounded if least <= tick <= most]

    return {
        "box": _ROOF_BOX,
        "start": (x(low), y(roofline.roof(low))),
        "ridge": (x(roofline.ridge), y(roofline.peak)),
        "run": (x(roofline.intensity), y(roofline.rate)),
        "x_ticks": [(x(tick), f"{tick:g}") for tick in ticks(low, high)],
        "y_ticks": [(y(tick), f"{tick / 1e12:g}") for tick in ticks(slowest, fastest)],
    }
