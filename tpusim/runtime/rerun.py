"""A way to time a program again with something changed, which keeps none of its large arrays."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tpusim.ir.types import Shape
from tpusim.numerics.formats import Format
from tpusim.profiler.advice import Timed
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import Options

if TYPE_CHECKING:
    from tpusim.runtime.result import Result

_MOST_STEERING_ELEMENTS = 1 << 18


class Rerun:
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], options: Options) -> None:
        self._fn, self._options, self._args = fn, options, list(map(_stand_in, args))

    @property
    def keywords(self) -> dict[str, Any]:
        try:
            parameters = list(inspect.signature(self._fn).parameters.values())
        except ValueError:
            parameters = []
        given = {p.name: p.default for p in parameters if p.default is not p.empty}
        given |= self._fn.keywords if isinstance(self._fn, partial) else {}
        return {name: int(x) if isinstance(x, np.integer) else x for name, x in given.items()}

    @property
    def formats(self) -> list[Format]:
        return [arg.format for arg in self._args if _is_float_matrix(arg)]

    def __call__(
        self, keywords: Mapping[str, Any], dtype: Format | None = None, **run_options: Any
    ) -> Timed:
        from tpusim.runtime.execution import Execution  # which imports this module

        options = replace(self._options, engine="fast", **run_options)
        args = [
            Shape(arg.shape, dtype) if dtype and _is_float_matrix(arg) else arg
            for arg in self._args
        ]
        compiled = compile_for(partial(self._fn, **keywords), args, options)
        execution = Execution(compiled, args, options)
        while not execution.done:
            execution.run_kernel()
        return timed(execution.result())


def timed(result: "Result") -> Timed:
    blocks = [block for kernel in result.kernels for block in kernel.blocks.values()]
    return Timed(
        result.cycles,
        result.flops,
        result.traffic["hbm_read"] + result.traffic["hbm_write"],
        sum(math.prod(kernel.grid) for kernel in result.kernels),
        tuple(output.shape for output in result._output_types),
        frozenset(size for block in blocks for size in block),
    )


def _stand_in(arg: Any) -> Any:
    """Indices and single numbers may steer the program, so they stay. The rest become shapes."""
    if isinstance(arg, Shape):
        return arg
    steers = arg.size == 1 or (arg.dtype == np.int32 and arg.size <= _MOST_STEERING_ELEMENTS)
    return arg.copy() if steers else Shape(arg.shape, arg.dtype)


def _is_float_matrix(arg: Any) -> bool:
    return isinstance(arg, Shape) and arg.format.is_float and arg.ndim > 1
