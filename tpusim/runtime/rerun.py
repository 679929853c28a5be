"""Times a program again with something changed, for advice.

Advice says what to type, so a trial makes its change through the public API, as a user would.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

import numpy as np

import tpusim
from tpusim.ir import Shape, Value
from tpusim.ir.source_locations import ignored_warnings
from tpusim.numerics.formats import Format, format_of
from tpusim.profiler.trials import Change, Input, Timed
from tpusim.runtime.compiled import Argument, Compiled, compile_for
from tpusim.runtime.executions import start, summed_up
from tpusim.runtime.garbage import GAPS_ARE_ERRORS
from tpusim.runtime.options import Options
from tpusim.runtime.timing_inputs import may_affect_timing
from tpusim.trace.arguments import Program, _Flat, _innermost, caller_positions
from tpusim.trace.context import setting


class Rerun:
    """It keeps only the inputs that may affect timing."""

    def __init__(self, compiled: Compiled, args: Sequence[Argument], options: Options) -> None:
        self._fn, self._options = compiled._fn, options
        pairs = zip(args, compiled._lowered.region.parameters[: len(args)], strict=True)
        self._args = [_stand_in(arg, parameter, compiled) for arg, parameter in pairs]

    @property
    def keywords(self) -> dict[str, object]:
        try:
            parameters = list(inspect.signature(self._fn).parameters.values())
        except ValueError:
            parameters = []
        given = {p.name: p.default for p in parameters if p.default is not p.empty}
        given |= self._fn.keywords if isinstance(self._fn, partial) else {}
        return {name: int(x) if isinstance(x, np.integer) else x for name, x in given.items()}

    @property
    def inputs(self) -> list[Input]:
        pairs = zip(self._args, caller_positions(self._fn, len(self._args), ()), strict=True)
        return [Input(Shape(x.shape, x.dtype), at, at in self._options.donate) for x, at in pairs]

    @property
    def formats(self) -> list[Format]:
        return [format_of(arg.dtype) for arg in self._args if _is_float_matrix(arg)]

    @property
    def has_f32_module(self) -> bool:
        return getattr(_innermost(self._fn), "has_f32_module", False)

    def __call__(self, change: Change) -> Timed:
        options = replace(self._options, engine="fast", **change.options)
        args = [_changed(arg, at, change) for at, arg in enumerate(self._args)]
        fn = _rewrapped(self._fn, methodcaller("in_bf16")) if change.narrows_module else self._fn
        if change.quantize:
            recipe = change.quantize["weights"], change.quantize.get("activations")
            fn = _rewrapped(fn, lambda inner: tpusim.quantize(inner, *recipe))
        with (
            ignored_warnings(),
            warnings.catch_warnings(action="ignore"),
            setting(GAPS_ARE_ERRORS, True),
        ):
            compiled = compile_for(partial(fn, **change.keywords), args, options)
            execution = start(replace(compiled, _is_for_timing=True), args, options)
            return summed_up(execution.run())._timed


def _changed(arg: Argument, number: int, change: Change) -> Argument:
    shape = change.shapes.get(number, arg.shape)
    if isinstance(arg, Shape):
        return Shape(shape, change.dtype if change.dtype and _is_float_matrix(arg) else arg.format)
    return np.resize(arg, shape) if shape != arg.shape else arg


def _rewrapped(fn: Program, wrap: Callable[[Program], Program]) -> Program:
    """The same flat program, around a changed form of the user's own."""
    if isinstance(fn, partial):
        return partial(_rewrapped(fn.func, wrap), *fn.args, **fn.keywords)
    if not isinstance(fn, _Flat):
        return wrap(fn)
    flat = copy.copy(fn)
    flat.func = _rewrapped(fn.func, wrap)
    return flat


def _stand_in(arg: Argument, parameter: Value, compiled: Compiled) -> Argument:
    if isinstance(arg, Shape):
        return arg
    # Every run pays for these copies, so skip an array that the compiler knows controls nothing.
    is_kept = may_affect_timing(arg.shape, parameter.type.format) and (
        arg.size == 1 or parameter in compiled._control_dependent
    )
    return arg.copy() if is_kept else Shape(arg.shape, arg.dtype)


def _is_float_matrix(arg: Argument) -> bool:
    return isinstance(arg, Shape) and arg.format.is_float and arg.ndim > 1
