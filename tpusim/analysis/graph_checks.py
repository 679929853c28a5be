"""The reference for a program that has none: its own graph, in float64.

A bound carried through a whole model grows until it says nothing. So each op is judged alone, on
the operands that the machine really gave it, and the error from end to end is only measured.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tpusim.analysis.bounds import summed_bags
from tpusim.analysis.dots import PRECISIONS, Mxu
from tpusim.analysis.tracking import Tracked
from tpusim.analysis.validation import Verdict, judge, largest_gap
from tpusim.ir.evaluation import evaluate_in_float64, evaluate_with
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.meanings import MEANINGS, Plain
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import F32

_PRODUCTS = ("dot_general", "convolution")
_SPARE_TURNS = 64  # for a loop that converges later in float64


def exact_results(
    region: Region, args: Sequence[Any], most_turns: int, mxu: Mxu | None = None
) -> list[Plain]:
    """With no rounding at all; or with none but that of the operands which `mxu` takes.

    A loop that only rounding ends would go on for ever, so each is cut off at `most_turns`.
    """

    def meaning(op: Op, operands: Sequence[Plain]) -> Plain:
        if mxu and op.name in _PRODUCTS:
            pairs = zip(operands, op.operands, strict=True)
            operands = [_held(mxu, array, value) for array, value in pairs]
        return evaluate_in_float64(op, operands)

    return evaluate_with(meaning, region, args, expects=False, most_turns=most_turns)


def judge_op(op: Op, operands: list[Any], results: list[Any], **machine: Any) -> Verdict:
    """`op` is a lookup, or a fusion that holds one op and the moves in front of it."""
    if op.name == "lookup" and op.attributes["combiner"] == "mean" and len(operands) > 3:
        return judge(results, _weighted_means, operands, **machine)
    body = op.regions[0] if op.regions else Region(op.operands, [op], op.results)

    def reference(*arrays: Any) -> list[Any]:
        known = dict(zip(body.parameters, arrays, strict=True))
        for inner in body.ops:
            given = (known[x] for x in inner.operands)
            known[inner.result] = MEANINGS[inner.name](*given, **inner.attributes)
        return [known[x] for x in body.results]

    length = max(map(_length, body.ops))
    inputs = range(len(operands)) if length else ()
    return judge(results, reference, operands, dot_inputs=inputs, dot_length=length, **machine)


def judge_graph(
    region: Region,
    outputs: Sequence[Plain],
    args: Sequence[Any],
    originals: Sequence[Any],
    steps: Sequence[Verdict],
    **machine: Any,
) -> Verdict:
    """The errors of `outputs` from end to end, with the verdict of the worst of the `steps`."""
    mxu = Mxu(machine["pass_rows"], PRECISIONS[machine["precision"]])
    most_turns = len(steps) + _SPARE_TURNS  # each of the machine's turns took a step or more
    expected = exact_results(region, args, most_turns, mxu)
    ideal = exact_results(region, originals, most_turns)
    whole = judge(outputs, lambda: expected, [], **machine)
    worst = max(steps, key=lambda verdict: verdict.bound_used)
    return replace(
        whole,
        ok=worst.ok,
        bound_used=worst.bound_used,
        worst_index=worst.worst_index,
        worst_output=worst.worst_output,
        rounding_error=max(map(largest_gap, expected, ideal), default=0.0),
        unchecked=sum(verdict.unchecked for verdict in steps),
    )


def _weighted_means(table: Any, ids: Any, offsets: Any, weights: Any) -> Any:
    """Tracked, since weights that nearly cancel magnify the rounding of their sum."""
    sizes, gains = np.diff(np.asarray(offsets)), weights[:, None]
    sums, totals = (
        Tracked(summed_bags(x.bounded, sizes), x.mxu) for x in (gains * table[ids], gains)
    )
    return np.where(totals == 0, 0, sums / totals)


def _held(mxu: Mxu, array: Plain, value: Value) -> Plain:
    fmt = value.type.format
    return mxu.held(array) if fmt is F32 else cast(cast(np.asarray(array), fmt), fmt.wide)


def _length(op: Op) -> int:
    """How many products are in each of its sums, if it uses the MXU."""
    if op.name not in _PRODUCTS:
        return 0
    weights = op.operands[1].type.shape
    axes = op.attributes["contracting"][1] if op.name == "dot_general" else range(len(weights) - 1)
    return math.prod(weights[axis] for axis in axes)
