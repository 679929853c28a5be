"""`validate`: runs a program, picks the checks that suit it, and gathers their results."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.chips import Chip
from tpusim.engines.fast.anomaly_counter import AnomalyCounter, Tally
from tpusim.errors import Error
from tpusim.importers.program_files import LoadedProgram
from tpusim.ir import Op, Region, Shape, Trait, ops
from tpusim.ir.source_locations import collected_warnings
from tpusim.numerics.formats import BOOL, HostArray, format_of
from tpusim.report import numerics
from tpusim.runtime.compiled import Compiled, compile_for
from tpusim.runtime.execution import Execution
from tpusim.runtime.executions import start
from tpusim.runtime.graph_walk import MAX_LAUNCHES
from tpusim.runtime.options import Options, check_options
from tpusim.runtime.result import Result
from tpusim.runtime.run import execute, result_of
from tpusim.runtime.slices.slice_execution import SliceExecution
from tpusim.runtime.slices.spanning_kernels import run_together
from tpusim.trace.arguments import Program, admit_arguments, flat_program, flatten, is_from_jax
from tpusim.trace.context import SLICE, setting
from tpusim.trace.graph_tracer import trace
from tpusim.validator.accumulation import all_ops, dot_inputs_of, sum_depth
from tpusim.validator.differential import DifferentialTest
from tpusim.validator.dot_bounds import PRECISIONS, MxuModel
from tpusim.validator.float64_interpreter import Float64Interpreter
from tpusim.validator.graph_checks import check_function, check_graph, check_op, severity
from tpusim.validator.numpy_bounds import WRAPS
from tpusim.validator.pallas_reference import check_interpreted
from tpusim.validator.references import Reference
from tpusim.validator.user_functions import user_function, with_flat_results
from tpusim.validator.verdict import Verdict, check_outputs

_SPARE_ITERATIONS = 64  # for a loop that converges later in float64
_MEASURED_AS = {"divide": "reciprocal"}  # on silicon, only 1 / x has been measured


@dataclass(frozen=True, repr=False)
class Validation(Verdict):
    """The first look at `overflows`, `underflows` or `nans` runs the program again, op by op."""

    result: Result
    _recount: Callable[[], tuple[dict[str, Tally], Result]] = field(compare=False)
    worst_op: str = ""  # if ops were checked one by one, the one that `worst_index` points into
    end_to_end: str = ""  # in that case, the outcome of running the function itself
    # By format and function, the most that the real chip is off; `None` if that is not known.
    silicon_ulps: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def overflows(self) -> Tally:
        return self._tallies["overflows"]

    @property
    def underflows(self) -> Tally:
        return self._tallies["underflows"]

    @property
    def nans(self) -> Tally:
        return self._tallies["nans"]

    def to_dict(self) -> dict[str, Any]:
        tallies = {kind: x.to_dict() for kind, x in self._tallies.items()}
        texts = {"worst_op": self.worst_op, "end_to_end": self.end_to_end}
        extras = {name: text for name, text in texts.items() if text}
        return super().to_dict() | tallies | extras | {"silicon_ulps": dict(self.silicon_ulps)}

    def __getstate__(self) -> dict[str, object]:
        """The counts are taken now, because the program may not be picklable."""
        return {**vars(self), "_tallies": self._tallies, "_recount": None}

    def __repr__(self) -> str:
        return numerics.validation_text(self.to_dict())

    def _repr_html_(self) -> str:
        return numerics.validation_html(self.to_dict())

    @cached_property
    def _tallies(self) -> dict[str, Tally]:
        return self._recount()[0]


def validate(
    fn: Program,
    *args: Any,
    reference: Reference | None = None,
    originals: Sequence[Any] | None = None,
    **run_options: Any,
) -> Validation:
    """Run `fn(*args)` and compare it with `reference(*args)` in float64.

    Library kernels carry their own reference, and a NumPy function is its own: each of its ops is
    checked alone, and the whole against the function as NumPy or JAX runs it. A Pallas kernel is
    checked against Pallas' interpreter. With a `topology`, the reference takes the whole arrays.
    `originals` are the arguments before you cast them, so that `rounding_error` and
    the counts can include the cast.
    """
    if not isinstance(originals, Sequence | None):
        raise Error("originals must be a list, with one array for each input")
    originals = None if originals is None else flat_program(fn, originals)[1]
    reference = reference and flat_program(reference, args, order_of=fn)[0]
    is_jax, is_loaded = is_from_jax(fn), isinstance(fn, LoadedProgram)
    fn, args = flat_program(fn, args)
    options, admitted = check_options(**run_options), admit_arguments(args)
    require_values(admitted)
    before = list(map(np.array, args if originals is None else originals))
    if [x.shape for x in before] != [x.shape for x in admitted]:
        raise Error("originals must hold one array for each input, with that input's shape")
    compiled = compile_for(fn, admitted, options)
    if compiled._lacks_weights:
        raise Error("the model's weights have no values to validate; load it with its weights")
    by_op = not (reference or _stated_reference(fn) or _has_kernels(compiled._region))
    is_pallas = is_jax and not (reference or by_op or _stated_reference(fn))
    if not (reference or by_op or is_pallas):
        reference = default_reference(fn, admitted, options)
    result, worst_op, end_to_end = execute(compiled, admitted, options), "", ""
    outputs = flatten(fn, result.output)[0]
    # Each iteration of a loop takes the machine at least a kernel, or within a kernel a cycle.
    iterations = (_most_launches(result) if by_op else result.cycles) + _SPARE_ITERATIONS
    empty = {place: x for place, x in enumerate(outputs) if not x.size}
    partition = compiled._partition
    region = partition.region if partition else compiled._region
    program = Float64Interpreter(region, admitted, options.cores, iterations, empty, partition)
    if is_pallas:
        test = DifferentialTest(outputs, program, _error_model(options), shares_constants=True)
        verdict, end_to_end = check_interpreted(fn, result.output, test, options)
    elif reference is None:
        steps = _op_verdicts(fn, admitted, options, outputs)
        worst_op = max(steps, key=lambda step: severity(step[1]), default=[""])[0]
        test = DifferentialTest(outputs, program, _error_model(options), shares_constants=True)
        of_ops = check_graph(test, originals and before, [verdict for _, verdict in steps])
        verdict, end_to_end = of_ops, "not compared: a program from a file has no function to run"
        if not is_loaded:
            function = user_function(fn, admitted, result.output, is_jax)
            verdict, end_to_end = check_function(of_ops, test, function)
        worst_op = worst_op if verdict is of_ops else ""
    else:
        is_unlimited = any(isinstance(op, ops.Loop | ops.BagOp) for op in region.walk())
        depth = math.inf if is_unlimited else sum(map(sum_depth, compiled._kernels))
        depth += sum(
            op.members for op in region.walk() if isinstance(op, ops.Collective) and op.fold
        )
        mxu = _error_model(options, depth)
        mxu.dot_inputs, mxu.dot_length = dot_inputs_of(region)
        flat, imported = with_flat_results(reference, result.output), is_jax or is_loaded
        check = partial(check_outputs, originals=originals, program=program, is_imported=imported)
        verdict = check(outputs, flat, admitted, replace(mxu, formats=set()))
        if not verdict.ok and any(_is_narrow_integer(x) for x in (*admitted, *outputs)):
            with setting(WRAPS, True):  # the reference may count on NumPy's wrap-around
                wrapped = check(outputs, flat, admitted, mxu)
            verdict = wrapped if wrapped.ok else verdict
    # Copies, since the caller may change its arrays before the census is taken.
    kept = admit_arguments(tuple(before if originals is None else map(np.array, args)))
    recount = partial(take_census, compiled, kept, before, options)
    return Validation(
        **vars(verdict),
        result=result,
        _recount=recount,
        worst_op=worst_op,
        end_to_end=end_to_end,
        silicon_ulps=_silicon_ulps(compiled._region, options.chip),
    )


def _most_launches(result: Result) -> int:
    chips = result._slice.results.values() if result._slice else [result]
    return max(len(own.kernels) for own in chips)


def _is_narrow_integer(x: HostArray) -> bool:
    fmt = format_of(x.dtype)
    return not fmt.is_float and fmt.bits < 32 and fmt is not BOOL


def _error_model(options: Options, depth: float = math.inf) -> MxuModel:
    return MxuModel(options.chip.mxu_size, PRECISIONS[options.precision], depth)


def _silicon_ulps(region: Region, chip: Chip) -> dict[str, float | None]:
    used = {
        f"{op.result.type.format}.{_MEASURED_AS.get(op.opcode, op.opcode)}"
        for op in all_ops(region)
        if op.has(Trait.TRANSCENDENTAL)
    }
    return {name: chip.ulps.get(name) for name in sorted(used)}


@collected_warnings()
def _op_verdicts(
    fn: Program, args: list[HostArray], options: Options, fused: list[HostArray]
) -> list[tuple[str, Verdict]]:
    """A verdict on each op of an unfused run, and a failure if `fused` has other bits."""
    options, steps = replace(options, fuse=False, engine="fast"), []
    compiled = compile_for(fn, args, options)

    def watch(op: Op, operands: list[HostArray], results: list[HostArray]) -> None:
        name = f"{op.name if isinstance(op, ops.Fusion) else op.opcode} at {op.source}"
        depth = sum_depth(compiled._launches[op].kernel) if op in compiled._launches else math.inf
        steps.append((name, check_op(op, operands, results, _error_model(options, depth))))

    execution = start(compiled, args, options, watch)
    with redirect_stdout(None):
        execution.run()
    unfused = flatten(fn, execution.output())[0]
    pairs = zip(fused, unfused, strict=True)
    if any(np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in pairs):
        problem = "a second trace, run without fusion, gives other bits; seed any random numbers"
        failed = replace(steps[0][1], ok=False, bound_used=math.inf, problem=problem)
        steps.append(("fusion", failed))
    return steps


def require_values(args: Sequence[object]) -> None:
    if any(isinstance(arg, Shape) for arg in args):
        raise Error("validation needs values; pass arrays instead of shapes")


@collected_warnings()
def take_census(
    compiled: Compiled,
    args: list[HostArray],
    originals: Sequence[ArrayLike],
    options: Options,
    counts_wraps: bool = True,
) -> tuple[dict[str, Tally], Result]:
    """Run the program op by op, and count its overflows, underflows and NaNs."""
    census, execution = AnomalyCounter(counts_wraps), start(compiled, args, options)
    census.add_inputs(args, originals)
    while not execution.done:
        if isinstance(execution, Execution):
            execution.finish(census.run(execution.launch()))
        else:
            _count_next_kernels(census, execution)
    return census.tallies, result_of(execution)


def _count_next_kernels(census: AnomalyCounter, execution: SliceExecution) -> None:
    if not (chips := execution.runnable):
        run_together(list(execution.executions.values()), execution.links, census.run_on_slice)
    for own in map(execution.executions.__getitem__, chips):
        own.finish(census.run(own.launch()))
    execution.advance()


def default_reference(
    fn: Program, args: list[HostArray], options: Options, interprets_kernels: bool = False
) -> Reference:
    """The reference that a program states, or else its graph in float64."""
    if stated := _stated_reference(fn):
        return stated
    with setting(SLICE, options.slice):
        region = trace(fn, args, options.target).region
    if _has_kernels(region) and not interprets_kernels:
        raise Error(
            "the program has no NumPy reference to check against; pass reference=, or decorate "
            "it with tl.with_reference"
        )
    return lambda *arrays: Float64Interpreter(region, arrays, options.cores, MAX_LAUNCHES).run()


def _has_kernels(region: Region) -> bool:
    return any(isinstance(op, ops.KernelCall) for op in region.walk())


def _stated_reference(fn: Program) -> Reference | None:
    """The one from `tl.with_reference`, given those of the program's keywords that it takes."""
    keywords = fn.keywords if isinstance(fn, partial) else {}
    reference = getattr(fn.func if isinstance(fn, partial) else fn, "reference", None)
    if reference is None:
        return None
    taken = inspect.signature(reference).parameters
    shared = {name: value for name, value in keywords.items() if name in taken}
    return partial(reference, *getattr(fn, "args", ()), **shared)
