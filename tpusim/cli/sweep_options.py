"""What the `pod` and `fleet` commands share: one run or a sweep, its workers, and its reports."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from typer import Option

from tpusim.cli.executors import MAX_JOBS, executor_for
from tpusim.cli.options import AsJson, Plot, Space
from tpusim.cli.terminal import show, show_json, status
from tpusim.errors import Error
from tpusim.report import PICTURE_SUFFIXES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Sweeps = Annotated[
    list[str] | None,
    Option(metavar="NAME=A,B", help="Run each of these values of an option. Repeatable."),
]
Jobs = Annotated[
    int | None, Option(metavar="N", min=1, max=MAX_JOBS, help="Sweep or search in N processes.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Or on this Dask scheduler.")]


class Reportable(Protocol):
    def to_dict(self) -> Mapping[str, object]: ...
    def plot(self) -> "Figure": ...


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    sweep: Sweeps = None
    jobs: Jobs = None
    scheduler: Scheduler = None
    as_json: AsJson = False
    plot: Plot = None

    def run(
        self, call: Callable[..., Reportable], given: Mapping[str, object], space: Space
    ) -> None:
        """Report on one call, or on a sweep of `space`, whose values replace those in `given`."""
        from tpusim.fleet.sweeps import sweep

        if not space and (self.scheduler is not None or self.jobs is not None):
            raise Error(
                "--jobs and --scheduler run a sweep; add --sweep NAME=A,B, or leave them out"
            )
        fixed = {name: value for name, value in given.items() if name not in space}

        def work() -> Reportable:
            with status("simulating"), executor_for(self.scheduler, self.jobs) as executor:
                return sweep(call, space, executor=executor, **fixed) if space else call(**fixed)

        report(work, self.as_json, self.plot)


def with_sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add each field of `SweepOptions` to a command's options. Its first parameter takes them."""
    _, *own = signature(command).parameters.values()
    shared = signature(SweepOptions).parameters

    @wraps(command)
    def wrapper(**given: Any) -> None:
        options = SweepOptions(**{name: given.pop(name) for name in shared})
        command(options, **given)

    wrapper.__signature__ = Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return wrapper


def report(
    work: Callable[[], Reportable], as_json: bool, plot: Path | None, dpi: int = 150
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
