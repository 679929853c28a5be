"""Reads and writes at indices that are known only when the program runs. None changes an input."""

from collections.abc import Sequence

import numpy as np

from tpusim.ir import ops
from tpusim.nn.array_kinds import any_traced
from tpusim.trace import hlo
from tpusim.trace.tracer import ArrayLike, DuckArray


def embedding(table: DuckArray, ids: DuckArray) -> DuckArray:
    """`table[ids]`, where an id outside the table takes the nearest row."""
    if any_traced(table, ids):
        return hlo.gather(table, [ids])
    return ops.gather(np.asarray(table), [np.asarray(ids)])


def scatter_add(x: DuckArray, ids: DuckArray, updates: DuckArray) -> DuckArray:
    """`x`, with `updates` added in turn to the rows `ids`. Those outside `x` are dropped."""
    if any_traced(x, ids, updates):
        return hlo.scatter(x, [ids], updates, "add")
    return ops.scatter(np.asarray(x), [np.asarray(ids)], updates, "add")


def dynamic_slice(x: DuckArray, starts: Sequence[ArrayLike], shape: Sequence[int]) -> DuckArray:
    """The part of `x` that has `shape`, from `starts`, moved if need be to lie inside it."""
    if any_traced(x, *starts):
        return hlo.dynamic_slice(x, starts, shape)
    return ops.dynamic_slice(np.asarray(x), starts, shape).copy()


def dynamic_update_slice(x: DuckArray, update: DuckArray, starts: Sequence[ArrayLike]) -> DuckArray:
    """`x`, with `update` in place of the part that `dynamic_slice` would give."""
    if any_traced(x, update, *starts):
        return hlo.dynamic_update_slice(x, update, starts)
    return ops.dynamic_update_slice(np.asarray(x), update, starts)
