"""uint64, which the machine lacks and holds as int32.

Below zero it wraps in NumPy, and not here. So a traced array remembers its `numpy_dtype`, and
arithmetic that NumPy would do in uint64 draws a warning.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tpusim.ir.source_locations import warn
from tpusim.trace.context import setting

_MAY_WRAP = {"add", "subtract", "multiply", "negative", "invert", "left_shift", "power", "square"}
_MAY_WRAP |= {"matmul", "dot", "vdot", "inner", "outer", "tensordot", "einsum", "diff"}
# What NumPy gives in 64 bits, or as indices, whatever the operand's dtype.
_WIDE = {"sum", "prod", "cumsum", "cumprod", "trace", "count_nonzero", "searchsorted", "digitize"}
_WIDE |= {"argmax", "argmin", "argsort", "argpartition"}
_BY_THE_FIRST = {"getitem", "take", "take_along_axis"}  # their other operands are indices

# On while a program has such arguments, except inside a rule: only the user's calls are checked.
TRACKING: ContextVar[bool] = ContextVar("tracking", default=False)


def call_tracked(
    name: str, rule: Callable[..., object], args: Sequence[object], options: Mapping[str, object]
) -> object:
    """The result of a rule, marked with the dtype that NumPy would give it."""
    with setting(TRACKING, False):
        result = rule(*args, **options)
    arrays = list(_arrays(args[:1] if name in _BY_THE_FIRST else args))
    if not any(getattr(x, "numpy_dtype", None) for x in arrays):
        return result
    is_chosen = name == "astype" or options.get("dtype") is not None
    is_wide = name.removeprefix("nan").partition(".")[-1] in ("reduce", "accumulate")
    own = [getattr(x, "numpy_dtype", None) or x.dtype for x in arrays]
    dtype = np.result_type(bool, *(x for x in own if x.kind in "iu"))
    if is_chosen or is_wide or name.removeprefix("nan") in _WIDE or dtype != np.uint64:
        return result
    for x in _arrays([result]):
        if hasattr(x, "numpy_dtype") and x.dtype == np.int32:
            x.numpy_dtype = dtype
            if name in _MAY_WRAP:
                warn(
                    f"NumPy computes this in {dtype}, which wraps, and the machine in int32, so "
                    "their values may differ; cast the argument with .astype(np.int32) first"
                )
    return result


def _arrays(things: Sequence[object]) -> Iterator[Any]:
    for thing in things:
        if type(thing) is list or type(thing) is tuple:
            yield from _arrays(thing)
        elif isinstance(getattr(thing, "dtype", None), np.dtype):
            yield thing
