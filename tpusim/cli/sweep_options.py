"""What the `pod` and `fleet` commands share: one run or a sweep, its workers, and its reports."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Protocol

from typer import Option

from tpusim.cli.executors import MAX_JOBS, executor_for
from tpusim.cli.list_options import parse_spaces
from tpusim.cli.terminal import show, show_json, status
from tpusim.errors import Error
from tpusim.report import PICTURE_SUFFIXES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Sweeps = Annotated[
    list[str] | None,
    Option(
        "--sweep", metavar="NAME=A,B", help="Run each of these values of an option. Repeatable."
    ),
]
Jobs = Annotated[
    int | None,
    Option("--jobs", metavar="N", min=1, max=MAX_JOBS, help="Sweep or search in N processes."),
]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Or on this Dask scheduler.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a plot: .png or .svg.")]


class Reportable(Protocol):
    def to_dict(self) -> Mapping[str, object]: ...
    def plot(self) -> "Figure": ...


def swept_space(texts: list[str] | None) -> dict[str, list[object]]:
    """The values of each `--sweep`, by keyword. A name may be spelled as its option is."""
    named = (text.partition("=") for text in texts or [])
    return parse_spaces(
        "--sweep", [name.lstrip("-").replace("-", "_") + sign + rest for name, sign, rest in named]
    )


def run_and_report(
    function: Callable[..., Reportable],
    settings: Mapping[str, object],
    space: dict[str, list[object]],
    jobs: int | None,
    scheduler: str | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Call `function` once, or over `space`, whose values take the place of those in `settings`."""
    from tpusim.fleet.sweeps import sweep

    if not space and (scheduler is not None or jobs is not None):
        raise Error("--jobs and --scheduler run a sweep; add --sweep NAME=A,B, or leave them out")
    fixed = {name: value for name, value in settings.items() if name not in space}

    def work() -> Reportable:
        with status("simulating"), executor_for(scheduler, jobs) as executor:
            return (
                sweep(function, space, executor=executor, **fixed) if space else function(**fixed)
            )

    report(work, as_json=as_json, plot=plot)


def report(
    work: Callable[[], Reportable], *, as_json: bool, plot: Path | None, dpi: int = 150
) -> None:
    from tpusim.io.outputs import atomic_write, require_writable

    if plot:
        require_writable(plot, PICTURE_SUFFIXES)
    with redirect_stdout(sys.stderr):
        found = work()
    if plot:
        with atomic_write(plot, PICTURE_SUFFIXES) as file:
            found.plot().savefig(file, format=plot.suffix[1:].lower(), dpi=dpi)
    if as_json:
        show_json(found.to_dict())
    else:
        show(repr(found))
