"""A sharded layer under a policy: what it saves, what it runs again, and the HBM that it needs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tpusim.ir import Region, Value
from tpusim.ir.ops import Collective
from tpusim.pod.planner.remat_policies import GATHERED, KEEP_ALL, Remat
from tpusim.pod.planner.sharded_layers import Layer
from tpusim.pod.sharded.segments import Segment, Step
from tpusim.pod.sharded.shard_executor import last_uses
from tpusim.pod.sharded.step_schedule import total_bytes
from tpusim.spmd.collective_order import is_costly


class Phase(NamedTuple):
    """A layer's forward or backward pass, with what arrives before it and what leaves after it."""

    gathers: list[Collective]
    reloaded: list[Value]  # from the host
    steps: list[Step]
    again: int  # how many of its first steps repeat the forward pass
    offloaded: list[Value]
    reductions: list[Collective]


class Phases(NamedTuple):
    forward: Phase
    backward: Phase
    kept: list[Value]  # while other layers run, which they do not between the head's two phases


@lru_cache(maxsize=4096)
def phases_of(layer: Layer, policy: Remat) -> Phases:
    """Of the forward steps, those run again that lead from what is saved to what is needed."""
    policy = policy if layer.is_block else KEEP_ALL
    dropped = {*policy.recomputed, GATHERED}
    saved = {value for value, name in layer.names.items() if name not in dropped}
    needed, repeated = {x for step in layer.backward for x in step.operands}, list[Step]()
    for step in reversed([*layer.gathers, *layer.forward]):
        if needed.intersection(step.results) - saved:
            needed.update(step.operands)
            repeated.insert(0, step)
    remade = {x for step in repeated for x in step.results}
    used = [x for x in layer.names if x in saved and x in needed and x not in remade]
    sent = [x for x in used if layer.names[x] in policy.offloaded]
    again = [step for step in repeated if step not in layer.gathers]
    gathers = [op for op in layer.gathers if op in repeated]
    return Phases(
        Phase(layer.gathers, [], layer.forward, 0, sent, []),
        Phase(gathers, sent, again + layer.backward, len(again), [], list(layer.reductions)),
        [x for x in used if x not in sent and layer.is_block],
    )


class Buffers(NamedTuple):
    """The bytes that a phase needs for a while."""

    arriving: int
    peak: int  # while it runs
    leaving: int


@lru_cache(maxsize=4096)
def buffers_of(layer: Layer, policy: Remat, axes: frozenset[str]) -> tuple[Buffers, Buffers]:
    """Forward and backward. Only the mesh's `axes` have several chips."""
    forward, backward, kept = phases_of(layer, policy)
    gathered = (op.result for op in layer.gathers if axes.isdisjoint(op.axes))
    scattered = [
        op.operands[0]
        for op in layer.reductions
        if op.split is not None and not axes.isdisjoint(op.axes)
    ]
    # These are counted among the activations, the weights and the gradients.
    counted = {*kept, *gathered, *(x for x in layer.gradients if x not in scattered)}

    def buffers(phase: Phase, leaving: list[Value], results: list[Value]) -> Buffers:
        arriving = {*(op.result for op in phase.gathers), *phase.reloaded} - counted
        streams = {*layer.names, layer.cotangents[0]} - {x for s in phase.steps for x in s.results}
        inputs = arriving | streams.intersection(x for s in phase.steps for x in s.operands)
        peak = _peak(phase.steps, inputs, [*leaving, *results], counted)
        return Buffers(total_bytes(arriving), peak, total_bytes(leaving))

    return (
        buffers(forward, forward.offloaded, [layer.output]),
        buffers(backward, scattered, layer.cotangents[1:]),
    )


def _peak(
    steps: Sequence[Step], inputs: set[Value], results: Sequence[Value], counted: Collection[Value]
) -> int:
    """A result of the vector unit takes the place of a dying operand of its type."""
    live = inputs.difference(counted)
    peak = total_bytes(live)
    for step, dead in zip(steps, last_uses(Region((), [], tuple(results)), steps), strict=True):
        made = [x for x in step.results if x not in counted]
        is_in_place = isinstance(step, Segment) and not any(map(is_costly, step.region.ops))
        shared = _alike(made, live.intersection(dead)) if is_in_place else []
        live.update(made)
        peak = max(peak, total_bytes(live) - total_bytes(shared))
        live.difference_update(dead)
    return peak


def _alike(these: Sequence[Value], those: Iterable[Value]) -> list[Value]:
    """As many of these as can each be paired with one of those that has its type."""
    pairs = Counter(x.type for x in these) & Counter(x.type for x in those)
    return list(map(Value, pairs.elements()))
