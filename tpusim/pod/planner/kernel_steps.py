"""Divides a layer's program finely, so that any part of it can run again and timings are shared.

Each kernel, each dot with its epilogue, and each stretch of other work is a segment. The ops keep
their order, and only collectives move.
"""

from collections.abc import Collection

from tpusim.compiler.graph.fusion.fusion_pass import is_view
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.ops import Collective
from tpusim.pod.sharded.segments import (
    Segment,
    Step,
    connected,
    exported_by,
    is_rematerialized,
    with_views,
)
from tpusim.spmd.collective_order import is_costly, live_ops


def kernel_steps(program: Region, checkpoints: Collection[Value] = ()) -> list[Step]:
    """A segment also ends at each of the `checkpoints`."""
    body = _with_early_collectives(live_ops(program))
    exported, views, steps = exported_by(program, body), dict[Value, Op](), list[Step]()
    for op in body:
        if isinstance(op, Collective):
            steps.append(op)
        elif is_rematerialized(op) and not _moves_data(op) and op.result not in exported:
            views[op.result] = op
        else:
            last = steps[-1] if steps else None
            if not (isinstance(last, Segment) and _continues(op, last.region.ops, checkpoints)):
                steps.append(last := Segment(Region((), []), None))
            last.region.ops += with_views(op, views)[::-1]
    return connected(steps, body, exported)


def _with_early_collectives(body: list[Op]) -> list[Op]:
    """Each starts ahead of the costly ops just before it that it does not need."""
    ordered: list[Op] = []
    for op in body:
        place = len(ordered)
        for at in reversed(range(place if isinstance(op, Collective) else 0)):
            if op.operands[0] in ordered[at].results:
                break
            place = at if is_costly(ordered[at]) else place
        ordered.insert(place, op)
    return ordered


def _moves_data(view: Op) -> bool:
    return isinstance(view, ops.Transpose | ops.Reshape) and not is_view(view)


def _continues(op: Op, before: list[Op], checkpoints: Collection[Value]) -> bool:
    if is_view(op) and any(op.operands[0] in each.results for each in before):
        return True
    if is_costly(op) or any(x in checkpoints for x in before[-1].results):
        return False
    if not any(map(is_costly, before)):
        return True
    has_dot = any(isinstance(each, ops.Contraction) for each in before)
    return has_dot and op.has(Trait.ELEMENTWISE) and before[-1].result in op.operands
