"""`tpusim fleet place`: its options, and policies that come from the user's files."""

from contextlib import ExitStack
from typing import Annotated

from typer import Argument, Option

from tpusim.cli.program_loader import find_program, locating_errors
from tpusim.cli.sweep_options import (
    AsJson,
    Jobs,
    Plot,
    Scheduler,
    Sweeps,
    run_and_report,
    swept_space,
)
from tpusim.errors import Error


def place(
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
    sweeps: Sweeps = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Place jobs on a cluster, and report what is left stranded.

    With no files, the cluster and an I/O-heavy load are made up from the seed.
    """
    from tpusim.fleet import placement
    from tpusim.fleet.placement.policies import NAMES, policy_name

    space = swept_space(sweeps)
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
        run_and_report(placement.place, settings, space, jobs, scheduler, as_json, plot)
