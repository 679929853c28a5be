"""What a kernel can say beyond NumPy: its place in the grid, its chip, hints and printing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Buffer, Shape, Space, Value, ops
from tpusim.ir.builder import active
from tpusim.ir.divisibility import hint_multiple
from tpusim.ir.source_locations import SCOPE
from tpusim.lang.bounds import holding
from tpusim.lang.refs import whole
from tpusim.numerics.formats import INT32
from tpusim.trace import hlo
from tpusim.trace.context import TARGET, Target, setting
from tpusim.trace.promotion import as_value, elementwise
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

Integer = TypeVar("Integer", int, Array, DuckArray)

_Axis = tuple[Value, int | Array]  # its index and its size
GRID: ContextVar[Sequence[_Axis]] = ContextVar("grid")


def target() -> Target:
    """The `.chip` and the number of `.cores` that the program is being traced for."""
    active()
    return TARGET.get()


def program_id(axis: int) -> Array:
    """This step's index along a grid axis."""
    return Array(_grid_axis(axis)[0])


def num_programs(axis: int) -> int | Array:
    """The size of a grid axis: a traced scalar, if it is known only at run time."""
    return _grid_axis(axis)[1]


def _grid_axis(axis: int) -> _Axis:
    grid = GRID.get(None)
    if grid is None:
        raise Error("the grid is known only inside a kernel's body")
    if axis not in range(len(grid)):
        raise Error(f"the grid has {len(grid)} axes, so there is no axis {axis!r}")
    return grid[axis]


def cdiv(a: Integer, b: Integer | int) -> Integer:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def iota(shape: Iterable[int], axis: int) -> Array:
    """An int32 block in which each element is its own index along `axis`."""
    kind = Shape(shape, INT32)
    if not -kind.ndim <= axis < kind.ndim:
        raise Error(f"a block of shape {kind.shape} has no axis {axis}")
    return hlo.iota(kind.shape, axis % kind.ndim)


def multiple_of(index: Integer, multiple: int) -> Integer:
    """A promise that `index` is a multiple of `multiple`, for a TPU's compiler to rely on."""
    if isinstance(index, Array):
        hint_multiple(index.value, multiple)
    return index


def rsqrt(x: ArrayLike) -> Array:
    """`1 / sqrt(x)`, in one pass through the transcendental unit."""
    return elementwise("rsqrt", x)


def erf(x: ArrayLike) -> Array:
    return elementwise("erf", x)


@contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Label the ops traced inside, for the profile and the debugger."""
    with setting(SCOPE, f"{SCOPE.get()}/{name}".lstrip("/")):
        yield


def debug_check(condition: ArrayLike, message: str) -> None:
    """Stop the run with `message` unless a scalar condition holds."""
    for check in holding(condition, f"a check failed: {message}"):
        active().add(check)


def debug_print(text: str, *values: ArrayLike) -> None:
    """Print `text` with `values` in its `{}` places, or after it if it has none.

    The values go through VMEM, which costs cycles. A run for timing alone prints nothing.
    """
    if not isinstance(text, str):
        raise Error('tl.debug_print takes a text first, as in tl.debug_print("x is {}", x)')
    if "{" not in text:
        text += " {}" * len(values)
    traced = list(map(as_value, values))
    try:
        text.format(*(np.zeros(x.type.shape, x.type.format.wide.dtype)[()] for x in traced))
    except (LookupError, ValueError, TypeError, AttributeError):
        raise Error(
            f"the text {text!r} does not suit {[x.type for x in traced]}; give each value a "
            "{}, with a format only if it is a scalar"
        ) from None
    windows = []
    for value in traced:
        kind = Shape(value.type.shape or 1, value.type.format)
        window = whole(Buffer("(printed)", kind, Space.VMEM, "temporary"))
        windows.append(replace(window, kept=()) if value.is_scalar else window)
        active().add(ops.Store((value,), windows=(windows[-1],)))
    active().add(ops.Print(text=text, windows=tuple(windows)))
