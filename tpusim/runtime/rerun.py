"""A way to time a program again with something changed, which keeps none of its large arrays."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tpusim.ir import Shape, Value
from tpusim.numerics.formats import Format, format_of
from tpusim.profiler.advice import Timed
from tpusim.runtime.compiled import Argument, Compiled, compile_for
from tpusim.runtime.execution import Execution
from tpusim.runtime.result import summarize
from tpusim.runtime.timing_inputs import may_affect_timing


class Rerun:
    def __init__(self, execution: Execution) -> None:
        compiled = execution.compiled
        self._fn, self._options = compiled._fn, execution.options
        pairs = zip(execution.args, compiled._optimized.parameters, strict=True)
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
    def formats(self) -> list[Format]:
        return [format_of(arg.dtype) for arg in self._args if _is_float_matrix(arg)]

    def __call__(
        self, keywords: Mapping[str, object], dtype: Format | None = None, **run_options: Any
    ) -> Timed:
        options = replace(self._options, engine="fast", **run_options)
        args = [
            Shape(arg.shape, dtype) if dtype and _is_float_matrix(arg) else arg
            for arg in self._args
        ]
        compiled = compile_for(partial(self._fn, **keywords), args, options)
        return summarize(Execution(compiled, args, options).run(), None)._timed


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
