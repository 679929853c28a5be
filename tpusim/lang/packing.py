"""Bits as another dtype: bitcasts, and the packing of narrow elements into wide ones."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active, emit
from tpusim.numerics import alu
from tpusim.numerics.formats import BF16, BOOL, F32, INT32, SIGNED, UNSIGNED, Format, format_of
from tpusim.trace.promotion import as_array, as_value, common_shape
from tpusim.trace.tracer import Array, ArrayLike


def bitcast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """The same bits as another dtype. One of another width scales the dimension before the last.

    Rows `2 * i` and `2 * i + 1` of a 16-bit block are the low and the high halves of row `i` of a
    32-bit one. That is how vregs hold them, so nothing moves.
    """
    value, fmt = as_value(x), format_of(dtype)
    if value.type.format is fmt:
        return Array(value)
    if value.type.format.bits == fmt.bits and BOOL not in (value.type.format, fmt):
        return Array(emit(ops.Bitcast((value,), format=fmt)))
    _require_kernel("a bitcast between widths")
    return Array(emit(ops.BitcastRows((value,), format=fmt)))


def pack_elementwise(xs: Sequence[ArrayLike], packed_dtype: DTypeLike) -> Array:
    """Unsigned integers as wide as the `xs`, that each hold one element of every `x`.

    The first is in the lowest bits. f32 is rounded to bf16, and an integer keeps its low bits.
    """
    _require_kernel("pack_elementwise")
    parts, packed = list(map(as_array, xs)), format_of(packed_dtype)
    if len({x.type for x in parts}) != 1:
        raise Error(f"pack_elementwise takes blocks of one type, not {[x.type for x in parts]}")
    fmt = parts[0].type.format
    if len(parts) != (count := _fields(fmt, packed)):
        raise Error(
            f"one {fmt} holds {count} of {packed}, so pack {count} blocks, not {len(parts)}"
        )
    if packed is BF16:
        parts = [on_words("pack_bf16", *(bitcast(x, INT32.dtype) for x in parts))]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [on_words("pack", low, high, fmt.bits // len(parts)) for low, high in pairs]
    return parts[0].astype(UNSIGNED[fmt.bits].dtype)


def unpack_elementwise(
    x: ArrayLike, index: int, packed_dtype: DTypeLike, unpacked_dtype: DTypeLike
) -> Array:
    """The block that `pack_elementwise` put in the field number `index` of each element."""
    x, packed, fmt = as_array(x), format_of(packed_dtype), format_of(unpacked_dtype)
    if x.type.format.bits != fmt.bits:
        raise Error(f"cannot unpack {x.type} to {fmt}, which has another width")
    if index not in range(count := _fields(fmt, packed)):
        raise Error(f"one {fmt} holds {count} of {packed}, so there is no field {index!r}")
    word, low = bitcast(x, SIGNED[fmt.bits].dtype).astype(INT32.dtype), index * packed.bits
    if packed is BF16:
        return bitcast(word & -0x10000 if index else word << 16, fmt.dtype)
    if packed.is_signed:
        return (word << 32 - packed.bits - low >> 32 - packed.bits).astype(fmt.dtype)
    return (word >> low & packed.maximum).astype(fmt.dtype)


def on_words(name: str, *operands: ArrayLike) -> Array:
    """A function of the ALU that NumPy has no name for, on int32."""
    values = tuple(as_value(x, INT32, common_shape(operands)) for x in operands)
    return Array(emit(ops.Alu(values, function=alu.function(name), format=INT32)))


def _fields(fmt: Format, packed: Format) -> int:
    integers = not (fmt.is_float or packed.is_float or BOOL in (fmt, packed))
    if (fmt, packed) != (F32, BF16) and not (integers and packed.bits < fmt.bits):
        raise Error(f"{fmt} does not pack as {packed}: f32 does as bf16, and integers as narrower")
    return fmt.bits // packed.bits


def _require_kernel(what: str) -> None:
    if not active().in_kernel:
        raise Error(f"{what} works on vregs, so it belongs inside a kernel's body")
