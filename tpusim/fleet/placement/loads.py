"""Loads that are drawn from a seed: a trace resampled to fill a cluster, and a made-up one."""

from collections.abc import Sequence

import numpy as np

from tpusim.errors import Error
from tpusim.fleet.placement.resources import MAX_JOBS, Job, Node

_GIB, _GB, _HOUR = 2**30, 1e9, 3600

_NODE_COUNT, _JOB_COUNT = 32, 2000
_BUSY_SHARE = 0.7  # of the accelerators, were no job to wait or stretch
_SIZES = {1: 0.6, 2: 0.3, 4: 0.1}
# For each accelerator: the share of jobs, CPU cores, GiB of RAM, GB/s of storage and I/O cores.
_PROFILES = {
    "compute": (0.45, 8, 48, 0.1, 0.25),
    "preprocess": (0.2, 18, 96, 0.5, 0.5),
    "stream": (0.35, 8, 48, 2.5, 2),
}


def resampled(jobs: Sequence[Job], accelerators: float, rng: np.random.Generator) -> list[Job]:
    """The jobs shuffled, then drawn again at random, until they ask for so many accelerators."""
    asked = np.array([job.accelerators for job in jobs], float)
    if not asked.any():
        raise Error("fill counts accelerators, but no job asks for any; leave it out")
    order = rng.permutation(len(jobs))
    while asked[order].sum() < accelerators and len(order) <= MAX_JOBS:
        order = np.append(order, rng.integers(len(jobs), size=len(order)))
    count = np.searchsorted(np.cumsum(asked[order]), accelerators) + 1
    if count > MAX_JOBS:
        raise Error(f"that fill takes more than {MAX_JOBS:,} jobs; lower it (1.3 is 130%)")
    return [jobs[number] for number in order[:count]]


def io_heavy(rng: np.random.Generator) -> tuple[list[Node], list[Job]]:
    """A cluster whose storage is as busy as its accelerators. Every figure is assumed."""
    nodes = [
        Node(
            name=f"node-{number}",
            cpu_cores=96,
            ram_bytes=512 * _GIB,
            accelerators=8,
            hbm_bytes=8 * 32 * _GIB,
            network_bandwidth=25 * _GB,
            storage_bandwidth=(12 if number % 2 else 6) * _GB,
            io_cpu_cores=8,
        )
        for number in range(_NODE_COUNT)
    ]
    sizes = rng.choice(list(_SIZES), _JOB_COUNT, p=list(_SIZES.values()))
    names = rng.choice(list(_PROFILES), _JOB_COUNT, p=[each[0] for each in _PROFILES.values()])
    durations = rng.uniform(0.5 * _HOUR, 1.5 * _HOUR, _JOB_COUNT)
    busy = _BUSY_SHARE * sum(node.accelerators for node in nodes)
    arrivals = np.cumsum(rng.exponential((sizes * durations).mean() / busy, _JOB_COUNT))
    jobs = []
    for number, (size, name) in enumerate(zip(sizes.tolist(), names.tolist(), strict=True)):
        _, cores, ram_gib, storage_gb, io_cores = _PROFILES[name]
        job = Job(
            name=f"{name}-{number}",
            cpu_cores=size * cores,
            ram_bytes=size * ram_gib * _GIB,
            accelerators=size,
            hbm_bytes=size * 28 * _GIB,
            network_bandwidth=size * 2 * _GB,
            storage_bandwidth=size * storage_gb * _GB,
            io_cpu_cores=size * io_cores,
            arrival_seconds=float(arrivals[number]),
            duration_seconds=float(durations[number]),
        )
        jobs.append(job)
    return nodes, jobs
