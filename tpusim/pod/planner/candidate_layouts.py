"""The layouts that are worth simulating for a job."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from tpusim.errors import Error
from tpusim.memory.layout import ceil_div
from tpusim.pod.planner.parallelism import AXES, Job, Layout
from tpusim.pod.planner.remat_policies import Policies, Remat
from tpusim.pod.planner.transformer import Model

# These bound the search alone: a size that is asked for may pass them.
MAX_TENSOR = 16
MAX_STAGES = 32
MAX_UNEVEN = 1.05  # the layers of the deepest stage over the mean
MAX_MICROBATCH_TOKENS = 32_768
FEWEST_MICROBATCH_TOKENS = 2048  # unless that leaves a pipeline few microbatches
FEW_MICROBATCHES_A_STAGE = 4

FixedSizes = Mapping[str, Sequence[int]]  # the sizes to try, for the axes that are not left open


def meshes(job: Job, fixed: FixedSizes) -> list[Layout]:
    chips, model = job.slice.chips, job.model
    for axis, sizes in fixed.items():
        for size in sizes:
            if chips % size:
                raise Error(f"{axis} is {size}; choose a size that divides the {chips:,} chips")
            if problem := _problem(model, axis, size):
                raise Error(f"{axis} is {size}; {problem}")
    sharded = ("pipeline", "expert", "tensor")
    likely = {axis: [n for n in divisors(chips) if _is_likely(model, axis, n)] for axis in sharded}
    found = []
    for pipeline, expert, tensor in product(*(fixed.get(axis, likely[axis]) for axis in sharded)):
        replicas, spare = divmod(chips, pipeline * expert * tensor)
        for fsdp in () if spare else _fsdp_sizes(replicas, fixed):
            found.append(Layout(job, (pipeline, replicas // fsdp, fsdp, expert, tensor)))
    if not found:
        given = ", ".join(
            f"{axis} {'/'.join(map(str, fixed[axis]))}" for axis in AXES if axis in fixed
        )
        raise Error(f"no mesh of {chips:,} chips has {given}; make the sizes multiply to that")
    return found


def variants(mesh: Layout, microbatch: int | None, policies: Policies) -> list[Layout]:
    """A few ways to run a mesh that fit in memory, or else the one that comes nearest.

    A large microbatch gathers weights least often, and a small one shortens a pipeline's bubble.
    """
    sequence = mesh.job.sequence
    most = max(MAX_MICROBATCH_TOKENS // sequence, 1)
    if microbatch:
        sizes = [min(microbatch, mesh.sequences)]
    else:
        sizes = [n for n in divisors(mesh.sequences) if n <= most]
    small = next((n for n in sizes if n * sequence >= FEWEST_MICROBATCH_TOKENS), sizes[-1])
    few = FEW_MICROBATCHES_A_STAGE * mesh.mesh["pipeline"]
    smaller = [n for n in sizes if n < small and mesh.sequences <= few * n]
    # Where replicas repeat the optimizer's state, the cure is to shard it, and not to offload it.
    for choices in policies[:1] if mesh.mesh["data"] > 1 else policies:
        if not _fitting(mesh, sizes[0], choices):
            continue
        found: list[Layout] = []
        for size in reversed(sizes):
            found += _fitting(mesh, size, choices, found)
        if mesh.mesh["pipeline"] > 1:
            found += [x for size in (small, *smaller) for x in _fitting(mesh, size, choices)]
        return list(dict.fromkeys(found))
    nearest = (replace(mesh, microbatch=sizes[0], remat=each) for each in policies[0])
    return [min(nearest, key=lambda layout: layout.hbm_bytes)]


def _fitting(
    mesh: Layout, microbatch: int, policies: Sequence[Remat], rivals: Sequence[Layout] = ()
) -> list[Layout]:
    """Leaves out a policy that does more than one which fits, or than a rival's."""
    found: list[Layout] = []
    for policy in policies:
        if not any(policy.does_more_than(other.remat) for other in (*rivals, *found)):
            layout = replace(mesh, microbatch=microbatch, remat=policy)
            found += [layout] * layout.fits
    return found


def divisors(count: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})


def _fsdp_sizes(replicas: int, fixed: FixedSizes) -> Iterator[int]:
    """Unless told otherwise: none, all, and about the square root."""
    sizes = divisors(replicas)
    if "fsdp" not in fixed and "data" not in fixed:
        sizes = sorted({1, sizes[len(sizes) // 2], replicas})
    for size in sizes:
        data = replicas // size
        if size in fixed.get("fsdp", [size]) and data in fixed.get("data", [data]):
            yield size


def _problem(model: Model, axis: str, size: int) -> str | None:
    heads, kv_heads = model.heads, model.kv_heads
    if axis == "tensor" and (heads % size or (kv_heads % size and size % kv_heads)):
        return (
            f"choose a size that divides the {heads} heads, and that divides the "
            f"{kv_heads} key heads or is a multiple of them"
        )
    if axis == "pipeline" and size > model.layers:
        return f"choose no more stages than the {model.layers} layers"
    if axis == "expert" and model.experts % size:
        several = f"choose a size that divides the {model.experts} experts"
        return several if model.experts > 1 else "the model has no experts, so leave it out"
    return None


def _is_likely(model: Model, axis: str, size: int) -> bool:
    if axis == "pipeline":
        deepest = ceil_div(model.layers, size)
        if size > MAX_STAGES or deepest * size > MAX_UNEVEN * model.layers:
            return False
    return not _problem(model, axis, size) and (axis != "tensor" or size <= MAX_TENSOR)
