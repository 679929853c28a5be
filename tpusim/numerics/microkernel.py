"""The GEMM's inner loops, as LLVM vector code.

A tile of the result stays in registers for a whole pass. Each of its rows is one LLVM vector,
which LLVM splits into the host's registers. Lanes never mix, so no bit depends on the tile's shape.

The functions take raw addresses, and strides in bytes.
"""

import platform
from functools import partial

from llvmlite import ir
from numba import types

from tpusim.jit import llvm
from tpusim.jit.intrinsics import call_llvm
from tpusim.jit.numba_internals import Context, cgutils, cpu_features
from tpusim.numerics.formats import NAN_WORD

_INDEX, _WORD, _BYTE, _FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.FloatType()
_VOID = ir.VoidType()
_SIGN, _EXPONENT = -0x80000000, 0x7F800000


def tile_columns(machine: str, features: str) -> int:
    """The widest tile whose rows fit in a CPU's vector registers, beside a row of weights."""
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 4 * 16  # registers to a row × lanes, of 32 registers
    if "+avx" in enabled:
        return 2 * 8  # of 16 registers
    if machine.lower() in ("aarch64", "arm64"):
        return 4 * 4  # of 32 registers
    return 2 * 4


TILE_COLUMNS = tile_columns(platform.machine(), cpu_features())
TILE_ROWS = 6
SHORT_TILE_ROWS = 4  # the fewest that hide an FMA's latency
_UNROLL = 4  # values of k in each iteration of the inner loop
LINE_BYTES = 64  # in a line of the host's cache
LINE_WORDS = LINE_BYTES // 4


class _Rows:
    """Emits operations on a tile's row: a vector of `TILE_COLUMNS` words or floats."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.words = ir.VectorType(_WORD, TILE_COLUMNS)
        self.floats = ir.VectorType(_FLOAT, TILE_COLUMNS)

    def splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.VectorType(scalar.type, TILE_COLUMNS)(ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _WORD(0))
        return self.builder.shuffle_vector(first, empty, self.words(None))

    def at(
        self, address: ir.Value, element_type: ir.Type, index: ir.Value, stride_bytes: ir.Value
    ) -> ir.Value:
        """A pointer to the start of row `index`."""
        address = self.builder.add(address, self.builder.mul(index, stride_bytes))
        return self.builder.inttoptr(address, element_type.as_pointer())

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return call_llvm(self.builder, f"llvm.fma.v{TILE_COLUMNS}f32", self.floats, a, b, c)

    def load(self, source: ir.Value, count: ir.Value) -> ir.Value:
        """The first `count` words at `source`, then zeros. No other memory is read."""
        builder = self.builder
        row = cgutils.alloca_once(builder, self.words)
        with builder.if_else(self.fills(count), likely=True) as (whole, ragged):
            with whole:
                builder.store(builder.load(source, align=4), row)
            with ragged:
                name = f"llvm.masked.load.v{TILE_COLUMNS}i32.p0"
                args = source, _WORD(4), self._mask(count), self.words(None)
                builder.store(call_llvm(builder, name, self.words, *args), row)
        return builder.load(row)

    def store(self, row: ir.Value, target: ir.Value, count: ir.Value) -> None:
        """Write the first `count` words of `row`."""
        with self.builder.if_else(self.fills(count), likely=True) as (whole, ragged):
            with whole:
                self.builder.store(row, target, align=4)
            with ragged:
                name = f"llvm.masked.store.v{TILE_COLUMNS}i32.p0"
                call_llvm(self.builder, name, _VOID, row, target, _WORD(4), self._mask(count))

    def add_pass(self, total: ir.Value, sums: ir.Value, integer: ir.Value) -> ir.Value:
        """The words of `total`, plus the floats that a pass gave."""
        builder = self.builder
        result = cgutils.alloca_once(builder, self.words)
        with builder.if_else(integer) as (as_integers, as_floats):
            with as_integers:
                builder.store(builder.add(total, builder.fptosi(sums, self.words)), result)
            with as_floats:
                sums = self.flushed(sums, keeps=0)
                added = builder.fadd(builder.bitcast(total, self.floats), sums)
                added = self.flushed(added, keeps=_SIGN)
                is_nan = builder.fcmp_unordered("uno", added, added)
                nan, words = self.splat(_WORD(NAN_WORD)), builder.bitcast(added, self.words)
                builder.store(builder.select(is_nan, nan, words), result)
        return builder.load(result)

    def fills(self, count: ir.Value) -> ir.Value:
        """Whether `count` words are a whole row."""
        return self.builder.icmp_signed(">=", count, _INDEX(TILE_COLUMNS))

    def flushed(self, floats: ir.Value, keeps: int) -> ir.Value:
        """Of a zero or a subnormal, only the bits in `keeps` stay."""
        builder, words = self.builder, self.builder.bitcast(floats, self.words)
        exponents = builder.and_(words, self.splat(_WORD(_EXPONENT)))
        is_tiny = builder.icmp_signed("==", exponents, self.words(None))
        zeros = builder.and_(words, self.splat(_WORD(keeps)))
        return builder.bitcast(builder.select(is_tiny, zeros, words), self.floats)

    def _mask(self, count: ir.Value) -> ir.Value:
        lanes = self.words(list(range(TILE_COLUMNS)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, _WORD)))


def _emit_pack_row(_: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    target, source, count, integer = args
    rows = _Rows(builder)
    words = rows.load(builder.inttoptr(source, rows.words.as_pointer()), count)
    flushed = rows.flushed(builder.bitcast(words, rows.floats), keeps=_SIGN)
    floats = builder.select(integer, builder.sitofp(words, rows.floats), flushed)
    builder.store(floats, builder.inttoptr(target, rows.floats.as_pointer()), align=4)


@llvm(types.void(*[types.int64] * 3, types.boolean), _emit_pack_row)
def pack_row(target: int, source: int, count: int, integer: bool) -> None:
    """Write `TILE_COLUMNS` floats: up to `count` words at `source`, flushed, then zeros."""


def _emit_prefetch(_: Context, builder: ir.IRBuilder, address: ir.Value, locality: int = 3) -> None:
    line = builder.inttoptr(address, _BYTE.as_pointer())
    for_reading, as_data = _WORD(0), _WORD(1)
    call_llvm(builder, "llvm.prefetch.p0", _VOID, line, for_reading, _WORD(locality), as_data)


@llvm(types.void(types.int64), _emit_prefetch)
def prefetch_line(address: int) -> None:
    """Start to bring a cache line into L1. This is a hint, and any address will do."""


@llvm(types.void(types.int64), partial(_emit_prefetch, locality=2))
def prefetch_line_to_l2(address: int) -> None:
    """The same into L2, which can wait for more lines at once than L1."""


def _emit_prefetch_tile(context: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    address, stride = args
    for index in range(TILE_ROWS):
        start = builder.add(address, builder.mul(_INDEX(index), stride))
        # Count from the row's end: the tile to its left has touched its first line.
        for word in range(TILE_COLUMNS - 1, 0, -LINE_WORDS):
            _emit_prefetch(context, builder, builder.add(start, _INDEX(4 * word)))


@llvm(types.void(types.int64, types.int64), _emit_prefetch_tile)
def prefetch_tile(address: int, stride: int) -> None:
    """Ask the cache for a tile's worth of words, ahead of their use."""


