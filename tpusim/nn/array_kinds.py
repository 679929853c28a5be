"""What lets one definition of a layer serve traced arrays and plain ones."""

import numpy as np

from tpusim.trace.tracer import DuckArray, Traced


def any_traced(*operands: object) -> bool:
    return any(isinstance(operand, Traced) for operand in operands)


def widened(x: DuckArray) -> DuckArray:
    """At least 32 bits, since NumPy's own sums and products of narrow types round or wrap."""
    x = x if hasattr(x, "dtype") else np.asarray(x)
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(np.int32 if x.dtype.kind in "iub" else np.float32)


def like(x: DuckArray, result: DuckArray) -> DuckArray:
    """A result that was computed in 32 bits, back in the format of `x` if that is a float."""
    return result.astype(x.dtype) if hasattr(x, "dtype") and x.dtype.kind not in "iub" else result
