"""What lets one definition of a layer serve traced arrays and plain ones."""

import numpy as np

from tpusim.numerics.formats import format_of
from tpusim.trace.tracer import DuckArray, Traced


def any_traced(*operands: object) -> bool:
    return any(isinstance(operand, Traced) for operand in operands)


def widened(x: DuckArray) -> DuckArray:
    """At least 32 bits, since NumPy's own sums and products of narrow types round or wrap."""
    x = x if hasattr(x, "dtype") else np.asarray(x)
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(format_of(x.dtype).wide.dtype)


def like(x: DuckArray, result: DuckArray) -> DuckArray:
    """A result that was computed in 32 bits, back in the format of `x` if that is a float."""
    is_float = hasattr(x, "dtype") and format_of(x.dtype).is_float
    return result.astype(x.dtype) if is_float else result
