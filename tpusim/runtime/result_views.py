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
from tpusim.profiler.whole_tracks import Tracks, with_tracks
from tpusim.report import PAGE_SUFFIXES, TRACE_SUFFIXES
from tpusim.runtime.drawable import Drawable
from tpusim.runtime.slices import slice_views

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_trace(result: Drawable, path: Path) -> None:
    from tpusim.report.perfetto import MAX_SLICES, trace_tracks, write_trace

    omissions = [""]

    def one_chip(own: Drawable, max_slices: int) -> Tracks:
        timeline = timeline_of(own, max_slices)
        omissions.append(timeline.omission)
        return trace_tracks(own.to_dict(), timeline)

    with atomic_write(path, TRACE_SUFFIXES) as stream:
        if result._slice:
            tracks = slice_views.trace_tracks(result._slice, one_chip, MAX_SLICES)
        else:
            tracks = one_chip(result, MAX_SLICES)
        write_trace(stream, result.to_dict(), tracks, max(omissions))


def save_html(result: Drawable, path: Path, window: tuple[int, int] | None) -> None:
    from tpusim.report.page import MAX_SLICES, write_page

    with atomic_write(path, PAGE_SUFFIXES) as stream:
        cycles = window_of(result, window)
        try:
            advice: tuple[Advice, ...] | Error = result.advice
        except Error as reason:
            advice = reason
        run, timeline = result.to_dict(), timeline_of(result, MAX_SLICES)
        write_page(stream, run, timeline, cycles, roofline_of(result), result.profile, advice)


def plot(result: Drawable) -> Figure:
    from tpusim.report.plots import MAX_SLICES, plot_run

    return plot_run(result.to_dict(), timeline_of(result, MAX_SLICES), roofline_of(result))


def card(result: Drawable) -> str:
    from tpusim.report import page

    return page.card(result.to_dict())


def timeline_of(result: Drawable, max_slices: int) -> Timeline:
    """On a slice it is the last chip's, with an overview of the others and of the links."""
    if record := result._slice:
        own = timeline_of(record.results[record.last_chip], max_slices * 3 // 4)
        return with_tracks(own, slice_views.overview_tracks(record, max_slices // 4))
    jobs = [(job.start, job.record) for job in result.sparsecore]
    with collected_warnings():  # the run has given them
        return make_timeline(
            result._runs, result._starts, jobs, result._prefetches, max_slices, result.collectives
        )


def window_of(result: Drawable, window: tuple[int, int] | None) -> CycleWindow:
    from tpusim.profiler.default_window import default_window
    from tpusim.profiler.window_builder import make_window

    run = result._runs, result._starts, result.cycles
    with collected_warnings():
        choice = default_window(*run) if window is None else checked_window(window, result.cycles)
        return make_window(*run, result.cores, choice, result.collectives)


def roofline_of(result: Drawable) -> Roofline | None:
    """Of one chip."""
    if record := result._slice:
        return roofline_of(record.results[record.last_chip])
    return make_roofline(result.chip, result.to_dict(), result._runs)
