"""A segment's time on the emulator. A large one is timed on a part of its arrays.

Halving an axis that could be sharded halves the work, and leaves the tiles much as they were. So
layouts whose shards differ in size come down to the same few samples, and each of those runs once.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from tpusim import chips
from tpusim.chips import Chip
from tpusim.compiler.graph.flops import useful_flops
from tpusim.compiler.graph.fusion.fusion_pass import is_view
from tpusim.errors import prefixing_errors
from tpusim.ir import Kernel, Op, Operand, Region, Shape, Trait, Value, ops
from tpusim.ir.builder import active, emit, inline, recording
from tpusim.ir.printer import region_text
from tpusim.pod.planner.layer_tracer import part_of
from tpusim.pod.sharded.shard_executor import run_segment
from tpusim.pod.sharded.step_schedule import total_bytes
from tpusim.runtime.options import check_options
from tpusim.spmd.sharding_rules import SHARDING_RULES


class _Least(NamedTuple):
    """What a sample keeps, so that its ends count for little and its tiles are the same."""

    latencies: int  # its time at the chip's peak, in DMA latencies
    length: int  # of its rows and its columns


_OF_A_DOT, _OF_OTHERS = _Least(400, 3072), _Least(40, 512)
_MANY_ROWS = 8192  # a batch of more is halved, however quick it is
_MANY_STEPS = 256  # of a kernel's grid
_UNHALVED = 0.02  # the share of the work that may stay as it is
_MOST_HBM_BYTES = 2**50  # that a chip may have

Dimensions = set[tuple[Value, int]]  # that are sharded together


@lru_cache(maxsize=8192)
def seconds(segment: Region, chip: Chip) -> float:
    sample, count = segment, 1
    while half := _halved(sample, chip):
        sample, count = half, 2 * count
    once = chip.launch_seconds + 2 * chip.dma_latency_seconds  # for its first and last blocks
    with prefixing_errors(f"a layer's {part_of(segment)} cannot run"):
        emulated = _emulated(_Key(region_text(sample), sample), chip)
    return emulated + (count - 1) * max(emulated - once, 0)


@dataclass(frozen=True)
class _Key:
    text: str
    region: Region = field(compare=False)


@lru_cache(maxsize=4096)
def _emulated(key: _Key, chip: Chip) -> float:
    """A layout that does not fit is timed too, so HBM is made to hold the segment's arrays."""
    values = (*key.region.parameters, *(x for op in key.region.ops for x in op.results))
    if (needed_bytes := 2 * total_bytes(values)) > chip.hbm_bytes:
        chip = chips.chip(chip, hbm_bytes=min(needed_bytes, _MOST_HBM_BYTES))
    options = replace(check_options(chip), searches_tiles=False)
    return run_segment(options, key.region, [x.type for x in key.region.parameters])[1].seconds


def _halved(region: Region, chip: Chip) -> Region | None:
    """With its batch halved, or else its longest axis, if it is large enough."""
    working = [op for op in region.ops if not is_view(op)]
    if len(working) == 1 and isinstance(working[0], ops.KernelCall):
        return _halved_call(working[0].kernel, chip)
    if not all(map(_is_regular, region.ops)):
        return None
    has_dot = any(isinstance(op, ops.Contraction) for op in region.ops)
    least = _OF_A_DOT if has_dot else _OF_OTHERS
    is_long = _at_peak(region, chip) >= 2 * least.latencies * chip.dma_latency_seconds
    batch, others = Dimensions(), []
    for dimensions in _shardable(region):
        sizes = [x.type.shape[axis] for x, axis in dimensions]
        tiled = [x.type.shape[axis] for x, axis in dimensions if axis >= x.type.ndim - 2]
        if any(size % 2 for size in sizes) or any(size % (2 * chip.mxu_size) for size in tiled):
            continue
        rows = max(math.prod(x.type.shape[:-1] or x.type.shape) for x, _ in dimensions)
        if rows >= 2 * _MANY_ROWS and not any(axis for _, axis in dimensions):
            batch |= dimensions
        elif is_long and all(size >= 2 * least.length for size in tiled):
            others.append((min(sizes), dimensions))
    others.sort(key=lambda choice: -choice[0])
    choices = [batch] * bool(batch) + [dimensions for _, dimensions in others]
    return next((_resized(region, x) for x in choices if _runs_through(region, x)), None)


