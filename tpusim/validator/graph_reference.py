"""The reference for a program that has none: its own graph in float64, and its own function.

A bound carried through a whole model grows until it says nothing. So each op is judged alone, on
the operands that the machine really gave it. That cannot show a fault in the graph itself, so the
graph must also give what the function gives when NumPy or JAX runs it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.evaluator import evaluate
from tpusim.ir.graph import Op, Region
from tpusim.ir.traits import Trait
from tpusim.numerics.formats import format_of
from tpusim.validator.accumulation import product_length
from tpusim.validator.arithmetic_models import exact
from tpusim.validator.differential import NARROW, Opaque, Scrutiny
from tpusim.validator.error_bounds import Bounded, summed_bags
from tpusim.validator.numpy_bounds import apply_ufunc
from tpusim.validator.tolerances import Finding
from tpusim.validator.tracked_array import Tracked
from tpusim.validator.verdict import Verdict, judge, largest_gap, measured, overruled


class Function(NamedTuple):
    """The user's own, and the ways to run it. It is enough that one of them agrees."""

    runner: str
    ways: Sequence[Opaque]


def judge_op(op: Op, operands: list[Any], results: list[Any], **machine: Any) -> Verdict:
    """`op` is a lookup, or a fusion that holds one op and the moves in front of it."""
    if isinstance(op, ops.Lookup) and op.combiner == "mean" and len(operands) > 3:
        return judge(results, _weighted_means, operands, **machine)
    body = op.regions[0] if op.regions else Region(op.operands, [op], op.results)
    if any(isinstance(x, ops.Scatter) and x.result.type.format in NARROW for x in body.ops):
        return judge(
            results, lambda: evaluate(body, operands), [], **machine
        )  # it rounds each turn

    def reference(*arrays: Any) -> list[Any]:
        known = dict(zip(body.parameters, arrays, strict=True))
        for inner in body.ops:
            known[inner.result] = _evaluated(inner, [known[x] for x in inner.operands])
        return [known[x] for x in body.results]

    length = max(map(product_length, body.ops))
    inputs = range(len(operands)) if length else ()
    return judge(results, reference, operands, dot_inputs=inputs, dot_length=length, **machine)


def judge_graph(
    scrutiny: Scrutiny, originals: Sequence[Any] | None, steps: Sequence[Verdict]
) -> Verdict:
    """The errors of the outputs from end to end, with the verdict of the worst of the `steps`."""
    expected = scrutiny.held
    ideal = scrutiny.exact if originals is None else scrutiny.shadow.run(exact, originals)
    with np.errstate(all="ignore"):
        whole = measured(scrutiny.outputs, [Bounded(x, None, format_of(x.dtype)) for x in expected])
    worst = max(steps, key=severity, default=replace(whole, ok=True, bound_used=0.0))
    return replace(
        whole,
        ok=worst.ok,
        bound_used=worst.bound_used,
        worst_index=worst.worst_index,
        worst_output=worst.worst_output,
        problem=worst.problem,
        rounding_error=max(map(largest_gap, expected, ideal), default=0.0),
        unchecked=sum(verdict.unchecked for verdict in steps),
    )


def severity(verdict: Verdict) -> tuple[bool, float]:
    return not verdict.ok, verdict.bound_used


def judge_function(verdict: Verdict, scrutiny: Scrutiny, function: Function) -> tuple[Verdict, str]:
    """The verdict, failed if the graph is not the function; and what came of running that."""
    subject, errors = f"the function, run by {function.runner},", []
    formulas: list[Finding] = []
    roundings: list[Finding] = []
    scrutiny.exact  # noqa: B018  # shows whether its loops end in float64
    for way in function.ways:
        if way.takes_float64 and scrutiny.shadow.was_cut_off:
            continue
        try:
            wanted = way.run(scrutiny.shadow.args)
        except Error as error:
            errors.append(error)
            continue
        with np.errstate(all="ignore"):
            if not any(x.ok for x in formulas):
                formulas.append(scrutiny.opaque_formula(wanted, way))
            if not any(x.ok for x in roundings):
                roundings.append(_casts(scrutiny, wanted))
        if min(formulas).ok and min(roundings).ok:
            return verdict, f"{subject} agrees"
        if len(formulas) == 2 and way.takes_float64 and not min(formulas).ok:
            break  # a coarser run could only hide the fault
    if formulas:
        finding, fault = min(formulas), "differs from"
        if finding.ok:
            finding, fault = min(roundings), "rounds more coarsely than"
        failed = overruled(verdict, finding, f"it {fault} {subject[:-1]}")
        return failed if verdict.ok else verdict, f"{subject} gives other results"
    outcome = f"{subject} {errors[0]}"
    # The machine clamps an index that NumPy refuses, and other shapes are other results.
    if verdict.ok and all(isinstance(x.__cause__, IndexError | None) for x in errors):
        return replace(verdict, ok=False, problem=outcome), outcome
    return verdict, outcome if not verdict.ok else f"not compared: {outcome}"


def _casts(scrutiny: Scrutiny, wanted: Sequence[Bounded]) -> Finding:
    """A cast changes no formula, so one that the function does not have shows only as noise."""
    given = {format_of(x.dtype) for x in scrutiny.shadow.args} & set(NARROW)
    made = {x.type.format for op in scrutiny.shadow.region.walk() for x in op.results}
    if made & set(NARROW) <= given or scrutiny.is_plainly_right(wanted):
        return Finding(0.0)
    values, bounds = [x.value for x in wanted], [math.inf] * len(wanted)
    return scrutiny.rounding(values, given, bounds, wanted)


def _evaluated(op: Op, operands: list[Any]) -> Any:
    """So that each function of the ALU answers for its own error, and a sum for its own depth."""
    tracked = [x for x in operands if isinstance(x, Tracked)]
    if tracked and op.has(Trait.TRANSCENDENTAL):
        given = (x.bounded if isinstance(x, Tracked) else x for x in operands)
        return Tracked(apply_ufunc(op.opcode, op.evaluate, *given), tracked[0].mxu)
    return op.evaluate(*operands)


def _weighted_means(table: Any, ids: Any, offsets: Any, weights: Any) -> Any:
    """Tracked, since weights that nearly cancel magnify the rounding of their sum."""
    sizes, gains = np.diff(np.asarray(offsets)), weights[:, None]
    sums, totals = (
        Tracked(summed_bags(x.bounded, sizes), x.mxu) for x in (gains * table[ids], gains)
    )
    return np.where(totals == 0, 0, sums / totals)
