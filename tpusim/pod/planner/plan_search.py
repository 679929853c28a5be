"""`step` simulates one way to shard a transformer's training, and `plan` ranks many."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from tpusim import chips
from tpusim.chips import ChipLike
from tpusim.errors import Error, format_bytes
from tpusim.ici.link_faults import Link, SlowLinks, with_faults
from tpusim.ici.topology import Topology, slice_of
from tpusim.numerics.integers import is_integer
from tpusim.pod.planner.candidate_layouts import meshes, variants
from tpusim.pod.planner.parallelism import Job, Layout
from tpusim.pod.planner.step_result import Plan, Step
from tpusim.pod.planner.transformer import Config, read_model
from tpusim.report.pod import mesh_text
from tpusim.tuner.search_space import distinct_values
from tpusim.tuner.workers import ExecutorLike, Workers

DEFAULT_SEQUENCE = 8192
MAX_SEQUENCE = 2**18
MAX_COUNT = 2**24
MAX_MESHES = 2000

Sizes = int | Sequence[int] | None


def step(
    config: Config,
    *,
    chip: ChipLike = "v5e",
    topology: Topology | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    data: int | None = None,
    fsdp: int | None = None,
    tensor: int = 1,
    pipeline: int = 1,
    expert: int = 1,
    microbatch: int | None = None,
    recompute: bool | None = None,
    overlap: bool = True,
    dead_links: Iterable[Link] = (),
    slow_links: SlowLinks | None = None,
) -> Step:
    """Simulate one training step of a Hugging Face `config.json` on a slice.

    `topology` may be a number of chips. `batch` is in sequences, one for each chip by default. The
    chips that the other axes leave go to `fsdp`, or to `data` if `fsdp` is given. Where
    `microbatch` (in sequences) or `recompute` is left open, the fastest that fits is chosen. A
    layout that cannot fit has `.fits` false.
    """
    job = _job(config, chip, topology, batch, sequence, overlap, dead_links, slow_links)
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    replicas = {axis: n for axis, n in (("data", data), ("fsdp", fsdp)) if n is not None}
    sizes |= replicas or {"data": 1}
    (mesh,) = meshes(job, {axis: [_count(axis, size)] for axis, size in sizes.items()})
    layouts = variants(mesh, *_passes(microbatch, recompute))
    return min(map(Step, layouts), key=lambda each: each.seconds)


def plan(
    config: Config,
    *,
    chip: ChipLike = "v5e",
    topology: Topology | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    data: Sizes = None,
    fsdp: Sizes = None,
    tensor: Sizes = None,
    pipeline: Sizes = None,
    expert: Sizes = None,
    microbatch: int | None = None,
    recompute: bool | None = None,
    overlap: bool = True,
    dead_links: Iterable[Link] = (),
    slow_links: SlowLinks | None = None,
    executor: ExecutorLike = None,
) -> Plan:
    """Rank the ways to shard a training step, the fastest first. The options are those of `step`.

    Each mesh axis takes a size or a list of sizes, or is searched. `executor` is a
    `concurrent.futures.Executor` or a Dask client, as for `tune`; the result does not depend on it.
    """
    job = _job(config, chip, topology, batch, sequence, overlap, dead_links, slow_links)
    workers, passes = Workers(executor, _steps), _passes(microbatch, recompute)
    sizes = {"data": data, "fsdp": fsdp, "tensor": tensor, "pipeline": pipeline, "expert": expert}
    fixed = {
        axis: [_count(axis, size) for size in distinct_values(axis, given)]
        for axis, given in sizes.items()
        if given is not None
    }
    if len(candidates := meshes(job, fixed)) > MAX_MESHES:
        raise Error(f"there are {len(candidates):,} meshes; give fewer sizes, for {MAX_MESHES:,}")
    layouts = [layout for mesh in candidates for layout in variants(mesh, *passes)]
    too_large = sorted((x for x in layouts if not x.fits), key=lambda layout: layout.hbm_bytes)
    if len(too_large) == len(layouts):
        raise Error(
            f"no layout fits in {job.chip.name}'s {format_bytes(job.chip.hbm_bytes)} of HBM: the "
            f"smallest ({mesh_text(too_large[0].mesh)}) needs "
            f"{format_bytes(too_large[0].hbm_bytes)}; use more chips, or a shorter sequence"
        )

    # Layouts whose chips run the same programs go to one worker, which emulates each once.
    alike: dict[tuple[int, int], list[Layout]] = defaultdict(list)
    for layout in layouts:
        alike[layout.mesh["tensor"], layout.microbatch] += [layout] * layout.fits
    found = dict(workers.run((key, partial(_steps, group)) for key, group in alike.items()))
    best: dict[tuple[int, ...], Step] = {}
    for each in sorted((x for key in alike for x in found[key]), key=lambda x: x.seconds):
        best.setdefault(tuple(each.mesh.values()), each)
    return Plan([*best.values()], [{"mesh": x.mesh, "hbm_bytes": x.hbm_bytes} for x in too_large])


def _steps(layouts: list[Layout]) -> list[Step]:
    return list(map(Step, layouts))


def _job(
    config: Config,
    chip: ChipLike,
    topology: Topology | None,
    batch: object,
    sequence: object,
    overlap: object,
    dead_links: Iterable[Link],
    slow_links: SlowLinks | None,
) -> Job:
    model, machine = read_model(config), chips.chip(chip)
    slice_ = with_faults(slice_of(machine, topology), dead_links, slow_links)
    batch = slice_.chips if batch is None else _count("batch", batch)
    sequence = min(model.positions, DEFAULT_SEQUENCE) if sequence is None else sequence
    sequence = _count("sequence", sequence, MAX_SEQUENCE)
    return Job(model, machine, slice_, batch, sequence, _flag("overlap", overlap))


def _passes(microbatch: object, recompute: object) -> tuple[int | None, bool | None]:
    return (
        None if microbatch is None else _count("microbatch", microbatch),
        None if recompute is None else _flag("recompute", recompute),
    )


def _count(name: str, value: object, most: int = MAX_COUNT) -> int:
    if not (is_integer(value) and 1 <= value <= most):
        raise Error(f"{name} is {value!r:.40}; give a whole number from 1 to {most:,}")
    return int(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} is {value!r:.40}; give True or False")
    return bool(value)
