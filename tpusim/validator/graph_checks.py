"""Checks for a graph that has no reference: op by op, and against its own function.

A bound carried through a whole model grows until it says nothing. So each op is checked alone, on
the operands that the machine really gave it. That cannot show a fault in the graph itself, so the
graph must also give what the function gives when NumPy or JAX runs it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Op, Region, Trait, ops
from tpusim.ir.evaluator import evaluate
from tpusim.numerics.formats import HostArray, format_of
from tpusim.validator.differential import NARROW, DifferentialTest
from tpusim.validator.dot_bounds import MxuModel
from tpusim.validator.error_bounds import Arrays, Interval, Intervals, summed_bags
from tpusim.validator.error_metrics import max_difference
from tpusim.validator.numpy_bounds import apply_ufunc
from tpusim.validator.table_updates import updated_tables
from tpusim.validator.tolerances import WorstError
from tpusim.validator.tracked_array import TrackedArray
from tpusim.validator.user_functions import UserFunction
from tpusim.validator.verdict import Verdict, check_bounds, check_outputs, overridden


def check_op(op: Op, operands: list[HostArray], results: list[HostArray], mxu: MxuModel) -> Verdict:
    """`op` is on bags, or is a fusion that holds one op and the data movement in front of it."""
    if isinstance(op, ops.TableUpdate):
        return check_outputs(results, partial(updated_tables, op), operands, mxu)
    if isinstance(op, ops.Lookup) and op.combiner == "mean" and len(operands) > 3:
        return check_outputs(results, _weighted_means, operands, mxu)
    body = op.regions[0] if op.regions else Region(op.operands, [op], op.results)
    if any(isinstance(x, ops.Scatter) and x.result.type.format in NARROW for x in body.ops):
        # It rounds after each update, as the evaluator does.
        return check_outputs(results, lambda: evaluate(body, operands), [], mxu)

    def reference(*arrays: HostArray) -> list[HostArray]:
        values = dict(zip(body.parameters, arrays, strict=True))
        for inner in body.ops:
            values[inner.result] = _evaluated(inner, [values[x] for x in inner.operands])
        return [values[x] for x in body.results]

    length = max((x.depth for x in body.ops if isinstance(x, ops.Contraction)), default=0)
    mxu.dot_inputs, mxu.dot_length = range(len(operands)) if length else (), length
    return check_outputs(results, reference, operands, mxu)


def check_graph(
    test: DifferentialTest, originals: Arrays | None, steps: Sequence[Verdict]
) -> Verdict:
    """The errors of the outputs from end to end, with the verdict of the worst of the `steps`."""
    expected = test.mxu_rounded
    ideal = test.exact if originals is None else test.program.run(args=originals)
    wanted = [Interval(x, None, format_of(x.dtype)) for x in expected]
    with np.errstate(all="ignore"):
        overall = check_bounds(test.outputs, wanted)
    worst = max(steps, key=severity, default=replace(overall, ok=True, bound_used=0.0))
    return replace(
        overall,
        ok=worst.ok,
        bound_used=worst.bound_used,
        worst_index=worst.worst_index,
        worst_output=worst.worst_output,
        problem=worst.problem,
        rounding_error=max(map(max_difference, expected, ideal), default=0.0),
        unchecked=sum(verdict.unchecked for verdict in steps),
    )


def severity(verdict: Verdict) -> tuple[bool, float]:
    return not verdict.ok, verdict.bound_used


def check_function(
    verdict: Verdict, test: DifferentialTest, function: UserFunction
) -> tuple[Verdict, str]:
    """The verdict, failed if the graph differs from the function; and the outcome in words."""
    subject, errors = f"the function, run by {function.runner},", []
    formulas, roundings = list[WorstError](), list[WorstError]()
    test.exact  # noqa: B018  # shows whether its loops end in float64
    for variant in function.variants:
        if variant.takes_float64 and test.program.was_cut_off:
            continue
        try:
            wanted = variant.run(test.program.args)
        except Error as error:
            errors.append(error)
            continue
        with np.errstate(all="ignore"):
            if not any(x.ok for x in formulas):
                formulas.append(test.black_box_formula(wanted, variant))
            if not any(x.ok for x in roundings):
                roundings.append(_extra_casts(test, wanted))
        if min(formulas).ok and min(roundings).ok:
            return verdict, f"{subject} agrees"
        if len(formulas) == 2 and variant.takes_float64 and not min(formulas).ok:
            break  # a coarser run could only hide the fault
    if formulas:
        worst, fault = min(formulas), "differs from"
        if worst.ok:
            worst, fault = min(roundings), "rounds more coarsely than"
        failed = overridden(verdict, worst, f"it {fault} {subject[:-1]}")
        return failed if verdict.ok else verdict, f"{subject} gives other results"
    outcome = f"{subject} {errors[0]}"
    # The machine clamps an index that NumPy refuses, and other shapes are other results.
    if verdict.ok and all(isinstance(x.__cause__, IndexError | None) for x in errors):
        return replace(verdict, ok=False, problem=outcome), outcome
    return verdict, outcome if not verdict.ok else f"not compared: {outcome}"


def _extra_casts(test: DifferentialTest, wanted: Intervals) -> WorstError:
    """A cast changes no formula, so one that the function does not have shows only as noise."""
    given = {format_of(x.dtype) for x in test.program.args} & set(NARROW)
    used = {x.type.format for op in test.program.region.walk() for x in op.results}
    if used & set(NARROW) <= given or test.is_within_f32_noise(wanted):
        return WorstError(0.0)
    values, bounds = [x.value for x in wanted], [math.inf] * len(wanted)
    return test.rounding(values, given, bounds, wanted)


def _evaluated(op: Op, operands: list[Any]) -> Any:
    """`op.evaluate`, except that a transcendental gets the ALU's own error for that function."""
    tracked = [x for x in operands if isinstance(x, TrackedArray)]
    if tracked and op.has(Trait.TRANSCENDENTAL):
        given = (x.interval if isinstance(x, TrackedArray) else x for x in operands)
        return TrackedArray(apply_ufunc(op.opcode, op.evaluate, *given), tracked[0].mxu)
    return op.evaluate(*operands)


def _weighted_means(
    table: TrackedArray, ids: TrackedArray, offsets: TrackedArray, weights: TrackedArray
) -> HostArray:
    """Tracked, since weights that nearly cancel magnify the rounding of their sum."""
    sizes, scales = np.diff(np.asarray(offsets)), weights[:, None]
    terms = scales * table[ids], scales
    sums, totals = (TrackedArray(summed_bags(x.interval, sizes), x.mxu) for x in terms)
    return np.where(totals == 0, 0, sums / totals)
