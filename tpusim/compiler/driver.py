"""The compiler's stages, in order: from a traced graph to kernels, and from those to programs."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import NamedTuple

from tpusim.chips import Chip
from tpusim.compiler.graph.copy_insertion import insert_copies
from tpusim.compiler.graph.cross_program_prefetch import cross_program_prefetch, spare_beside
from tpusim.compiler.graph.expand_updates import expand_updates
from tpusim.compiler.graph.fusion.fusion_pass import Reasons, fuse, is_view, stored_copy
from tpusim.compiler.graph.fusion.launches import (
    CostModel,
    Launch,
    Spaces,
    clear_tiling_caches,
    lower,
)
from tpusim.compiler.graph.fusion.policy import Policy
from tpusim.compiler.graph.fusion.updates import isolate_updates, merge_updates
from tpusim.compiler.graph.hbm_overflow import require_hbm
from tpusim.compiler.graph.hoist_lookups import hoist_lookups
from tpusim.compiler.graph.latency_hiding import hide_latency
from tpusim.compiler.graph.layout import with_dense_layouts
from tpusim.compiler.graph.live_ranges import Reuse
from tpusim.compiler.graph.memory_plan import MemoryPlan, plan_memory, spare_bytes
from tpusim.compiler.graph.offline import split_offline
from tpusim.compiler.graph.passes import optimize
from tpusim.compiler.graph.passes.canonicalize import canonicalize
from tpusim.compiler.graph.passes.nested_updates import flatten_updates
from tpusim.compiler.graph.prefetch_plan import PrefetchPlan, plan_prefetches, prefetch_room
from tpusim.compiler.graph.rematerialize import rematerialize
from tpusim.compiler.shared_scopes import Renaming, numbered, renaming, sources_in
from tpusim.compiler.vliw.program import Program, compile_kernel
from tpusim.ir import Kernel, Op, Region, Space, Value, ops
from tpusim.ir.printer import kernel_text
from tpusim.ir.source_locations import cache_with_warnings
from tpusim.ir.verifier import verified


class Lowered(NamedTuple):
    """A graph whose arithmetic is all in kernels."""

    region: Region
    launches: Mapping[Op, Launch]
    reasons: Reasons
    plan: MemoryPlan
    prefetches: PrefetchPlan
    donated: frozenset[Value]
    preparation: Region | None = None  # what the host computes first, for its `prepared` ops


class Arguments(NamedTuple):
    """What the compiler knows of a graph's parameters, besides their types."""

    positions: tuple[int, ...]  # of the caller's argument that holds each, which may be a tree
    donated: frozenset[int]  # as places among the parameters


def lower_graph(
    traced: Region, cost_model: CostModel, policy: Policy, precision: str, arguments: Arguments
) -> Lowered:
    """The graph is verified after every pass."""
    chip, reasons = cost_model.chip, Reasons()
    traced, preparation = split_offline(traced)
    traced = expand_updates(traced, chip)
    region = replace(traced, ops=[op.on(*op.operands) for op in traced.ops])
    if not _only_calls_kernels(region):
        region = canonicalize(verified(flatten_updates(optimize(region))), chip)
        region = with_dense_layouts(region, chip, precision)
        region, reasons = _fused(region, chip, policy)
        region = verified(hide_latency(hoist_lookups(region), chip))
    donated = frozenset(region.parameters[place] for place in arguments.donated)
    spare = spare_bytes(region, chip, cost_model.cores) if policy is not Policy.NONE else {}
    launches, reuse = _lower_with_copies(region, cost_model, reasons, donated, spare)
    if not _always_launches(region, launches):
        region = stored_copy(region)
        launches, reuse = _lower_with_copies(region, cost_model, reasons, donated, spare)
    whole = cross_program_prefetch(region, launches, spare) if policy is Policy.XLA else None
    spare = spare_beside(whole, spare)
    if (smaller := verified(rematerialize(region, chip.hbm_bytes, spare, reuse))) is not region:
        region, whole = smaller, None
        launches, reuse = _lower_with_copies(region, cost_model, reasons, donated, spare)
    plan = plan_memory(region, spare, reuse)
    require_hbm(region, launches, plan, chip, arguments.positions)
    room = prefetch_room(region, chip, cost_model.cores) if policy is not Policy.NONE else {}
    prefetches = plan_prefetches(region, launches, plan, room, whole)
    return Lowered(region, launches, reasons, plan, prefetches, donated, preparation)


