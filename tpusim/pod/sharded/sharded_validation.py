"""`pod.validate`: a sharded run, checked against the same program on one chip."""

import math
from numbers import Real
from typing import Any

import numpy as np

import tpusim
from tpusim.errors import Error
from tpusim.numerics.formats import HostArray, format_of
from tpusim.pod.sharded.sharded_result import Comparison
from tpusim.pod.sharded.sharded_run import run
from tpusim.runtime.options import check_options
from tpusim.trace.arguments import Program, admit_arguments, flat_program, flatten
from tpusim.trace.graph_tracer import trace
from tpusim.validator.error_metrics import max_difference
from tpusim.validator.floats import finite_abs
from tpusim.validator.validate import require_values

# Sharding reorders sums, and so some later roundings go the other way.
NARROW_TOLERANCE = 2**-6  # two ULPs of bf16
F32_TOLERANCE = 2**-15

_RUN_OPTIONS = ("chip", "engine", "precision", "fuse", "cores")


def validate(fn: Program, *args: Any, tolerance: float | None = None, **options: Any) -> Comparison:
    """Run `fn(*args)` as `pod.run` does, with its options, and compare that with `tpusim.run`.

    Integers must be equal. A float may differ by `tolerance` times the largest value of its output,
    and the scale of a whole output by about a quarter of that.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise Error(f"tolerance is {tolerance!r:.40}; give a share from 0, such as 0.001")
    fn, args = flat_program(fn, args)
    require_values(admitted := admit_arguments(args))
    sharded = run(fn, *admitted, **options)
    own = {name: value for name, value in options.items() if name in _RUN_OPTIONS}
    alone = tpusim.run(fn, *admitted, **own)
    if tolerance is None:
        checked = check_options(**own)
        graph = trace(fn, admitted, checked.target).region
        values = (*graph.parameters, *(value for op in graph.walk() for value in op.results))
        narrow = any(x.type.format.is_float and x.type.format.packing > 1 for x in values)
        rounds = narrow or (alone.flops and checked.precision == "default")
        tolerance = NARROW_TOLERANCE if rounds else F32_TOLERANCE
    pairs = list(zip(flatten(fn, sharded.output)[0], flatten(fn, alone.output)[0], strict=True))
    absolute, relative = map(max, zip(*(_errors(*pair) for pair in pairs), strict=True))
    bias = max((_bias(*pair, tolerance) for pair in pairs), key=abs)
    return Comparison(absolute, relative, float(tolerance), sharded, bias)


def _bias(ours: HostArray, theirs: HostArray, tolerance: float) -> float:
    """How far an output is off in scale, if that is more than its roundings could average to."""
    if ours.shape != theirs.shape:
        return 0.0
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    known = np.isfinite(a) & np.isfinite(b)
    a, b = a[known], b[known]
    if not b.any():
        return 0.0
    bias = float((a - b) @ b / (b @ b))
    return bias if abs(bias) > tolerance * (1 / 4 + len(np.unique(b)) ** -0.5) else 0.0


def _errors(ours: HostArray, theirs: HostArray) -> tuple[float, float]:
    """The largest error, and that over the largest value."""
    if ours.shape != theirs.shape:
        return math.inf, math.inf
    worst = max_difference(ours, theirs)
    scale = float(finite_abs(theirs).max(initial=0)) * format_of(theirs.dtype).is_float
    return worst, worst / scale if scale else math.inf if worst else 0.0
