"""Reads and writes at places that are known only when the program runs. None changes an input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.ir import ops
from tpusim.nn.array_kinds import any_traced
from tpusim.trace import hlo


def embedding(table: Any, ids: Any) -> Any:
    """`table[ids]`, where an id outside the table takes the nearest row."""
    return (hlo if any_traced(table, ids) else ops).gather(table, [ids])


def scatter_add(x: Any, ids: Any, updates: Any) -> Any:
    """`x`, with `updates` added in turn to the rows `ids`. Those outside `x` are dropped."""
    if any_traced(x, ids, updates):
        return hlo.scatter(x, [ids], updates, "add")
    return ops.scatter(x, [np.asarray(ids)], updates, "add")


def dynamic_slice(x: Any, starts: Sequence[Any], shape: Sequence[int]) -> Any:
    """The part of `x` that has `shape`, from `starts`, moved if need be to lie inside it."""
    if any_traced(x, *starts):
        return hlo.dynamic_slice(x, starts, shape)
    return ops.dynamic_slice(x, starts, shape).copy()


def dynamic_update_slice(x: Any, update: Any, starts: Sequence[Any]) -> Any:
    """`x`, with `update` in place of the part that `dynamic_slice` would give."""
    traced = any_traced(x, update, *starts)
    return (hlo if traced else ops).dynamic_update_slice(x, update, starts)
