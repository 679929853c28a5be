"""Each op's vector-Jacobian product: from its result's cotangent, those of its operands.

A cotangent may be narrower than its value. That of a bf16 array stays in bf16 through the cast that
made the array, so a dot's gradients take bf16 operands, as the dot did.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tpusim.autodiff.markers import Checkpoint, CustomGradient
from tpusim.errors import Error
from tpusim.ir import Op, Value, ops
from tpusim.numerics.formats import Format
from tpusim.trace import hlo
from tpusim.trace.data_movement import along, broadcast_to, reshape, transpose
from tpusim.trace.tracer import Array, DuckArray


class Primals(NamedTuple):
    """An op's arrays in the forward pass. Only those that a rule asks for are computed again."""

    op: Op
    get: Callable[[Value], Array]

    def __call__(self, operand: int) -> Array:
        return self.get(self.op.operands[operand])

    @property
    def result(self) -> Array:
        return self.get(self.op.result)


Cotangents = Iterable[DuckArray | None]
VjpRule = Callable[[Any, Array, Primals], Cotangents]


def _narrowed(x: Array, fmt: Format) -> Array:
    return x.astype(fmt) if x.type.format.bits > fmt.bits else x


def _chosen(is_first: DuckArray, g: Array) -> Cotangents:
    return np.where(is_first, g, 0), np.where(is_first, 0, g)


def _broadcast(op: Op, g: Array, _: Primals) -> Cotangents:
    shape = op.operands[0].type.shape
    axes = [axis for axis, size in enumerate(shape or (1,) * g.ndim) if size == 1]
    return [reshape(g.sum(axis=tuple(axes), keepdims=True), shape)]


def _slice(op: ops.Slice, g: Array, _: Primals) -> Cotangents:
    if min(op.steps) < 0:
        raise Error("a slice that runs backwards has no gradient rule")
    axes = zip(op.operands[0].type.shape, op.starts, op.steps, op.shape, strict=True)
    return [hlo.pad(g, 0, [(at, n - at - (m - 1) * by - 1, by - 1) for n, at, by, m in axes])]


def _pad(op: ops.Pad, g: Array, _: Primals) -> Cotangents:
    return [hlo.pad(g, 0, [(-before, -after) for before, after in op.widths])]


def _concatenate(op: ops.Concatenate, g: Array, _: Primals) -> Iterator[Array]:
    start = 0
    for part in op.operand_types:
        yield along(g, op.axis, slice(start, start := start + part.shape[op.axis]))


def _reduce(op: ops.Reduce, g: Array, x: Primals) -> Cotangents:
    """An extreme that occurs several times shares its cotangent among them."""
    if op.function.name == "add":
        return [broadcast_to(g, op.operands[0].type.shape)]
    if op.function.name == "multiply":
        return [g * x.result / x(0)]
    is_extreme = x(0) == x.result
    return [np.where(is_extreme, g / is_extreme.sum(axis=op.axis, keepdims=True), 0)]


def _dot(op: ops.DotGeneral, g: Array, x: Primals) -> Iterator[Array]:
    for side, kind in enumerate(op.operand_types):
        product = transposed_dot(op, side, _narrowed(g, kind.format), x(1 - side))
        yield _narrowed(product, kind.format)


def transposed_dot(op: ops.DotGeneral, side: int, g: Array, other: Array) -> Array:
    """The cotangent of one side of a dot, from the result's and the other operand."""
    batch, free = len(op.batch[0]), [op.free_axes(0), op.free_axes(1)]
    start = batch + (0 if side else len(free[0]))
    contracting = range(start, start + len(free[1 - side])), free[1 - side]
    pairs = sorted(zip(op.contracting[1 - side], op.contracting[side], strict=True))
    summed = [axis for _, axis in pairs]
    order = -1 if summed < free[side] else 1  # so that the product seldom needs transposing
    (a, b), axes = (g, other)[::order], (free[side], summed)[::order]
    batches = (range(batch), op.batch[1 - side])[::order]
    product = hlo.dot_general(a, b, contracting[::order], batches)
    return transpose(product, np.argsort([*op.batch[side], *axes[0], *axes[1]]).tolist())


def _custom(op: CustomGradient, g: Array, x: Primals) -> Iterator[DuckArray | None]:
    yield None
    yield from op.rule(g, *map(x.get, op.operands[1 + op.inputs :]))


VJP_RULES: dict[type[Op], VjpRule] = {
    ops.Add: lambda op, g, x: (g, g),
    ops.Subtract: lambda op, g, x: (g, -g),
    ops.Multiply: lambda op, g, x: (g * x(other) for other in (1, 0)),
    ops.Divide: lambda op, g, x: (share := g / x(1), -share * x.result),
    ops.Negative: lambda op, g, x: [-g],
    ops.Maximum: lambda op, g, x: _chosen(x(0) > x(1), g),
    ops.Minimum: lambda op, g, x: _chosen(x(0) < x(1), g),
    ops.Select: lambda op, g, x: (None, *_chosen(x(0), g)),
    ops.Exp: lambda op, g, x: [g * x.result],
    ops.Log: lambda op, g, x: [g / x(0)],
    ops.Sqrt: lambda op, g, x: [g * 0.5 / x.result],
    ops.Rsqrt: lambda op, g, x: [g * -0.5 * x.result / x(0)],
    ops.Tanh: lambda op, g, x: [g * (1 - x.result * x.result)],
    ops.Convert: lambda op, g, x: [_narrowed(g, op.operands[0].type.format)],
    ops.Broadcast: _broadcast,
    ops.Reshape: lambda op, g, x: [reshape(g, op.operands[0].type.shape)],
    ops.Transpose: lambda op, g, x: [transpose(g, np.argsort(op.axes).tolist())],
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.Concatenate: _concatenate,
    ops.Reduce: _reduce,
    ops.DotGeneral: _dot,
    Checkpoint: lambda op, g, x: [g],
    CustomGradient: _custom,
}