def _only_calls_kernels(region: Region) -> bool:
    others = [op for op in region.ops if not isinstance(op, ops.KernelCall)]
    is_free = all(isinstance(op, ops.Preloaded) or is_view(op) for op in others)
    return is_free and len(others) < len(region.ops)


def _fused(region: Region, chip: Chip, policy: Policy) -> tuple[Region, Reasons]:
    if policy is not Policy.NONE:
        region = verified(isolate_updates(region, chip))
    region, reasons = fuse(region, chip, policy)
    if policy is not Policy.NONE:
        region = merge_updates(verified(region), chip)
    return verified(region), reasons


def _lower_with_copies(
    region: Region,
    cost_model: CostModel,
    reasons: Reasons,
    donated: frozenset[Value],
    spare: Mapping[Space, int],
) -> tuple[dict[Op, Launch], Reuse]:
    """Only its kernel tells whether an op updates in place, and a new copy needs a kernel too."""
    while True:
        launches = lower(region, cost_model, reasons, spare)
        in_place, has_new_copies = insert_copies(verified(region), launches, donated)
        if not has_new_copies:
            return launches, Reuse(donated, in_place)


def compile_launches(lowered: Lowered, chip: Chip, precision: str) -> dict[Op, Program]:
    """The VLIW program of each launch, with its arrays where the memory plan puts them."""
    launches, plan = lowered.launches, lowered.plan
    keys = {x: _key(x) for x in dict.fromkeys(launch.kernel for launch in launches.values())}
    programs = {}
    for op, (kernel, operands, *_) in launches.items():
        arrays = [*(op.operands[at] for at in operands), *op.results]
        spaces = lowered.prefetches.placed(op, arrays, plan)
        programs[op] = _program(keys[kernel], chip, precision, spaces)
    return programs


def own_scopes(lowered: Lowered, programs: Mapping[Op, Program]) -> dict[Op, Renaming]:
    """What the scopes of each launch's program, which it may share, stand for in that launch."""
    scopes_in = cache(lambda kernel: numbered(sources_in(kernel))[1])
    found = {}
    for op, launch in lowered.launches.items():
        own = (dict(launch.scopes).get(scope, scope) for scope in scopes_in(launch.kernel))
        found[op] = renaming(scopes_in(programs[op].kernel), own)
    return found


def cached_program(kernel: Kernel, chip: Chip, precision: str, spaces: Spaces = ()) -> Program:
    return _program(_key(kernel), chip, precision, spaces)


def clear_caches() -> None:
    clear_tiling_caches()
    for cached in (_key, _compile_once, _placed):
        cached.cache_clear()


def _always_launches(region: Region, launches: Mapping[Op, Launch]) -> bool:
    """Whether every path through the region runs a kernel."""
    for op in region.ops:
        enters = isinstance(op, ops.Cond) or (isinstance(op, ops.Loop) and op.operands[0].constant)
        if op in launches or (enters and all(_always_launches(r, launches) for r in op.regions)):
            return True
    return False


@dataclass(frozen=True)
class _Key:
    text: str
    lines: Hashable  # errors and profiles cite them
    kernel: Kernel = field(compare=False)


@lru_cache(maxsize=128)
def _key(kernel: Kernel) -> _Key:
    return _Key(kernel_text(kernel), numbered(sources_in(kernel))[0], kernel)


def _program(key: _Key, chip: Chip, precision: str, spaces: Spaces) -> Program:
    if set(spaces) - {Space.HBM}:
        return _placed(key, chip, precision, spaces)
    return _compile_once(key, chip, precision)


@cache_with_warnings(maxsize=128)
def _compile_once(key: _Key, chip: Chip, precision: str) -> Program:
    return compile_kernel(key.kernel, chip, precision)


@cache_with_warnings(maxsize=512)
def _placed(key: _Key, chip: Chip, precision: str, spaces: tuple[Space, ...]) -> Program:
    """The kernel's program, with each of its arrays in one of these memories."""
    program = _compile_once(key, chip, precision)
    pairs = zip(program.kernel.operands, spaces, strict=True)
    moved = {operand.array: space for operand, space in pairs if space is not Space.HBM}
    return replace(program, symbols=program.symbols.with_arrays_in(moved))
