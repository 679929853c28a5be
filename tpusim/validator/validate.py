"""`validate`: a run, judged against NumPy."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tpusim.engines.fast.census import Census, Tally
from tpusim.errors import Error
from tpusim.importers.program_files import LoadedProgram
from tpusim.ir import ops
from tpusim.ir.graph import Buffer, Op, Region, Value
from tpusim.ir.types import Shape
from tpusim.report import numerics
from tpusim.runtime.compiled import Compiled, compile_for
from tpusim.runtime.execution import MOST_LAUNCHES, Execution
from tpusim.runtime.options import Options, check_options
from tpusim.runtime.result import Result
from tpusim.runtime.run import execute
from tpusim.trace.arguments import admit_arguments, flat_program, flatten, has_own_types
from tpusim.trace.graph_tracer import trace
from tpusim.validator.accumulation import sum_depth
from tpusim.validator.arithmetic_models import exact
from tpusim.validator.differential import Scrutiny
from tpusim.validator.dot_bounds import PRECISIONS, Mxu
from tpusim.validator.graph_reference import judge_function, judge_graph, judge_op, severity
from tpusim.validator.shadow import Shadow
from tpusim.validator.silicon import silicon_errors
from tpusim.validator.user_functions import own_function, with_flat_results
from tpusim.validator.verdict import Verdict, judge

_SPARE_TURNS = 64  # for a loop that converges later in float64


@dataclass(frozen=True, repr=False)
class Validation(Verdict):
    """The first look at `overflows`, `underflows` or `nans` runs the program again, op by op."""

    result: Result
    _recount: Callable[[], tuple[dict[str, Tally], Result]] = field(compare=False)
    worst_op: str = ""  # if ops were judged one by one, the one that `worst_index` points into
    end_to_end: str = ""  # and then, what came of running the function itself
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

    def __getstate__(self) -> dict[str, Any]:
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
    fn: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    originals: Sequence[Any] | None = None,
    **run_options: Any,
) -> Validation:
    """Run `fn(*args)` and compare it with `reference(*args)` in float64.

    Library kernels carry their own reference, and a NumPy function is its own: each of its ops is
    judged alone, and the whole against the function as NumPy or JAX runs it.
    `originals` are the arguments before you cast them, so that `rounding_error` and
    the counts can include the cast.
    """
    if not isinstance(originals, Sequence | None):
        raise Error("originals must be a list, with one array for each input")
    originals = None if originals is None else flat_program(fn, originals)[1]
    reference = reference and flat_program(reference, args, order_of=fn)[0]
    is_jax, is_loaded = has_own_types(fn), isinstance(fn, LoadedProgram)
    fn, args = flat_program(fn, args)
    options, admitted = check_options(**run_options), admit_arguments(args)
    require_values(admitted)
    before = list(map(np.array, args if originals is None else originals))
    if [x.shape for x in before] != [x.shape for x in admitted]:
        raise Error("originals must hold one array for each input, with that input's shape")
    compiled = compile_for(fn, admitted, options)
    by_op = not (reference or _stated_reference(fn)) and _is_all_graph(compiled._region)
    if not (reference or by_op):
        reference = own_reference(fn, admitted, options)
    result, worst_op, end_to_end = execute(compiled, admitted, options), "", ""
    outputs = flatten(fn, result.output)[0]
    # A turn of a loop takes the machine a kernel, or within one a cycle.
    turns = len(result.kernels) if by_op else result.cycles
    empty = {place: x for place, x in enumerate(outputs) if not x.size}
    shadow = Shadow(compiled._region, admitted, options.cores, turns + _SPARE_TURNS, empty)
    if reference is None:
        steps = _judged_ops(fn, admitted, options, outputs)
        worst_op = max(steps, key=lambda step: severity(step[1]), default=[""])[0]
        mxu = Mxu(options.chip.mxu_size, PRECISIONS[options.precision])
        scrutiny = Scrutiny(outputs, shadow, mxu, shares_constants=True)
        of_ops = judge_graph(scrutiny, originals and before, [verdict for _, verdict in steps])
        verdict, end_to_end = of_ops, "not compared: a program from a file has no function to run"
        if not is_loaded:
            function = own_function(fn, admitted, result.output, is_jax)
            verdict, end_to_end = judge_function(of_ops, scrutiny, function)
        worst_op = worst_op if verdict is of_ops else ""
    else:
        inputs, length = _dots(compiled._region)
        verdict = judge(
            outputs,
            with_flat_results(reference, result.output),
            admitted,
            pass_rows=options.chip.mxu_size,
            precision=options.precision,
            originals=originals,
            dot_inputs=inputs,
            dot_length=length,
            sum_depth=sum(map(sum_depth, compiled._kernels)) + _lookups_depth(compiled._region),
            program=shadow,
            is_imported=is_jax or is_loaded,
        )
    # Copies, since the caller may change its arrays before the census is taken.
    kept = admit_arguments(tuple(before if originals is None else map(np.array, args)))
    recount = partial(take_census, compiled, kept, before, options)
    return Validation(
        **vars(verdict),
        result=result,
        _recount=recount,
        worst_op=worst_op,
        end_to_end=end_to_end,
        silicon_ulps=silicon_errors(compiled._region, options.chip),
    )


def _lookups_depth(region: Region) -> float:
    """Nothing limits the sums of a graph's loops and bags."""
    return math.inf if any(isinstance(op, ops.Loop | ops.Lookup) for op in region.walk()) else 0


