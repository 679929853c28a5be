"""Placement: speed and allocation on Alibaba's 1,213-node trace, and RAGP-I/O beside RAGP.

TPUSIM_DATA names a folder that holds the trace in `openb/`. A time includes reading its files.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import mean

from benchmarks.fairness import seconds
from benchmarks.rows import MILLISECONDS, Row, Target, Unit, table, within
from tpusim.fleet.placement import Placement, place
from tpusim.fleet.placement.policies import NAMES

TINY = dict(policies=["best_fit"], seeds=1)

FILES = ("openb_node_list_gpu_node.csv", "openb_pod_list_default.csv")
FILL = 1.3
# The share of the GPUs allocated, in Weng et al. (ATC 2023).
PUBLISHED = {"random": 0.8747, "dot_product": 0.9085, "best_fit": 0.9308, "fgd": 0.9539}

IN_TEN_SECONDS = within(10, "10 s")
WITHIN_HALF_A_POINT = Target("± 0.5 points", lambda ours, peer: abs(ours - peer) <= 0.005)
PERCENT: Unit = ("%", 0.01)
MINUTES: Unit = ("min", 60)
DOLLARS: Unit = ("dollars", 1)


def measure(policies: Sequence[str] = NAMES, seeds: int = 10) -> Iterator[Row]:
    yield from _public_trace(policies, seeds)
    yield from _io_heavy(seeds)


def _public_trace(policies: Sequence[str], seeds: int) -> Iterator[Row]:
    files = [Path(os.environ.get("TPUSIM_DATA", ""), "openb", name) for name in FILES]
    if not all(map(Path.is_file, files)):
        yield Row("Placement on 1,213 nodes", MILLISECONDS, skipped="TPUSIM_DATA has no openb/")
        return
    for policy in policies:
        work = partial(place, files[0], files[1], policy)
        filling, timed = seconds(partial(work, fill=FILL)), seconds(work)
        name = f"{policy} on 1,213 nodes"
        yield Row(f"{name}, filled", MILLISECONDS, filling, target=IN_TEN_SECONDS)
        yield Row(f"{name}, with departures", MILLISECONDS, timed, target=IN_TEN_SECONDS)
        if policy in PUBLISHED:
            ours = mean(work(fill=FILL, seed=seed).allocation for seed in range(seeds))
            name = f"{policy}, allocation vs published"
            yield Row(name, PERCENT, ours, PUBLISHED[policy], WITHIN_HALF_A_POINT)


def _io_heavy(seeds: int) -> Iterator[Row]:
    def runs(policy: str, reserve_io: bool) -> list[Placement]:
        return [place(policy=policy, reserve_io=reserve_io, seed=seed) for seed in range(seeds)]

    figures = {
        "mean completion": (MINUTES, lambda run: run.completion_seconds["mean"]),
        "mean wait": (MINUTES, lambda run: run.waiting_seconds["mean"]),
        "waste": (DOLLARS, attrgetter("waste_dollars")),
    }
    blind = runs("ragp", reserve_io=False)
    for manner, reserve_io in ("reserving", True), ("sharing", False):
        aware = runs("ragp_io", reserve_io)
        for name, (unit, figure) in figures.items():
            ours, peer = mean(map(figure, aware)), mean(map(figure, blind))
            yield Row(f"I/O-heavy load, {name}: ragp_io {manner} I/O vs ragp", unit, ours, peer)


if __name__ == "__main__":
    print(table(measure()))
