"""The checks that a kernel makes as it runs. Each is of a window in a buffer that holds nothing."""

from dataclasses import replace

from tpusim.ir import Buffer, Shape, Space, Window, ops
from tpusim.numerics.formats import BOOL, INT32
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array, ArrayLike

Checks = tuple[ops.Check, ...]


def in_bounds(window: Window, name: str) -> Checks:
    """That a window is inside its buffer or view, if that is not known already."""
    if all(value.constant is not None for value in window.values):
        return ()
    outline = Buffer(name, window.seen.type, Space.HBM, "part")
    return (ops.Check(windows=(replace(window, buffer=outline, view=None),)),)


def holding(condition: ArrayLike, problem: str) -> Checks:
    """That a scalar condition holds."""
    if condition is True or (flag := as_value(condition, BOOL)).constant:
        return ()
    failed = as_value(~Array(flag), INT32)  # as an index, it is past the end of one element
    element = Buffer("(condition)", Shape(1, INT32), Space.HBM, "part")
    return (ops.Check(windows=(Window(element, (failed,), (1,), ()),), problem=problem),)
