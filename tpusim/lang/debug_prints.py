"""Printing from a running kernel."""

from dataclasses import replace

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Buffer, Shape, Space, ops
from tpusim.ir.builder import active
from tpusim.lang.refs import whole
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import ArrayLike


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
