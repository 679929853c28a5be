"""Finds, before any grouping, which ops belong behind a dot and which are cheap in front of it."""

import heapq
import math
from collections import defaultdict

from tpusim.compiler.graph.tiling.tile_rules import ELEMENTWISE
from tpusim.ir.graph import Op, Region, Value

PRODUCTS = ("dot_general", "convolution")

_MOVES = ("broadcast", "dynamic_slice", "iota", "reshape", "slice", "transpose")
_MOST_EPILOGUE_OPS = 48


def is_move(op: Op) -> bool:
    """Whether it is cheaper to repeat for each user than to store."""
    if op.name == "convert":
        return op.result.type.format.itemsize > op.operands[0].type.format.itemsize
    return op.name in _MOVES


def find_epilogues(region: Region) -> dict[Op, Op]:
    """For each product, the last of the elementwise ops through which alone it is used.

    It is keyed by that op, which may be the product itself.
    """
    users: dict[Value, list[int]] = defaultdict(list)
    for position, op in enumerate(region.ops):
        for value in dict.fromkeys(
            value for inner in (op, *_within(op)) for value in inner.operands
        ):
            users[value].append(position)
    leaving = {*region.results, *(x for op in region.walk() for r in op.regions for x in r.results)}
    claimed: set[int] = set()
    ends = {}
    for product in (op for op in reversed(region.ops) if op.name in PRODUCTS):
        op, end, waiting, taken, kept = product, product, list[int](), list[int](), 0
        while op.result not in leaving and len(taken) < _MOST_EPILOGUE_OPS:
            for position in users[op.result]:
                if position not in waiting:
                    heapq.heappush(waiting, position)
            if (
                not waiting
                or waiting[0] in claimed
                or region.ops[waiting[0]].name not in ELEMENTWISE
            ):
                break
            taken.append(heapq.heappop(waiting))
            op = region.ops[taken[-1]]
            if not waiting and not is_move(op):
                end, kept = op, len(taken)
        claimed.update(taken[:kept])
        ends[end] = product
    return ends


def weigh_prologues(region: Region, epilogues: dict[Op, Op]) -> dict[Value, float]:
    """For each value, the ops between it and arrays that are stored anyway."""
    weights: dict[Value, float] = defaultdict(float)
    for op in region.ops:
        if op in epilogues:
            continue
        if op.name in (*PRODUCTS, "reduce", "reduce_window"):
            weights[op.result] = math.inf
        elif is_move(op) or op.name in ELEMENTWISE or op.name in ("pad", "concatenate"):
            weights[op.result] = (not is_move(op)) + sum(weights[x] for x in set(op.operands))
    return weights


def _within(op: Op) -> list[Op]:
    return [inner for region in op.regions for inner in region.walk()]
