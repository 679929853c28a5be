"""Draws a result: as a trace, a page, a figure or a notebook's card. Each loads when it is used."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tpusim.errors import Error
from tpusim.io.outputs import atomic_write
from tpusim.ir.source_locations import collected_warnings
from tpusim.profiler.advice import Advice
from tpusim.profiler.cycle_window import CycleWindow, checked_window
from tpusim.profiler.roofline import Roofline, make_roofline
from tpusim.profiler.timeline import Timeline
from tpusim.profiler.timeline_builder import make_timeline
from tpusim.report import PAGE_SUFFIXES, TRACE_SUFFIXES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tpusim.runtime.result import Result


def save_trace(result: Result, path: Path) -> None:
    from tpusim.report.perfetto import MAX_SLICES, write_trace

    with atomic_write(path, TRACE_SUFFIXES) as stream:
        write_trace(stream, result.to_dict(), timeline_of(result, MAX_SLICES))


def save_html(result: Result, path: Path, window: tuple[int, int] | None) -> None:
    from tpusim.report.page import MAX_SLICES, write_page

    with atomic_write(path, PAGE_SUFFIXES) as stream:
        cycles = window_of(result, window)
        try:
            advice: tuple[Advice, ...] | Error = result.advice
        except Error as reason:
            advice = reason
        run, timeline = result.to_dict(), timeline_of(result, MAX_SLICES)
        write_page(stream, run, timeline, cycles, roofline_of(result), result.profile, advice)


def plot(result: Result) -> Figure:
    from tpusim.report.plots import MAX_SLICES, plot_run

    return plot_run(result.to_dict(), timeline_of(result, MAX_SLICES), roofline_of(result))


def card(result: Result) -> str:
    from tpusim.report import page

    return page.card(result.to_dict())


def timeline_of(result: Result, max_slices: int) -> Timeline:
    jobs = [(job.start, job.record) for job in result.sparsecore]
    with collected_warnings():  # the run has given them
        return make_timeline(result._runs, result._starts, jobs, result._prefetches, max_slices)


def window_of(result: Result, window: tuple[int, int] | None) -> CycleWindow:
    from tpusim.profiler.default_window import default_window
    from tpusim.profiler.window_builder import make_window

    run = result._runs, result._starts, result.cycles
    with collected_warnings():
        choice = default_window(*run) if window is None else checked_window(window, result.cycles)
        return make_window(*run, result.cores, choice)


def roofline_of(result: Result) -> Roofline | None:
    alu_lanes = result._work["alu_lanes"]
    return make_roofline(result.chip, result.cores, result._timed, result.utilization, alu_lanes)
