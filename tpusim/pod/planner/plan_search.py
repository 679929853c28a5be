"""`step` simulates one way to shard a transformer's training, and `plan` ranks many."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tpusim import chips, host
from tpusim.chips import ChipLike
from tpusim.errors import Error, format_bytes
from tpusim.ici.link_faults import Link, SlowLinks, with_faults
from tpusim.ici.topology import Topology, slice_of
from tpusim.ir.source_locations import warn
from tpusim.numerics.formats import BF16, E4M3, F32, Format, format_of
from tpusim.numerics.integers import is_integer
from tpusim.pod.planner.candidate_layouts import meshes, variants
from tpusim.pod.planner.parallelism import Job, Layout
from tpusim.pod.planner.remat_policies import Names, Policies, policies
from tpusim.pod.planner.step_result import Plan, Step
from tpusim.pod.planner.training_step import least_seconds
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
    keep: bool | Names | None = None,
    recompute: bool | Names | None = None,
    offload: bool | Names | None = None,
    dtype: str = "bf16",
    weight_dtype: str = "f32",
    overlap: bool = True,
    dead_links: Iterable[Link] = (),
    slow_links: SlowLinks | None = None,
) -> Step:
    """Simulate one training step of a Hugging Face `config.json` on a slice.

    `topology` may be a number of chips. `batch` is in sequences, one for each chip by default. The
    chips that the other axes leave go to `fsdp`, or to `data` if `fsdp` is given. `microbatch` is
    in sequences. `keep`, `recompute` and `offload` take names of a block's activations, such as
    "context" and "mlpwi", or True or False for all or none. `offload` also takes "optimizer".
    Of the choices that are left open, the fastest that fits is made. A layout that cannot fit has
    `.fits` false. `dtype` is "bf16" or "fp8", for the blocks' products, and `weight_dtype` is "f32"
    or "bf16", for the optimizer's weights and moments.
    """
    job = _job(config, chip, topology, batch, sequence, overlap, dead_links, slow_links)
    job = _in_formats(job, dtype, weight_dtype)
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    replicas = {axis: n for axis, n in (("data", data), ("fsdp", fsdp)) if n is not None}
    sizes |= replicas or {"data": 1}
    (mesh,) = meshes(job, {axis: [_count(axis, size)] for axis, size in sizes.items()})
    return _fastest(variants(mesh, _microbatch(microbatch), policies(keep, recompute, offload)))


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
    keep: bool | Names | None = None,
    recompute: bool | Names | None = None,
    offload: bool | Names | None = None,
    dtype: str = "bf16",
    weight_dtype: str = "f32",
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
    job = _in_formats(job, dtype, weight_dtype)
    workers = Workers(executor, _best_of_each)
    search = partial(_best_of_each, _microbatch(microbatch), policies(keep, recompute, offload))
    sizes = {"data": data, "fsdp": fsdp, "tensor": tensor, "pipeline": pipeline, "expert": expert}
    fixed = {
        axis: [_count(axis, size) for size in distinct_values(axis, given)]
        for axis, given in sizes.items()
        if given is not None
    }
    if len(candidates := meshes(job, fixed)) > MAX_MESHES:
        raise Error(f"there are {len(candidates):,} meshes; give fewer sizes, for {MAX_MESHES:,}")

    # Meshes whose chips run the same programs go to one worker, which emulates each once.
    alike: dict[tuple[int, int], list[Layout]] = defaultdict(list)
    for mesh in candidates:
        alike[mesh.mesh["tensor"], mesh.mesh["expert"]].append(mesh)
    found = dict(workers.run((key, partial(search, group)) for key, group in alike.items()))
    outcomes = [each for key in alike for each in found[key]]
    steps = sorted((x for x in outcomes if isinstance(x, Step)), key=lambda x: x.seconds)
    too_large = sorted((x for x in outcomes if isinstance(x, Layout)), key=lambda x: x.hbm_bytes)
    if not steps:
        smallest, limit_bytes = too_large[0], job.chip.hbm_bytes
        memory, needed_bytes = "HBM", smallest.hbm_bytes
        if needed_bytes <= limit_bytes:
            memory, needed_bytes = "host memory", smallest.host_bytes
            limit_bytes = job.chip.host_memory_bytes
        raise Error(
            f"no layout fits in {job.chip.name}'s {format_bytes(limit_bytes)} of {memory}: the "
            f"smallest ({mesh_text(smallest.mesh)}) needs {format_bytes(needed_bytes)}; "
            "use more chips, or a shorter sequence"
        )
    return Plan(steps, [{"mesh": x.mesh, "hbm_bytes": x.hbm_bytes} for x in too_large])


def _best_of_each(
    microbatch: int | None, choices: Policies, group: list[Layout]
) -> list[Step | Layout]:
    """For each mesh, its fastest step, or else the layout that comes nearest to fitting."""
    with host.fewer_collections():
        options = (variants(mesh, microbatch, choices) for mesh in group)
        return [_fastest(layouts) if layouts[0].fits else layouts[0] for layouts in options]


def _fastest(layouts: list[Layout]) -> Step:
    """A layout is not simulated if its chips' own work takes longer than another's whole step."""
    bounded = sorted(zip(map(least_seconds, layouts), range(len(layouts)), strict=True))
    steps: list[Step] = []
    for least, number in bounded:
        if all(least < other.seconds for other in steps):
            steps.append(Step(layouts[number]))
    return min(steps, key=lambda each: each.seconds)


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


def _in_formats(job: Job, dtype: object, weight_dtype: object) -> Job:
    products = _format("dtype", dtype, {BF16: "bf16", E4M3: "fp8"})
    state = _format("weight_dtype", weight_dtype, {F32: "f32", BF16: "bf16"})
    if products == "fp8":
        name = job.chip.name
        if any(job.chip.dtypes.get(x, "refused") == "refused" for x in ("e4m3", "e5m2")):
            raise Error(f"the MXUs of {name} take no FP8; use dtype bf16, or a chip such as v7")
        if job.chip.peak_flops(E4M3) <= job.chip.peak_flops(BF16):
            warn(f"the MXUs of {name} are no faster in FP8 than in bf16, and scaling takes time")
    return replace(job, dtype=products, weight_dtype=state)


def _format(name: str, given: object, choices: Mapping[Format, str]) -> str:
    if isinstance(given, str) and given.lower() in choices.values():
        return given.lower()
    try:
        return choices[format_of(given)]
    except (Error, KeyError):
        raise Error(f"{name} is {given!r:.40}; give {' or '.join(choices.values())}") from None


def _microbatch(given: object) -> int | None:
    return None if given is None else _count("microbatch", given)


def _count(name: str, value: object, most: int = MAX_COUNT) -> int:
    if not (is_integer(value) and 1 <= value <= most):
        raise Error(f"{name} is {value!r:.40}; give a whole number from 1 to {most:,}")
    return int(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} is {value!r:.40}; give True or False")
    return bool(value)
