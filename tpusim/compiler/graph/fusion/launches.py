"""Gives each fusion its kernel. Fusions that are alike, as a model's layers are, share one."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion.fusion_pass import Reasons, fuse
from tpusim.compiler.graph.fusion.outlining import on_outer_values
from tpusim.compiler.graph.fusion.policy import Policy
from tpusim.compiler.graph.fusion.rank_reduction import exceeds_rank, within_rank
from tpusim.compiler.graph.memory_plan import MemoryPlan, plan_memory
from tpusim.compiler.graph.tiling import (
    bag_kernel,
    gather_kernel,
    ragged_kernels,
    ragged_tiles,
    scatter_kernels,
)
from tpusim.compiler.graph.tiling.emitter import Tiling, emit_kernel
from tpusim.compiler.graph.tiling.step_plan import Plan
from tpusim.compiler.graph.tiling.tile_rules import TILE_RULES
from tpusim.compiler.graph.tiling.tile_search import choose_tiling
from tpusim.compiler.shared_scopes import Renaming, numbered, renaming
from tpusim.errors import Error
from tpusim.ir import Kernel, Op, Region, Space, ops
from tpusim.ir.builder import recording
from tpusim.ir.source_locations import located
from tpusim.sparsecore.graph_op import options_of
from tpusim.trace.tracer import Array

Spaces = tuple[Space, ...]  # the memory of each operand and result


class CostModel(Protocol):
    """Gives the cycles of a kernel. Equal models give equal answers, so results are cached."""

    @property
    def chip(self) -> Chip: ...
    @property
    def cores(self) -> int: ...
    @property
    def searches_tiles(self) -> bool: ...
    def cycles(self, kernel: Kernel, spaces: Spaces) -> int: ...

    def __hash__(self) -> int: ...


class Launch(NamedTuple):
    kernel: Kernel
    operands: tuple[int, ...]  # which of the op's operands each of the kernel's inputs is
    lengths: tuple[int, ...] = ()  # of the axes that its last inputs index, if they are indices
    scopes: Renaming = ()  # for a kernel that was written for another layer
    ragged_rows: int = 0  # that its third input divides into groups, if it is a ragged dot


def lower(
    region: Region, cost_model: CostModel, reasons: Reasons, spare: Mapping[Space, int]
) -> dict[Op, Launch]:
    """What each op launches. A fusion that fits in no tiles is unfused, in place.

    Tiles suit the memories that the arrays are likely to get, with this much `spare` on the chip.
    """
    return _lower(region, cost_model, reasons, plan_memory(region, spare))


def _lower(
    region: Region, cost_model: CostModel, reasons: Reasons, plan: MemoryPlan
) -> dict[Op, Launch]:
    launches: dict[Op, Launch] = {}
    waiting, region.ops = region.ops[::-1], []
    while waiting:
        op = waiting.pop()
        if isinstance(op, ops.KernelCall):
            launches[op] = Launch(op.kernel, tuple(range(len(op.operands))))
        elif isinstance(op, ops.Lookup):
            launches |= _lookup_launch(op, cost_model.chip)
        elif isinstance(op, ops.Fusion) and exceeds_rank(op):
            waiting += within_rank(op)[::-1]
            continue
        elif isinstance(op, ops.Fusion):
            try:
                spaces = plan.spaces([*op.operands, *op.results])
                launches[op] = _shared_launch(op, cost_model, spaces)
            except Error as error:
                parts = _unfused(op, cost_model.chip)
                if sum(isinstance(part, ops.Fusion) for part in parts) < 2:
                    raise located(error, op.source) from None
                reasons.update(dict.fromkeys(parts[:-1], "fused, it would not fit in VMEM"))
                waiting += parts[::-1]
                continue
        else:
            for inner in op.regions:
                launches |= _lower(inner, cost_model, reasons, plan)
        region.ops.append(op)
    return launches


@dataclass(frozen=True)
class _FusionKey:
    signature: Hashable
    fusion: ops.Fusion = field(compare=False)
    scopes: tuple[str, ...] = field(default=(), compare=False)


def _signature(fusion: ops.Fusion) -> Hashable:
    body = fusion.body
    values = (*body.parameters, *(x for op in body.ops for x in op.results))
    numbers = {value: number for number, value in enumerate(values)}
    rows = (
        (type(op), *map(numbers.get, op.operands), *op.attributes.items())
        for op in (*body.ops, fusion.on(*body.results))
    )
    return *(value.type for value in body.parameters), *rows


def _shared_launch(fusion: ops.Fusion, cost_model: CostModel, spaces: Spaces) -> Launch:
    lines, scopes = numbered(op.source for op in (*fusion.body.ops, fusion))
    key = _FusionKey((_signature(fusion), lines), fusion, scopes)
    launch, first_scopes = _first_launch(key, cost_model, spaces)
    return launch._replace(scopes=renaming(first_scopes, scopes))


@lru_cache(maxsize=256)
def _first_launch(
    key: _FusionKey, cost_model: CostModel, spaces: Spaces
) -> tuple[Launch, tuple[str, ...]]:
    return _launch(key.fusion, cost_model, spaces), key.scopes


def _launch(fusion: ops.Fusion, cost_model: CostModel, spaces: Spaces) -> Launch:
    working = [op for op in fusion.body.ops if not isinstance(op, ops.Constant)]
    if len(working) == 1 and isinstance(working[0], ops.GatherAlong | ops.ScatterAlong):
        return _indexed(working[0], fusion.body, cost_model)
    if len(working) == 1 and isinstance(working[0], ops.RaggedContraction):
        return _ragged(working[0], fusion.body, cost_model)
    for op in working:
        if type(op) not in TILE_RULES:
            raise Error(f"a fusion cannot hold a {op.opcode} op")
    tiling = _tiling(_FusionKey(_signature(fusion), fusion), cost_model, spaces)
    return _tiled(fusion, tiling, cost_model.chip)


@lru_cache(maxsize=1024)
def _tiling(key: _FusionKey, cost_model: CostModel, spaces: Spaces) -> Tiling:
    body = key.fusion.body

    def cycles(tiling: Tiling) -> int:
        kernel, operands, *_ = _tiled(key.fusion, tiling, cost_model.chip)
        own = *(spaces[at] for at in operands), *spaces[len(body.parameters) :]
        return cost_model.cycles(kernel, own)

    arrays = zip((*body.parameters, *body.results), spaces, strict=True)
    in_vmem = {x for x, space in arrays if space is Space.VMEM}
    chip, cores, searches = cost_model.chip, cost_model.cores, cost_model.searches_tiles
    return choose_tiling(body, chip, cores, cycles, in_vmem, searches)


def clear_tiling_caches() -> None:
    _first_launch.cache_clear()
    _tiling.cache_clear()


def _tiled(fusion: ops.Fusion, tiling: Tiling, chip: Chip) -> Launch:
    kernel, operands = emit_kernel(fusion, tiling, Plan.of(fusion.body, tiling.sizes, chip))
    return Launch(kernel, tuple(operands))


def _indexed(op: ops.GatherAlong | ops.ScatterAlong, body: Region, cost_model: CostModel) -> Launch:
    chip = cost_model.chip
    if isinstance(op, ops.GatherAlong):
        kernel = _traced(op, partial(gather_kernel.gather, chip, op))
    else:
        kernel = _traced(op, partial(scatter_kernels.scatter, chip, cost_model.cores, op))
    return Launch(kernel, tuple(map(body.parameters.index, op.operands)), op.lengths)


def _ragged(op: ops.RaggedContraction, body: Region, cost_model: CostModel) -> Launch:
    for tiles in ragged_tiles.choices(op, cost_model.chip):
        kernel = _traced(op, partial(ragged_kernels.ragged_dot, op, tiles, cost_model.cores))
        try:
            cost_model.cycles(kernel, ())
        except Error as error:  # it does not fit in VMEM, or the chip refuses it with any tiles
            problem = error
        else:
            operands = tuple(map(body.parameters.index, op.operands))
            return Launch(kernel, operands, ragged_rows=op.rows)
    raise problem


def _lookup_launch(op: ops.Lookup, chip: Chip) -> dict[Op, Launch]:
    """Empty if the lookup runs on the SparseCores."""
    try:
        if options_of(op) and chip.sparse_cores:
            return {}
        kernel = _traced(op, partial(bag_kernel.lookup, chip, op.combiner))
    except Error as error:
        raise located(error, op.source) from None
    return {op: Launch(kernel, tuple(range(len(op.operands))))}


def _traced(op: Op, call: Callable[..., object]) -> Kernel:
    """The kernel that `call` makes of the op's operands."""
    with recording([x.type for x in op.operands], in_kernel=False) as graph:
        call(*map(Array, graph.parameters))
    (kernel,) = (x.kernel for x in graph.ops if isinstance(x, ops.KernelCall))
    # The lines that traced it are the compiler's, and the user knows only their own.
    for inner in (*kernel.body.walk(), *(x for o in kernel.operands for x in o.index_map.ops)):
        inner.source = op.source
    inputs, outputs = (
        tuple(replace(operand, source=op.source) for operand in side)
        for side in (kernel.inputs, kernel.outputs)
    )
    return replace(kernel, inputs=inputs, outputs=outputs, source=op.source)


def _unfused(fusion: Op, chip: Chip) -> list[Op]:
    (body,) = fusion.regions
    return on_outer_values(fusion, fuse(body, chip, Policy.NONE)[0].ops)
