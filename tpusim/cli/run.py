"""`tpusim run`: check the options, then load, run, save and report."""

import re
from dataclasses import dataclass
from pathlib import Path

import tpusim
from tpusim.cli.program_arguments import Job
from tpusim.cli.terminal import rendered, show, show_json, shows_unicode
from tpusim.errors import Error
from tpusim.io.outputs import require_writable, save_outputs
from tpusim.profiler.cycle_window import window_edges
from tpusim.report import PAGE_SUFFIXES, TRACE_SUFFIXES
from tpusim.report.summary import summary

_NEED_VALUES = ("check", "out", "compare_dtypes", "vcd", "animation")
_FOR_ONE_CHIP = ("compare_dtypes", "vcd", "animation")
_SUFFIXES = dict(trace=TRACE_SUFFIXES, html=PAGE_SUFFIXES, vcd=[".vcd"], animation=[".gif"])


@dataclass(frozen=True)
class Request:
    job: Job
    check: bool
    timing_only: bool
    profile: bool
    profile_bundles: bool
    out: Path | None
    as_json: bool
    trace: Path | None
    html: Path | None
    window: str | None
    compare_dtypes: bool
    vcd: Path | None
    animation: Path | None


def run_and_report(request: Request) -> bool:
    """Whether the check, if there is one, passed."""
    for name in _NEED_VALUES:
        if request.timing_only and getattr(request, name):
            problem = f"--{name.replace('_', '-')} needs the values, which --timing-only skips"
            raise Error(f"{problem}; leave one of them out")
    if request.job.run_options.get("topology") is not None:
        for name in (name for name in _FOR_ONE_CHIP if getattr(request, name)):
            raise Error(f"--{name.replace('_', '-')} is for one chip; leave it or --topology out")
    window = _window(request)
    if request.out:
        require_writable(request.out)
    for name, suffixes in _SUFFIXES.items():
        if path := getattr(request, name):
            require_writable(path, suffixes)
    program, arguments, options, originals = request.job.load(
        shapes_only=request.timing_only, keep_originals=request.check or request.compare_dtypes
    )

    check = comparison = None
    with request.job.working("simulating"):
        if request.check:
            validation = tpusim.validate(program, *arguments, originals=originals, **options)
            result, check = validation.result, validation.to_dict()
        else:
            result = tpusim.run(program, *arguments, **options)
        if request.html:  # first, since its window may be refused
            result.save_html(request.html, window)
        if request.compare_dtypes:
            comparison = tpusim.compare_dtypes(program, *(originals or arguments), **options)
        if request.vcd or request.animation:
            if not result.flops:
                raise Error("the program does not use the MXUs; leave out --vcd and --animation")
            recording = tpusim.record_array(tpusim.debug(program, *arguments, **options))
            if request.vcd:
                recording.save_vcd(request.vcd)
            if request.animation:
                recording.save_animation(request.animation)
        if request.out:
            if result.output is None:
                raise Error("the model's weights have no values; load them, or leave out --out")
            save_outputs(request.out, result.output)
        if request.trace:
            result.save_trace(request.trace)

    if request.as_json:
        extras = {"check": check, "profile": result.profile.to_dict() if request.profile else None}
        extras["dtypes"] = comparison.to_dict() if comparison else None
        show_json(result.to_dict() | {key: x for key, x in extras.items() if x is not None})
    else:
        cast = originals is not None
        show(summary(result.to_dict(), check, cast=cast, ascii_only=not shows_unicode()))
        if comparison:
            show(f"\n{comparison}")
        if request.profile:
            from tpusim.report.profile import profile_table  # rich is slow to import

            show(f"\n{rendered(profile_table(result.profile, bundles=request.profile_bundles))}")
    return check is None or bool(check["ok"])


def _window(request: Request) -> tuple[int, int] | None:
    """The numbers may have commas, as they do in the page."""
    if request.window is None:
        return None
    if not request.html:
        raise Error("--window chooses the cycles of the page's slider; add --html FILE")
    if not (
        found := re.fullmatch(r"(-?\d{1,20}):(-?\d{1,20})", re.sub("[,_ ]", "", request.window))
    ):
        raise Error(f"--window is {request.window!r}; give two cycles, as in --window 0:2000")
    return window_edges((int(found[1]), int(found[2])))
