"""From a Python function and its arguments to a graph."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from types import FunctionType
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.ir import Region, Shape, Source, ops
from tpusim.ir.builder import literal, recording, sourced_from
from tpusim.ir.source_locations import cache_with_warnings, located, located_errors, user_source
from tpusim.numerics.formats import HostArray
from tpusim.trace import captures
from tpusim.trace.arguments import Program, Rebuild, _innermost, flatten, is_from_jax, without_empty
from tpusim.trace.boolean_masks import Selection
from tpusim.trace.context import MESH_AXES, SLICE, TARGET, Target, setting
from tpusim.trace.foreign_programs import WrongImporter, named_frameworks, wrong_importer
from tpusim.trace.one_hot import indexable_tables
from tpusim.trace.promotion import CAPTURE, as_value
from tpusim.trace.tracer import Array
from tpusim.trace.widening import held_format, widened_if_need_be

_ARRAYS = Array | Selection | np.ndarray | np.generic
_SETTINGS = (int, str, type, np.dtype, type(None))  # whose equal values trace alike


class TracedProgram(NamedTuple):
    region: Region
    rebuild: Rebuild  # gives results their container


def trace(fn: Program, args: Sequence[Shape | HostArray], target: Target) -> TracedProgram:
    """A user's function may read anything, so it is traced each time. The library's are pure."""
    types = tuple(Shape(arg.shape, arg.dtype) for arg in args)
    function, keywords = (fn.func, fn.keywords) if type(fn) is partial and not fn.args else (fn, {})
    # Not `__module__`, which `functools.wraps` would copy to a user's wrapper.
    module = function.__globals__.get("__name__") if isinstance(function, FunctionType) else None
    is_ours = str(module).startswith("tpusim.kernels.")
    is_on_one_chip = SLICE.get() is None and MESH_AXES.get(None) is None
    if is_ours and is_on_one_chip and all(isinstance(x, _SETTINGS) for x in keywords.values()):
        return trace_library(function, types, target, **keywords)
    return _traced(fn, types, target)


@cache_with_warnings(maxsize=64)
def trace_library(
    fn: Program, types: tuple[Shape, ...], target: Target, /, **keywords: object
) -> TracedProgram:
    return _traced(partial(fn, **keywords), types, target)


@contextmanager
def tracing(types: Sequence[Shape], definition: Source | None = None) -> Iterator[Region]:
    """Record a user's program. An error with no line of its own cites the `definition`."""
    with (
        recording(types, in_kernel=False) as region,
        setting(CAPTURE, literal),
        located_errors(definition),
        captures.scope(),
        indexable_tables(),
    ):
        yield region


def _traced(fn: Program, types: Sequence[Shape], target: Target) -> TracedProgram:
    _require_callable(fn, len(types))
    attempt = partial(_recorded, fn, types, target)
    return attempt() if is_from_jax(fn) else widened_if_need_be(attempt)


def _recorded(fn: Program, types: Sequence[Shape], target: Target) -> TracedProgram:
    with tracing(types, _definition(fn)) as region, setting(TARGET, target):
        with sourced_from(_definition(fn)):
            inputs = [as_value(Array(x), held_format(x.type.format)) for x in region.parameters]
        with _pointing_to_importers(fn):
            returned = fn(*map(Array, inputs))
        results, rebuild = flatten(fn, returned)
        known = all(isinstance(x, _ARRAYS | int | float) for x in results)
        arrays = any(isinstance(x, _ARRAYS) for x in results)
        if isinstance(returned, list | tuple) and not returned:
            arrays = _may_give_nothing(fn, region)
        if not known or not (arrays or any(isinstance(op, ops.Expect) for op in region.walk())):
            problem = f"the program must return arrays that it computes, not {returned!r}"
            hint = "; if it is the body of a kernel, wrap it in tl.kernel" * (returned is None)
            raise located(Error(problem + hint), _definition(fn))
        results, rebuild = without_empty(results, rebuild)
        region.results = tuple(map(as_value, results))
    return TracedProgram(region, rebuild)


def _may_give_nothing(fn: Program, region: Region) -> bool:
    """A kernel may have no outputs, and the results of a program from a file may all be empty."""
    return hasattr(fn, "input_types") or any(isinstance(op, ops.KernelCall) for op in region.walk())


@contextmanager
def _pointing_to_importers(fn: Program) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_from_jax(fn) or isinstance(error, WrongImporter):
            raise
        if problem := wrong_importer(_innermost(fn), error):
            raise located(problem, user_source()) from error
        # A tensor's method or keyword, such as `x.unsqueeze(0)` or `x.sum(dim=0)`.
        is_misuse = isinstance(error, AttributeError | TypeError) and len(error.args) == 1
        for named in named_frameworks(_innermost(fn)) if is_misuse else ():
            error.args = (f"{error}; for {named.name}, pass tpusim.{named.importer}(function)",)
        raise


def _definition(fn: Program) -> Source | None:
    code = getattr(fn.func if isinstance(fn, partial) else fn, "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else None


def _require_callable(fn: Program, inputs: int) -> None:
    if not callable(fn):
        fix = "; read a file with tpusim.load(path)" * isinstance(fn, str | PathLike)
        raise Error(f"a program is a function, such as tpusim.kernels.matmul, not {fn!r}{fix}")
    keywords = fn.keywords if isinstance(fn, partial) else {}
    try:
        signature = inspect.signature(fn.func if isinstance(fn, partial) else fn)
    except ValueError:
        return
    parameters = signature.parameters.values()
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        known = [p.name for p in parameters if p.default is not p.empty]
        for name in keywords.keys() - signature.parameters.keys():
            raise Error(f"unknown parameter {name!r}; {suggest(name, known)}")
    try:
        signature.bind(*getattr(fn, "args", ()), *range(inputs), **keywords)
    except TypeError as problem:
        raise Error(f"the program cannot take {inputs} inputs: {problem}") from None
