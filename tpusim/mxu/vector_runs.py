"""Operations on runs of adjacent elements, as LLVM code. Nothing here checks a bound.

Written as Numba loops, these would run slower and take seconds to compile.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tpusim.jit import llvm

_VECTOR_WIDTHS = (64, 8, 1)  # LLVM splits a vector into whatever registers the host has


@llvm
def copy_run(_: Any, source: Any, start: Any, target: Any, to: Any, count: Any) -> Any:
    """`target[to : to + count] = source[start : start + count]`, for separate rows of one dtype."""
    if source.dtype != target.dtype or not (source.is_contig and target.is_contig):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        origin = builder.gep(_data(context, builder, source, args[0]), [args[1]])
        destination = builder.gep(_data(context, builder, target, args[2]), [args[3]])
        cgutils.raw_memcpy(builder, destination, origin, args[4], source.dtype.bitwidth // 8)

    return types.void(source, types.intp, target, types.intp, types.intp), emit


@llvm
def zero_run(_: Any, target: Any, to: Any, count: Any) -> Any:
    """`target[to : to + count] = 0`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        destination = builder.gep(_data(context, builder, target, args[0]), [args[1]])
        size = builder.mul(args[2], args[2].type(target.dtype.bitwidth // 8))
        cgutils.memset(builder, destination, size, 0)

    return types.void(target, types.intp, types.intp), emit


@llvm
def fma_run(_: Any, target: Any, a: Any, start: Any, b: Any, c: Any, first: Any, stop: Any) -> Any:
    """`target[i] = fma(a[start + i], b[i], c[i])` for i from `first` to `stop`, in float32.

    An operand of uint16 holds the bits of bf16 values.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = zip((target, a, b, c), (*args[:2], *args[3:5]), strict=True)
        rows = [_data(context, builder, *pair) for pair in arrays]
        rows[1] = builder.gep(rows[1], [args[2]])
        _fma_loops(builder, rows, args[5], args[6], _VECTOR_WIDTHS)

    return types.void(target, a, types.intp, b, c, types.intp, types.intp), emit


def _fma_loops(builder: Any, rows: list[Any], begin: Any, end: Any, widths: Sequence[int]) -> None:
    """As many of the widest vectors as fit, and then narrower ones for any rest."""
    floats, step = ir.VectorType(ir.FloatType(), widths[0]), end.type(widths[0])
    fma = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(floats, [floats] * 3), f"llvm.fma.v{widths[0]}f32"
    )
    limit = builder.sub(end, builder.urem(builder.sub(end, begin), step))
    with cgutils.for_range_slice(builder, begin, limit, step) as (i, _):
        target, *sources = (builder.gep(row, [i]) for row in rows)
        sums = builder.call(fma, [_load(builder, source, floats) for source in sources])
        builder.store(sums, builder.bitcast(target, floats.as_pointer()), align=4)
    if widths[1:]:
        with builder.if_then(builder.icmp_signed("<", limit, end), likely=False):
            _fma_loops(builder, rows, limit, end, widths[1:])


def _load(builder: Any, source: Any, floats: Any) -> Any:
    stored = ir.VectorType(source.type.pointee, floats.count)
    found = builder.load(builder.bitcast(source, stored.as_pointer()), align=2)
    if stored == floats:
        return found
    words = ir.VectorType(ir.IntType(32), floats.count)
    return builder.bitcast(
        builder.shl(builder.zext(found, words), words([16] * words.count)), floats
    )


def _data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data
