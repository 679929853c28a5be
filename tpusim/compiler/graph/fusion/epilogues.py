"""Before fusion: finds each dot's epilogue, and the cost of computing a value as a prologue."""

import heapq
import math
from collections import defaultdict

from tpusim.ir import Op, Region, Trait, Value, ops

_MAX_EPILOGUE_OPS = 48


def is_cheap(op: Op) -> bool:
    """Whether it is cheaper to repeat for each user than to store."""
    if isinstance(op, ops.Convert):
        return op.result.type.format.bits > op.operands[0].type.format.bits
    return op.has(Trait.CHEAP)


def find_dequantization(region: Region) -> set[Value]:
    """What is made of prepared weights alone. To store it would undo their narrowing."""
    found: set[Value] = set()
    for op in region.walk():
        arrays = {x for x in op.operands if not x.is_scalar}
        is_light = op.has(Trait.ELEMENTWISE) or is_cheap(op) or isinstance(op, ops.Relayout)
        if isinstance(op, ops.Prepared) or (is_light and arrays and arrays <= found):
            found.add(op.result)
    return found


def find_epilogues(region: Region, widen: bool) -> dict[Op, Op]:
    """For each dot, the last of the elementwise ops through which alone it is used.

    It is keyed by that op, which may be the dot itself. With `widen` it may be a widening cast too.
    """
    users: dict[Value, list[int]] = defaultdict(list)
    for position, op in enumerate(region.ops):
        nested = (inner for body in op.regions for inner in body.walk())
        for value in dict.fromkeys(x for user in (op, *nested) for x in user.operands):
            users[value].append(position)
    leaving = {*region.results, *(x for op in region.walk() for r in op.regions for x in r.results)}
    claimed: set[int] = set()
    ends: dict[Op, Op] = {}
    dots: list[Op] = [op for op in region.ops if isinstance(op, ops.Contraction)]
    for dot in reversed([op for op in dots if not op.has(Trait.INDIRECT)]):
        op, end, waiting, taken, kept = dot, dot, list[int](), list[int](), 0
        while op.result not in leaving and len(taken) < _MAX_EPILOGUE_OPS:
            for position in users[op.result]:
                if position not in waiting:
                    heapq.heappush(waiting, position)
            if not waiting or waiting[0] in claimed:
                break
            op = region.ops[waiting[0]]
            if not op.has(Trait.ELEMENTWISE):
                break
            taken.append(heapq.heappop(waiting))
            if not waiting and (not is_cheap(op) or (widen and len(users[op.result]) > 1)):
                end, kept = op, len(taken)
        claimed.update(taken[:kept])
        ends[end] = dot
    return ends


def weigh_prologues(region: Region, epilogues: dict[Op, Op]) -> dict[Value, float]:
    """For each value, how many ops it takes to compute from arrays that are stored anyway."""
    weights: dict[Value, float] = defaultdict(float)
    for op in region.ops:
        if op in epilogues:
            continue
        if isinstance(op, ops.Contraction) or op.has(Trait.REDUCTION):
            weights[op.result] = math.inf
        elif is_cheap(op) or op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Pad | ops.Concatenate):
            weights[op.result] = (not is_cheap(op)) + sum(weights[x] for x in set(op.operands))
    return weights
