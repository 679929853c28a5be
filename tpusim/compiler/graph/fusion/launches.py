"""Gives each fusion its kernel. Fusions that are alike, as a model's layers are, share one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion.fusion_pass import INDEXED, Reasons, fuse
from tpusim.compiler.graph.fusion.rank_reduction import exceeds_rank, within_rank
from tpusim.compiler.graph.tiling import bag_kernel, gather_scatter
from tpusim.compiler.graph.tiling.emitter import Tiling, emit_kernel
from tpusim.compiler.graph.tiling.step_plan import Plan
from tpusim.compiler.graph.tiling.tile_rules import RULES
from tpusim.compiler.graph.tiling.tile_search import choose_tiling
from tpusim.errors import Error
from tpusim.ir.builder import recording
from tpusim.ir.graph import Kernel, Op, Region, Value
from tpusim.ir.source_locations import cite
from tpusim.sparsecore.graph_op import options_of
from tpusim.trace.tracer import Array


class Timer(Protocol):
    """Simulates a kernel. Equal ones give equal answers."""

    @property
    def chip(self) -> Chip: ...
    @property
    def cores(self) -> int: ...
    def cycles(self, kernel: Kernel) -> int: ...

    def __hash__(self) -> int: ...


class Launch(NamedTuple):
    kernel: Kernel
    operands: tuple[int, ...]  # which of the op's operands each of the kernel's inputs is
    lengths: tuple[int, ...] = ()  # of the axes that its last inputs index, if they are indices


def lower(region: Region, timer: Timer, reasons: Reasons) -> dict[Op, Launch]:
    """What each op launches. A fusion that fits in no tiles is taken apart, in place."""
    launches: dict[Op, Launch] = {}
    waiting, region.ops = region.ops[::-1], []
    while waiting:
        op = waiting.pop()
        if op.name == "kernel":
            launches[op] = Launch(op.attributes["kernel"], tuple(range(len(op.operands))))
        elif op.name == "lookup":
            launches |= _lookup_launch(op, timer.chip)
        elif op.name == "fusion" and exceeds_rank(op):
            waiting += within_rank(op)[::-1]
            continue
        elif op.name == "fusion":
            try:
                launches[op] = _launch(_Alike(_signature(op, True), op), timer)
            except Error as error:
                parts = _taken_apart(op, timer.chip)
                if sum(part.name == "fusion" for part in parts) < 2:
                    raise cite(error, op.source) from None
                reasons.update(dict.fromkeys(parts[:-1], "fused, it would not fit in VMEM"))
                waiting += parts[::-1]
                continue
        else:
            for inner in op.regions:
                launches |= lower(inner, timer, reasons)
        region.ops.append(op)
    return launches


@dataclass(frozen=True)
class _Alike:
    signature: Hashable
    fusion: Op = field(compare=False)


def _signature(fusion: Op, with_sources: bool) -> Hashable:
    (body,) = fusion.regions
    values = (*body.parameters, *(x for op in body.ops for x in op.results))
    numbers = {value: number for number, value in enumerate(values)}
    ops = (
        (
            op.name,
            *map(numbers.get, op.operands),
            *op.attributes.items(),
            with_sources and op.source,
        )
        for op in (*body.ops, replace(fusion, operands=body.results))
    )
    return *(value.type for value in body.parameters), *ops


@lru_cache(maxsize=256)
def _launch(alike: _Alike, timer: Timer) -> Launch:
    fusion = alike.fusion
    working = [op for op in fusion.regions[0].ops if op.name != "constant"]
    if len(working) == 1 and working[0].name in INDEXED:
        return _indexed(working[0], fusion.regions[0], timer.chip)
    for op in working:
        if op.name not in RULES:
            raise Error(f"a fusion cannot hold a {op.name} op")
    return _tiled(fusion, _tiling(_Alike(_signature(fusion, False), fusion), timer), timer.chip)


@lru_cache(maxsize=1024)
def _tiling(alike: _Alike, timer: Timer) -> Tiling:
    def cycles(tiling: Tiling) -> int:
        return timer.cycles(_tiled(alike.fusion, tiling, timer.chip).kernel)

    return choose_tiling(alike.fusion.regions[0], timer.chip, timer.cores, cycles)


def forget_tilings() -> None:
    _launch.cache_clear()
    _tiling.cache_clear()


def _tiled(fusion: Op, tiling: Tiling, chip: Chip) -> Launch:
    kernel, operands = emit_kernel(fusion, tiling, Plan.of(fusion.regions[0], tiling.sizes, chip))
    return Launch(kernel, tuple(operands))


def _indexed(op: Op, body: Region, chip: Chip) -> Launch:
    if op.name == "gather":
        kernel, indices = _traced(op, partial(gather_scatter.gather, chip)), len(op.operands) - 1
    else:
        kernel = _traced(op, partial(gather_scatter.scatter, chip, op.attributes["function"]))
        indices = len(op.operands) - 2
    operands = tuple(map(body.parameters.index, op.operands))
    return Launch(kernel, operands, op.operands[0].type.shape[:indices])


def _lookup_launch(op: Op, chip: Chip) -> dict[Op, Launch]:
    """None, if it runs on the SparseCores."""
    try:
        if options_of(op) and chip.sparse_cores:
            return {}
        kernel = _traced(op, partial(bag_kernel.lookup, chip, op.attributes["combiner"]))
    except Error as error:
        raise cite(error, op.source) from None
    return {op: Launch(kernel, tuple(range(len(op.operands))))}


def _traced(op: Op, call: Callable[..., Any]) -> Kernel:
    """The kernel that `call` makes of the op's operands."""
    with recording([x.type for x in op.operands], in_kernel=False) as graph:
        call(*map(Array, graph.parameters))
    kernel: Kernel = graph.ops[-1].attributes["kernel"]
    # The lines that traced it are the compiler's, and the user knows only their own.
    for inner in (*kernel.body.walk(), *(x for o in kernel.operands for x in o.index_map.ops)):
        inner.source = op.source
    inputs, outputs = (
        tuple(replace(operand, source=op.source) for operand in side)
        for side in (kernel.inputs, kernel.outputs)
    )
    return replace(kernel, inputs=inputs, outputs=outputs, source=op.source)


def _taken_apart(fusion: Op, chip: Chip) -> list[Op]:
    (body,) = fusion.regions
    outer: dict[Value, Value] = dict(zip(body.parameters, fusion.operands, strict=True))
    outer |= zip(body.results, fusion.results, strict=True)
    return [
        replace(
            op,
            operands=tuple(outer.get(x, x) for x in op.operands),
            results=tuple(outer.get(x, x) for x in op.results),
        )
        for op in fuse(body, chip, merge=False)[0].ops
    ]