def _runs_through(region: Region, dimensions: Dimensions) -> bool:
    """Whether halving them halves nearly all of the work."""
    halved, works = {x for x, _ in dimensions}, Counter[bool]()
    for op in region.ops:
        work = useful_flops(op) or max(x.type.size for x in (*op.operands, op.result))
        works[not halved.isdisjoint((*op.operands, op.result))] += work
    return works[False] <= _UNHALVED * works[True]


def _halved_call(kernel: Kernel, chip: Chip) -> Region | None:
    """With half of the first axis of its grid, if that is the first axis of each array too."""
    (batch, *others), maps = kernel.grid, [x.index_map for x in kernel.operands]
    is_batch = kernel.parallel[0] and all(x.results[0] is x.parameters[0] for x in maps)
    if not is_batch or batch % (2 * chip.cores) or math.prod(kernel.grid) < 2 * _MANY_STEPS:
        return None

    def halved(x: Operand) -> Operand:
        kind = ops.with_size(x.array.type, 0, x.array.type.shape[0] // 2)
        return replace(x, array=replace(x.array, type=kind))

    inputs, outputs = (tuple(map(halved, side)) for side in (kernel.inputs, kernel.outputs))
    half = replace(
        kernel, grid=(batch // 2, *others), inputs=inputs, outputs=outputs, useful_flops=None
    )
    with recording([x.array.type for x in inputs], in_kernel=False) as region:
        region.results = active().add(ops.KernelCall(region.parameters, kernel=half))
    return region


def _is_regular(op: Op) -> bool:
    return isinstance(op, ops.Constant) or (
        type(op) in SHARDING_RULES and not op.has(Trait.INDIRECT)
    )


def _at_peak(region: Region, chip: Chip) -> float:
    """The time of its dots, or else of its traffic."""
    dots = [op for op in region.ops if isinstance(op, ops.Contraction)]
    mxu = sum(useful_flops(op) / chip.peak_flops(op.operands[0].type.format) for op in dots)
    return mxu or total_bytes((*region.parameters, *region.results)) / chip.hbm_bandwidth


def _shardable(region: Region) -> Iterator[Dimensions]:
    """Rows that are reduced stay whole, since their length decides what fuses."""
    whole: Hashable = "whole"
    leaders: dict[Hashable, Hashable] = {}

    def leader(node: Hashable) -> Hashable:
        while (above := leaders.setdefault(node, node)) != node:
            node = above
        return node

    dimensions = []
    for op in (op for op in region.ops if not isinstance(op, ops.Constant)):
        rule = SHARDING_RULES[type(op)](op)
        for x, factors in zip(
            (*op.operands, op.result), (*rule.operands, rule.result), strict=True
        ):
            for axis, factor in enumerate(factors):
                is_row = isinstance(op, ops.Reduce) and axis == op.axis == x.type.ndim - 1
                other = whole if factor is None or is_row else (op, factor)
                leaders[leader((x, axis))] = leader(other)
                dimensions.append((x, axis))
    groups: dict[Hashable, Dimensions] = {}
    for dimension in dimensions:
        groups.setdefault(leader(dimension), set()).add(dimension)
    return (group for key, group in groups.items() if key != leader(whole))


def _resized(region: Region, halved: Dimensions) -> Region:
    def kind(x: Value) -> Shape:
        sizes = [size >> ((x, axis) in halved) for axis, size in enumerate(x.type.shape)]
        return Shape(sizes, x.type.format)

    with recording(list(map(kind, region.parameters)), in_kernel=False) as half:
        half.results = inline(
            region, half.parameters, lambda op: [emit(op.giving(kind(op.result)))]
        )
    return half