def _emit_multiply_tile(_: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    is_short = builder.icmp_signed("<=", args[5], _INDEX(SHORT_TILE_ROWS))
    with builder.if_else(is_short) as (short, tall):
        with short:
            _emit_tile(builder, SHORT_TILE_ROWS, *args)
        with tall:
            _emit_tile(builder, TILE_ROWS, *args)


@llvm(types.void(*[types.int64] * 8, types.boolean, types.boolean), _emit_multiply_tile)
def multiply_tile(
    out: int,
    out_stride: int,
    strip: int,
    strip_stride: int,
    panel: int,
    height: int,
    depth: int,
    width: int,
    first: bool,
    integer: bool,
) -> None:
    """Add one pass, `strip @ panel`, to `height` × `width` words at `out`; to zero if `first`.

    `strip` has `depth` floats in each row of a tile, a short one if `height` fits in that.
    `panel` has `depth` consecutive rows of `TILE_COLUMNS` floats.
    """


def _emit_tile(builder: ir.IRBuilder, tile_rows: int, *args: ir.Value) -> None:
    out, out_stride, strip, strip_stride, panel, height, depth, width, first, integer = args
    rows = _Rows(builder)
    indices = [_INDEX(row) for row in range(tile_rows)]
    sums = [cgutils.alloca_once_value(builder, rows.floats(None)) for _ in indices]
    inputs = [rows.at(strip, _FLOAT, index, strip_stride) for index in indices]
    weights = builder.inttoptr(panel, rows.floats.as_pointer())

    def multiply(k: ir.Value) -> None:
        weight = builder.load(builder.gep(weights, [k]), align=4)
        for row_input, row_sum in zip(inputs, sums, strict=True):
            value = rows.splat(builder.load(builder.gep(row_input, [k])))
            builder.store(rows.fma(value, weight, builder.load(row_sum)), row_sum)

    even = builder.and_(depth, _INDEX(-_UNROLL))
    with cgutils.for_range_slice(builder, _INDEX(0), even, _INDEX(_UNROLL)) as (k, _):
        for ahead in range(_UNROLL):
            multiply(builder.add(k, _INDEX(ahead)))
    with cgutils.for_range(builder, depth, start=even) as loop:
        multiply(loop.index)

    def add_to_out(height: ir.Value, width: ir.Value, integer: ir.Value) -> None:
        for index, row_sum in zip(indices, sums, strict=True):
            with builder.if_then(builder.icmp_signed("<", index, height)):
                target = rows.at(out, rows.words, index, out_stride)
                total = cgutils.alloca_once_value(builder, rows.words(None))
                with builder.if_then(builder.not_(first)):
                    builder.store(rows.load(target, width), total)
                added = rows.add_pass(builder.load(total), builder.load(row_sum), integer)
                rows.store(added, target, width)

    # With constants for arguments, the usual case loses its branches.
    is_full = builder.and_(builder.icmp_signed("==", height, _INDEX(tile_rows)), rows.fills(width))
    with builder.if_else(builder.and_(is_full, builder.not_(integer))) as (usual, other):
        with usual:
            add_to_out(_INDEX(tile_rows), _INDEX(TILE_COLUMNS), cgutils.false_bit)
        with other:
            add_to_out(height, width, integer)
