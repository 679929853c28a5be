"""Operations on runs of adjacent elements, as LLVM code. Nothing here checks a bound.

Written as Numba loops, these would run slower and take seconds to compile.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tpusim.jit import llvm
from tpusim.jit.intrinsics import call_llvm
from tpusim.jit.numba_internals import Context, Signature, cgutils

_Row = NDArray[np.number]

_VECTOR_WIDTHS = [64, 8, 1]  # LLVM splits a vector into whatever registers the host has


def _type_copy(
    source: types.Array, _: object, target: types.Array, *__: object
) -> Signature | None:
    if source.dtype != target.dtype or not (source.is_contig and target.is_contig):
        return None
    return types.void(source, types.intp, target, types.intp, types.intp)


def _emit_copy(context: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    source, start, target, to, count = args
    origin, destination = builder.gep(source, [start]), builder.gep(target, [to])
    itemsize = context.get_abi_sizeof(source.type.pointee)
    cgutils.raw_memcpy(builder, destination, origin, count, itemsize)


@llvm(_type_copy, _emit_copy)
def copy_run(source: _Row, start: int, target: _Row, to: int, count: int) -> None:
    """`target[to : to + count] = source[start : start + count]`, for separate rows of one dtype."""


def _emit_zero(context: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    target, to, count = args
    size = builder.mul(count, count.type(context.get_abi_sizeof(target.type.pointee)))
    cgutils.memset(builder, builder.gep(target, [to]), size, 0)


@llvm(lambda target, *_: types.void(target, types.intp, types.intp), _emit_zero)
def zero_run(target: _Row, to: int, count: int) -> None:
    """`target[to : to + count] = 0`."""


def _emit_fma(_: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    target, a, start, b, c, first, stop = args
    _fma_loops(builder, [target, builder.gep(a, [start]), b, c], first, stop, _VECTOR_WIDTHS)


@llvm(
    lambda target, a, _, b, c, *__: types.void(target, a, types.intp, b, c, types.intp, types.intp),
    _emit_fma,
)
def fma_run(target: _Row, a: _Row, start: int, b: _Row, c: _Row, first: int, stop: int) -> None:
    """`target[i] = fma(a[start + i], b[i], c[i])` for i from `first` to `stop`, in float32.

    An operand of uint16 holds the bits of bf16 values.
    """


def _fma_loops(
    builder: ir.IRBuilder, rows: list[ir.Value], begin: ir.Value, end: ir.Value, widths: list[int]
) -> None:
    """As many of the widest vectors as fit, and then narrower ones for any rest."""
    floats, step = ir.VectorType(ir.FloatType(), widths[0]), end.type(widths[0])
    limit = builder.sub(end, builder.urem(builder.sub(end, begin), step))
    with cgutils.for_range_slice(builder, begin, limit, step) as (i, _):
        target, *sources = (builder.gep(row, [i]) for row in rows)
        operands = [_load(builder, source, floats) for source in sources]
        sums = call_llvm(builder, f"llvm.fma.v{widths[0]}f32", floats, *operands)
        builder.store(sums, builder.bitcast(target, floats.as_pointer()), align=4)
    if widths[1:]:
        with builder.if_then(builder.icmp_signed("<", limit, end), likely=False):
            _fma_loops(builder, rows, limit, end, widths[1:])


def _load(builder: ir.IRBuilder, source: ir.Value, floats: ir.VectorType) -> ir.Value:
    stored = ir.VectorType(source.type.pointee, floats.count)
    found = builder.load(builder.bitcast(source, stored.as_pointer()), align=2)
    if stored == floats:
        return found
    words = ir.VectorType(ir.IntType(32), floats.count)
    shifted = builder.shl(builder.zext(found, words), words([16] * words.count))
    return builder.bitcast(shifted, floats)