def _judged_ops(
    fn: Callable[..., Any], args: list[Any], options: Options, fused: list[Any]
) -> list[tuple[str, Verdict]]:
    """Each op of a run without fusion, and then the fused outputs against that run's."""
    options, steps = replace(options, fuse=False, engine="fast"), []
    machine: dict[str, Any] = {"pass_rows": options.chip.mxu_size, "precision": options.precision}
    compiled = compile_for(fn, args, options)

    def watch(op: Op, operands: list[Any], results: list[Any]) -> None:
        name = f"{op.name if isinstance(op, ops.Fusion) else op.opcode} at {op.source}"
        depth = sum_depth(compiled._launches[op].kernel) if op in compiled._launches else math.inf
        steps.append((name, judge_op(op, operands, results, sum_depth=depth, **machine)))

    execution = Execution(compiled, args, options)
    execution.watch = watch
    with redirect_stdout(None):
        while not execution.done:
            execution.run_kernel()
    unfused = flatten(fn, execution.result().output)[0]
    pairs = zip(fused, unfused, strict=True)
    if any(np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in pairs):
        problem = "a second trace, run without fusion, gives other bits; seed any random numbers"
        steps.append(
            ("fusion", replace(steps[0][1], ok=False, bound_used=math.inf, problem=problem))
        )
    return steps


def require_values(args: Sequence[Any]) -> None:
    if any(isinstance(arg, Shape) for arg in args):
        raise Error("validation needs values; pass arrays instead of shapes")


def take_census(
    compiled: Compiled, args: list[Any], originals: Sequence[Any], options: Options
) -> tuple[dict[str, Tally], Result]:
    census, execution = Census(), Execution(compiled, args, options)
    census.add_inputs(args, originals)
    while not execution.done:
        execution.finish(census.run(*execution.launch()))
    return census.tallies, execution.result()


def own_reference(fn: Callable[..., Any], args: list[Any], options: Options) -> Callable[..., Any]:
    """The reference that a program states, or else its graph in float64."""
    if stated := _stated_reference(fn):
        return stated
    region = trace(fn, args, options.target).region
    if not _is_all_graph(region):
        raise Error(
            "the program has no NumPy reference to check against; pass reference=, or decorate "
            "it with tl.with_reference"
        )
    return lambda *arrays: Shadow(region, arrays, options.cores, MOST_LAUNCHES).run(exact)


def _is_all_graph(region: Region) -> bool:
    return all(not isinstance(op, ops.KernelCall) for op in region.walk())


def _stated_reference(fn: Callable[..., Any]) -> Callable[..., Any] | None:
    """With those of the program's keywords that it takes too."""
    keywords = fn.keywords if isinstance(fn, partial) else {}
    reference = getattr(fn.func if isinstance(fn, partial) else fn, "reference", None)
    if reference is None:
        return None
    taken = inspect.signature(reference).parameters
    shared = {name: value for name, value in keywords.items() if name in taken}
    return partial(reference, *getattr(fn, "args", ()), **shared)


def _dots(region: Region) -> tuple[set[int], int]:
    """The arguments that are loaded straight into a dot, and the longest that a dot can be."""
    inputs, length = set(), 0
    for call in (op for op in region.ops if isinstance(op, ops.KernelCall)):
        kernel = call.kernel
        body = list(kernel.body.walk())
        loaded: dict[Value, Buffer | None]
        loaded = {op.result: op.windows[0].buffer for op in body if isinstance(op, ops.Load)}
        loaded |= {
            op.result: loaded.get(op.operands[1]) for op in body if isinstance(op, ops.Select)
        }
        multiplied = {loaded.get(x) for op in body if isinstance(op, ops.Dot) for x in op.operands}
        for value, operand in zip(call.operands, kernel.inputs, strict=True):
            if operand.block in multiplied and value in region.parameters:
                inputs.add(region.parameters.index(value))
                length = max(length, value.type.shape[-1])
    return inputs, length
