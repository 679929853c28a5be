"""`tpusim fleet`: goodput under faults, and placement, whose policies may be the user's own."""

from contextlib import ExitStack
from dataclasses import Field, fields
from inspect import Parameter, Signature, signature
from typing import Annotated

from typer import Argument, Option, Typer

from tpusim.cli.options import swept_space
from tpusim.cli.program_loader import find_program, locating_errors
from tpusim.cli.sweep_options import SweepOptions, with_sweep_options
from tpusim.errors import Error
from tpusim.fleet.faults.scenario import Scenario

app = Typer(rich_markup_mode=None, help="Many jobs: goodput under faults, and placement.")

_METAVARS = {int: "N", float: "X", str: "FILE"}


def goodput(options: SweepOptions, **settings: object) -> None:
    """Simulate a long job under faults, and report how much of its time survives.

    Try: tpusim fleet goodput --chips 16384 --step 6
    """
    from tpusim import fleet

    options.run(fleet.goodput, settings, swept_space(options.sweep))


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


# Each setting of a `Scenario` is an option, in place of `**settings`.
goodput.__signature__ = Signature(  # type: ignore[attr-defined]
    [signature(goodput).parameters["options"], *map(_option, fields(Scenario))]
)
app.command()(with_sweep_options(goodput))


@app.command()
@with_sweep_options
def place(
    options: SweepOptions,
    nodes: Annotated[
        str | None, Argument(metavar="NODES", help="A table with a row for each node.")
    ] = None,
    trace: Annotated[
        str | None, Argument(metavar="JOBS", help="A table with a row for each job.")
    ] = None,
    policy: Annotated[
        str,
        Option(
            metavar="A,B",
            help="random, first_fit, best_fit, dot_product, fgd, ragp, ragp_io or "
            "file.py:function. Several, or all, are compared.",
        ),
    ] = "best_fit",
    fill: Annotated[
        float | None,
        Option(metavar="X", help="Resample the jobs to X times the accelerators; none leaves."),
    ] = None,
    speedup: Annotated[float, Option(metavar="X", help="Jobs arrive X times as fast.")] = 1,
    reserve_io: Annotated[
        bool | None,
        Option(
            "--reserve-io/--share-io",
            help="Whether a job waits for its I/O. By default, only under ragp_io.",
        ),
    ] = None,
    dollars_per_hour: Annotated[
        float, Option(metavar="X", help="The price of an accelerator.")
    ] = 3,
    seed: Annotated[int, Option(metavar="N", min=0, help="Seeds the load and the ties.")] = 0,
) -> None:
    """Place jobs on a cluster, and report what is left stranded.

    With no files, the cluster and an I/O-heavy load are made up from the seed.
    """
    from tpusim.fleet import placement
    from tpusim.fleet.placement.policies import NAMES, policy_name

    space = swept_space(options.sweep)
    if nodes is not None and trace is None and "jobs" not in space:
        raise Error(f"{nodes} is taken for the nodes; name the file of jobs after it")
    given = space.get("policy") or swept_space([f"policy={policy}"])["policy"]
    specs = [spec for each in map(str, given) for spec in (NAMES if each == "all" else [each])]
    with ExitStack() as stack:
        policies: list[object] = []
        for spec in specs:
            if ".py" in spec:
                stack.enter_context(locating_errors(spec))
            policies.append(find_program(spec) if ".py" in spec else policy_name(spec))
        if len(policies) > 1 or "policy" in space:
            space["policy"] = policies
        settings = {
            "nodes": nodes,
            "jobs": trace,
            "policy": policies[0],
            "fill": fill,
            "speedup": speedup,
            "reserve_io": reserve_io,
            "dollars_per_hour": dollars_per_hour,
            "seed": seed,
        }
        options.run(placement.place, settings, space)
