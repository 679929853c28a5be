"""The machine takes a uint8, say, as an int32, which NumPy would wrap at another place.

So an array remembers the dtype that it `stands_for`, and arithmetic in that dtype draws a warning.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tpusim.ir.source_locations import warn

LACKING = frozenset(map(np.dtype, ("uint8", "int16", "uint16", "uint32", "uint64")))

_MAY_WRAP = {"add", "subtract", "multiply", "negative", "invert", "left_shift", "power", "square"}
_MAY_WRAP |= {"matmul", "dot", "vdot", "inner", "outer", "tensordot", "einsum", "diff"}
# What NumPy gives in 64 bits, or as indices, whatever the operand's dtype.
_WIDE = {"sum", "prod", "cumsum", "cumprod", "trace", "count_nonzero", "searchsorted", "digitize"}
_WIDE |= {"argmax", "argmin", "argsort", "argpartition"}
_BY_THE_FIRST = {"getitem", "take", "take_along_axis"}  # their other operands are indices

# While there are such arrays, and the calls are the user's rather than those of a rule.
FOLLOWING: ContextVar[bool] = ContextVar("following", default=False)


@contextmanager
def following(is_on: bool) -> Iterator[None]:
    token = FOLLOWING.set(is_on)
    try:
        yield
    finally:
        FOLLOWING.reset(token)


def followed(
    name: str, rule: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """The result of a rule, marked with the dtype that NumPy would give it."""
    with following(False):
        result = rule(*args, **options)
    arrays = list(_arrays(args[:1] if name in _BY_THE_FIRST else args))
    if not any(getattr(x, "stands_for", None) for x in arrays):
        return result
    is_chosen = name == "astype" or options.get("dtype") is not None
    is_wide = name.removeprefix("nan").partition(".")[-1] in ("reduce", "accumulate")
    own = [getattr(x, "stands_for", None) or x.dtype for x in arrays]
    dtype = np.result_type(bool, *(x for x in own if x.kind in "iu"))
    if is_chosen or is_wide or name.removeprefix("nan") in _WIDE or dtype not in LACKING:
        return result
    for x in _arrays([result]):
        if hasattr(x, "stands_for") and x.dtype == np.int32:
            x.stands_for = dtype
            if name in _MAY_WRAP:
                warn(
                    f"NumPy computes this in {dtype}, which wraps, and the machine in int32, so "
                    "their values may differ; cast the argument with .astype(np.int32) first"
                )
    return result


def _arrays(things: Sequence[Any]) -> Iterator[Any]:
    for thing in things:
        if type(thing) in (list, tuple):
            yield from _arrays(thing)
        elif isinstance(getattr(thing, "dtype", None), np.dtype):
            yield thing
