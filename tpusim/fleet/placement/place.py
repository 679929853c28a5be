"""`place`: check the settings, gather the nodes and jobs, and run them under a policy."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from tpusim.errors import Error
from tpusim.fleet.placement.cluster import Cluster
from tpusim.fleet.placement.cluster_traces import Item, read_jobs, read_nodes
from tpusim.fleet.placement.loads import io_heavy, resampled
from tpusim.fleet.placement.placement_result import Placement, summarise
from tpusim.fleet.placement.policies import Scheduler, UserPolicy, policy_name
from tpusim.fleet.placement.resources import MAX_JOBS, MAX_NODES, Job, Node, check_amount
from tpusim.fleet.placement.simulation import TimedRun, run_filling
from tpusim.numerics.integers import is_integer

PathLike = str | os.PathLike[str]


def place(
    nodes: PathLike | Iterable[Node] | None = None,
    jobs: PathLike | Iterable[Job] | None = None,
    policy: str | UserPolicy = "best_fit",
    *,
    fill: float | None = None,
    speedup: float = 1,
    reserve_io: bool | None = None,
    dollars_per_hour: float = 3,
    seed: int = 0,
) -> Placement:
    """Place jobs on nodes. Each is a file or a list; with neither, an I/O-heavy load is made up.

    `policy` is random, first_fit, best_fit, dot_product, fgd, ragp, ragp_io, or a function of
    `(job, free, capacity)` that scores the nodes that fit. Jobs with durations arrive, `speedup`
    times as fast as given, and queue and leave. With `fill`, they are instead resampled to that
    multiple of the accelerators, and stay. With `reserve_io`, which is on for ragp_io alone, a job
    waits for its I/O instead of sharing it. `dollars_per_hour` is the price of an accelerator.
    """
    name = policy_name(policy)
    check_amount("dollars_per_hour", dollars_per_hour)
    if fill is not None:
        check_amount("fill", fill, may_be_zero=False)
    check_amount("speedup", speedup, may_be_zero=False)
    if not isinstance(reserve_io, bool | np.bool_ | None):
        raise Error(f"reserve_io is True, False or None, not {reserve_io!r}")
    if not is_integer(seed) or seed < 0:
        raise Error(f"seed must be a whole number, 0 or more, not {seed!r}")
    # Two streams, so that every policy meets the same load.
    load_rng, policy_rng = np.random.default_rng(seed).spawn(2)
    if is_made_up := nodes is None and jobs is None:
        nodes, jobs = io_heavy(load_rng)
    machines, notes = _load_items(nodes, Node, read_nodes, MAX_NODES)
    load, more_notes = _load_items(jobs, Job, partial(read_jobs, timed=fill is None), MAX_JOBS)
    if not (accelerators := sum(node.accelerators for node in machines)):
        raise Error("no node has accelerators; give the nodes first, and then the jobs")

    arrivals = None
    if fill is not None:
        load = resampled(load, fill * accelerators, load_rng)
    elif _have_durations(load):
        load.sort(key=lambda job: job.arrival_seconds)
        arrivals = [(job.arrival_seconds - load[0].arrival_seconds) / speedup for job in load]
    if arrivals is None and speedup != 1:
        raise Error("speedup is for jobs that have durations, without fill; leave it out")

    reserve_io = bool(name == "ragp_io" if reserve_io is None else reserve_io)
    cluster = Cluster(machines, load, reserve_io)
    if not any(map(cluster.could_fit, range(len(cluster.asked)))):
        raise Error(
            "no job fits any node, even an empty one; check their units and models, "
            "and give the nodes first"
        )
    scheduler = Scheduler(cluster, policy if callable(policy) else name, policy_rng)
    log = run_filling(scheduler) if arrivals is None else TimedRun(scheduler, arrivals).run()
    settings = {
        "policy": name,
        "made_up_load": is_made_up,
        "fill": None if fill is None else float(fill),
        "speedup": float(speedup),
        "reserve_io": reserve_io,
        "dollars_per_hour": float(dollars_per_hour),
        "seed": int(seed),
    }
    return summarise(settings, cluster, log, arrivals, notes + more_notes)


def _load_items(
    given: object, kind: type[Item], read: Callable[[Path], tuple[list[Item], list[str]]], most: int
) -> tuple[list[Item], list[str]]:
    noun = f"{kind.__name__.lower()}s"
    if isinstance(given, str | os.PathLike):
        return read(Path(given))
    items = list(islice(given, most + 1)) if isinstance(given, Iterable) else []
    if not items or not all(isinstance(item, kind) for item in items):
        raise Error(f"give the {noun} as a file, or as a list of tpusim.fleet.{kind.__name__}")
    if len(items) > most:
        raise Error(f"there are more than {most:,} {noun}; give fewer")
    return items, []


def _have_durations(jobs: list[Job]) -> bool:
    lacking = [number for number, job in enumerate(jobs) if job.duration_seconds is None]
    if 0 < len(lacking) < len(jobs):
        raise Error(f"job {lacking[0]} has no duration_seconds; give one to every job, or to none")
    return not lacking
