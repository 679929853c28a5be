"""XLA's triangular solve and Cholesky factorisation: a loop over the columns, on the VPU in f32."""

import numpy as np

from tpusim.numerics.formats import F32
from tpusim.trace import control_flow, hlo
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transposed: bool, unit_diagonal: bool
) -> Array:
    """The `x` of `a @ x = b`, or of `x @ a = b`. Only one triangle of `a` is read."""
    if transposed == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`
        a, lower = a.mT, not lower
    a, size = a.astype(F32), a.shape[-1]

    def eliminate(step: Array, x: Array) -> Array:
        at = step if lower else size - 1 - step
        column, solved, rows = _line(a, at, -1), _line(x, at, -2), hlo.iota(x.shape, x.ndim - 2)
        if not unit_diagonal:
            solved = solved / _line(column, at, -2)
        is_left = rows > at if lower else rows < at
        return where(rows == at, solved, where(is_left, x - column * solved, x))

    x = control_flow.fori_loop(0, size, eliminate, (b if left_side else b.mT).astype(F32))
    return as_array(x if left_side else x.mT, b.dtype)


def cholesky(a: Array, *, lower: bool) -> Array:
    """The triangular factor, with zeros in its other half. Only that triangle of `a` is read."""

    def eliminate(at: Array, x: Array) -> Array:
        columns, column = hlo.iota(x.shape, x.ndim - 1), _line(x, at, -1)
        column = column / np.sqrt(_line(column, at, -2))
        return where(columns == at, column, where(columns > at, x - column * column.mT, x))

    x = (a if lower else a.mT).astype(F32)
    x = as_array(np.tril(control_flow.fori_loop(0, a.shape[-1], eliminate, x)))
    return as_array(x if lower else x.mT, a.dtype)


def _line(x: Array, at: Array, axis: int) -> Array:
    """One row or column of each matrix, with its axis kept."""
    starts: list[Array | int] = [0] * x.ndim
    shape = list(x.shape)
    starts[axis], shape[axis] = at, 1
    return hlo.dynamic_slice(x, starts, shape)
