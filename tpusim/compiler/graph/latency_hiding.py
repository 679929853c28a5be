"""Orders a chip's kernels so that they run while its collectives are in flight.

As XLA's latency-hiding scheduler does, it works on the fused graph with rough costs. Collectives
start early, and where the next kernel would wait for one, kernels that can go ahead without it do.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from tpusim.chips import Chip
from tpusim.compiler.graph.flops import useful_flops
from tpusim.ir import Op, Region, ops
from tpusim.spmd.collective_order import is_costly, scheduled

_LOOKAHEAD_OPS = 64


def hide_latency(region: Region, chip: Chip) -> Region:
    """In place. Branches, loops, checks and the user's kernels keep their order."""
    for op in region.ops:
        for inner in op.open_regions:
            hide_latency(inner, chip)
    if any(isinstance(op, ops.Collective) for op in region.ops):
        region.ops = _Scheduler(scheduled(region.ops), chip).run()
    return region


class _Scheduler:
    def __init__(self, body: Sequence[Op], chip: Chip) -> None:
        self.chip = chip
        producers = {value: op for op in body for value in op.results}
        self.sources = {op: {producers[x] for x in op.reads if x in producers} for op in body}
        ordered = [op for op in body if op.open_regions or isinstance(op, ops.KernelCall)]
        for before, op in pairwise(ordered):
            self.sources[op].add(before)
        self.body = _with_leaves_deferred(body, self.sources)
        self.now = self.links_free = 0.0
        self.ends: dict[Op, float] = {}  # of those placed so far, in their order

    def run(self) -> list[Op]:
        for place, op in enumerate(self.body):
            if op not in self.ends:
                self._fill(self._ready(op), self.body[place + 1 : place + 1 + _LOOKAHEAD_OPS])
                self._place(op)
        return list(self.ends)

    def _ready(self, op: Op) -> float:
        return max((self.ends.get(x, math.inf) for x in self.sources[op]), default=0.0)

    def _fill(self, until: float, later: Sequence[Op]) -> None:
        """A weight's gather stays where it is, since an earlier one would only hold more HBM."""
        moved = set[Op]()
        for op in later if until > self.now else ():
            is_early = isinstance(op, ops.AllGather) and moved.isdisjoint(self.sources[op])
            has_time = self.now < until or isinstance(op, ops.Collective)
            if op not in self.ends and self._ready(op) <= self.now and has_time and not is_early:
                self._place(op)
                moved.add(op)

    def _place(self, op: Op) -> None:
        self.now = max(self.now, self._ready(op))
        if isinstance(op, ops.Collective):
            seconds = _collective_seconds(op, self.chip)
            self.ends[op] = self.links_free = max(self.now, self.links_free) + seconds
        else:
            self.ends[op] = self.now = self.now + _kernel_seconds(op, self.chip)


def _with_leaves_deferred(body: Sequence[Op], sources: Mapping[Op, set[Op]]) -> list[Op]:
    """A product that no other needs, like a weight's gradient, lets pass what leads to a collective
    that one does need."""
    needed, computed = set[Op](), set[Op]()  # by a costly op; and from one
    for op in reversed(body):
        needed.update(sources[op] if is_costly(op) or op in needed else ())
    for op in body:
        computed.update([op] if is_costly(op) or not computed.isdisjoint(sources[op]) else ())
    is_urgent = [isinstance(op, ops.Collective) and op in needed and op in computed for op in body]
    order, deferred = list[Op](), dict[Op, None]()
    for place, op in enumerate(body):
        is_leaf = isinstance(op, ops.Fusion) and is_costly(op) and op not in needed
        can_wait = is_leaf and any(is_urgent[place : place + _LOOKAHEAD_OPS // 2])
        if can_wait or not deferred.keys().isdisjoint(sources[op]):
            deferred[op] = None
            continue
        order.append(op)
        if is_urgent[place]:
            order, deferred = [*order, *deferred], {}
    return order


def _collective_seconds(op: ops.Collective, chip: Chip) -> float:
    """Generous, since a kernel that goes first needlessly costs nothing but memory."""
    sent = op.array_bytes / (op.members if isinstance(op, ops.Permute) else 1)
    latency = chip.ici_launch_seconds + op.members * chip.ici_hop_seconds
    return latency + sent * (1 + isinstance(op, ops.AllReduce)) / chip.ici_link_bandwidth


def _kernel_seconds(op: Op, chip: Chip) -> float:
    """By the roofline. A loop counts as one iteration."""
    if op.open_regions:
        return max(sum(_kernel_seconds(x, chip) for x in side.ops) for side in op.open_regions)
    if isinstance(op, ops.Fusion):
        flops = sum(map(useful_flops, op.body.ops))
    elif isinstance(op, ops.KernelCall):
        flops = op.kernel.useful_flops or 0
    else:
        return 0.0
    moved = sum(x.type.format.nbytes(x.type.size) for x in (*op.operands, *op.results))
    return chip.dma_latency_seconds + max(flops / chip.peak_flops(), moved / chip.hbm_bandwidth)
