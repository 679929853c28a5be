"""`tpusim fleet goodput`. Each setting of a `Scenario` is one of its options."""

from dataclasses import Field, fields
from inspect import Parameter, signature
from typing import Annotated

from typer import Option

from tpusim.cli.sweep_options import (
    AsJson,
    Jobs,
    Plot,
    Scheduler,
    Sweeps,
    run_and_report,
    swept_space,
)
from tpusim.fleet.faults.scenario import Scenario

_METAVARS = {int: "N", float: "X", str: "FILE"}


def goodput(
    *,
    sweep: Sweeps = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    plot: Plot = None,
    **settings: object,
) -> None:
    """Simulate a long job under faults, and report how much of its time survives.

    Try: tpusim fleet goodput --chips 16384 --step 6
    """
    from tpusim import fleet

    space = swept_space(sweep)
    run_and_report(fleet.goodput, settings, space, jobs, scheduler, as_json, plot)


def _option(setting: Field[object]) -> Parameter:
    kind, choices = setting.metadata["kind"], setting.metadata.get("choices")
    description, default = setting.metadata["help"], setting.default
    if default:
        description += f"  [default: {default:g}]" if kind is float else f"  [default: {default}]"
    option = Option(
        metavar="|".join(choices or [_METAVARS[kind]]), help=description, show_default=False
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


*_own, _ = signature(goodput).parameters.values()
goodput.__signature__ = signature(goodput).replace(  # type: ignore[attr-defined]
    parameters=[*map(_option, fields(Scenario)), *_own]
)
