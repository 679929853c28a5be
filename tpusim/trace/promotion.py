"""Turns operands into values of the IR, with type promotion and broadcasting."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Trait, Value, ops
from tpusim.ir.builder import active, constant, emit, literal
from tpusim.ir.source_locations import warn
from tpusim.ir.types import EmptyError
from tpusim.numerics import alu
from tpusim.numerics.formats import (
    BF16,
    BOOL,
    F16,
    F32,
    INT32,
    SIGNED,
    UINT32,
    UNSIGNED,
    Format,
    HostArray,
    format_of,
)
from tpusim.trace import captures
from tpusim.trace.tracer import Array, ArrayLike, DTypeLike, Traced
from tpusim.trace.widening import held_format

# Gives the value of a NumPy array that the code being traced has captured; by default a literal.
CAPTURE: ContextVar[Callable[[HostArray], Value]] = ContextVar("capture")

_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_NARROWEST_FIRST = [by_bits[bits] for bits in SIGNED for by_bits in (UNSIGNED, SIGNED)]


def named_format(dtype: DTypeLike) -> Format:
    """The format to cast to. It must be the one named, except that 64 bits narrow to 32."""
    fmt = format_of(dtype)
    if not isinstance(dtype, Format | str) or dtype in np.sctypeDict:
        native = np.dtype(dtype)
        if native != fmt.dtype and native not in (np.float64, np.int64):
            raise Error(f"the machine has no dtype {native}; cast to {fmt} or another that it has")
    return fmt


def _as_numbers(operand: ArrayLike) -> HostArray:
    array = np.asarray(operand)
    if array.dtype.kind in "OSU" and type(operand) is not int:
        raise Error(f"a number or an array is needed here, not {type(operand).__name__}")
    return array


def as_value(
    operand: ArrayLike, fmt: Format | None = None, shape: tuple[int, ...] | None = None
) -> Value:
    """`operand` as a value, cast to `fmt` and broadcast to `shape` where those are given."""
    if isinstance(operand, Array):
        value = operand.value
    elif type(operand) is int and fmt in (None, INT32) and abs(operand) < 2**31:
        value = constant(operand)  # as most indices are
    elif storage := captures.replacement(operand):
        value = storage.read()
    elif _is_uniform(array := captures.checked_array(_as_numbers(operand))):
        value = _scalar(array, fmt)
        shape = array.shape if shape is None else shape
        _require_broadcast(array.shape, shape)
    else:
        active()
        value = CAPTURE.get(literal)(captures.snapshot(array))
    if fmt is not None and value.type.format is not fmt:
        value = emit(ops.Convert((value,), format=fmt))
    if shape is not None and value.type.shape != shape:
        _require_broadcast(value.type.shape, shape)
        if 0 < value.type.ndim < len(shape):
            ones = (1,) * (len(shape) - value.type.ndim)
            value = emit(ops.Reshape((value,), shape=ones + value.type.shape))
        if value.type.shape != shape:
            value = emit(ops.Broadcast((value,), shape=shape))
    return value


def as_array(operand: ArrayLike, dtype: DTypeLike = None) -> Array:
    """A new traced array, which shares its storage with no other, cast to `dtype` if given."""
    x = Array(as_value(operand))
    return x if dtype is None else x.astype(dtype)


def _require_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    if _broadcast_shapes([shape, target]) != target:
        raise Error(f"cannot broadcast shape {shape} to {target}")


def _broadcast_shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(distinct := set(shapes) - {()}) <= 1:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _is_uniform(array: HostArray) -> bool:
    if array.size == 0:
        raise EmptyError(f"an array of shape {array.shape} is empty")
    if array.size == 1:
        return True
    first = array.flat[:1].tobytes()
    return all(part.tobytes() == first * part.size for part in (array.flat[:64], array))


def _scalar(array: HostArray, fmt: Format | None) -> Value:
    """The constant that every element of `array` holds."""
    own = INT32 if array.dtype == object else format_of(array.dtype)  # an int past 64 bits
    number, own = array.flat[0], held_format(own)
    if own.is_float or (fmt is not None and fmt.is_float):
        value = constant(float(number), F32)
    elif -(2**31) <= int(number) < 2**31:
        value = constant(number, BOOL if own is BOOL else INT32)
    elif UINT32 in (own, fmt) and 0 <= int(number) < 2**32:
        value = constant(int(number) - 2**32)
    else:
        raise Error(f"the integer {number} does not fit in 32 bits")
    is_cast = own is not value.type.format and fmt is None
    return emit(ops.Convert((value,), format=own)) if is_cast else value


def common_format(operands: Sequence[ArrayLike]) -> Format:
    """The format that operands are promoted to. As in JAX, a Python number takes on the others'."""
    formats = _formats(operands)
    if _loses_top_bit(formats, fmt := _promoted(operands, formats)):
        warn(
            "NumPy computes a uint32 with a signed integer in int64, and the machine in int32, so "
            "a value from 2**31 up turns negative; cast one to the other's dtype"
        )
    return fmt


def _formats(operands: Sequence[ArrayLike]) -> set[Format]:
    """Python's numbers have none of their own."""
    return {_format(x) for x in operands if type(x) not in (int, float)}


def _promoted(operands: Sequence[ArrayLike], strong: set[Format]) -> Format:
    if floats := {fmt for fmt in strong if fmt.is_float}:
        if F32 in floats or (F16 in floats and any(x.bits > 8 for x in strong - {F16})):
            return F32
        return floats.pop() if len(floats) == 1 else F16 if F16 in floats else BF16
    if float in map(type, operands):
        return F32
    return INT32 if INT32 in strong else integer_format(strong, python_ints(operands))


def python_ints(operands: Iterable[object]) -> list[int]:
    return [x for x in operands if isinstance(x, int) and not isinstance(x, bool)]


def integer_format(formats: Collection[Format], numbers: Sequence[int]) -> Format:
    """The narrowest that holds every value of `formats`, or int32 if a number is outside that."""
    integers = [fmt for fmt in formats if fmt is not BOOL]
    if not integers or INT32 in integers:
        return INT32 if integers or numbers else BOOL
    low, high = min(x.minimum for x in integers), max(x.maximum for x in integers)
    fmt = next((x for x in _NARROWEST_FIRST if x.minimum <= low and high <= x.maximum), INT32)
    return fmt if all(fmt.minimum <= x <= fmt.maximum for x in numbers) else INT32


def _format(x: ArrayLike) -> Format:
    return x.type.format if isinstance(x, Traced) else held_format(format_of(_as_numbers(x).dtype))


def _loses_top_bit(formats: Collection[Format], fmt: Format) -> bool:
    return fmt is INT32 and UINT32 in formats


def _is_uint32(x: ArrayLike) -> bool:
    return type(x) is not int and _format(x) is UINT32


def common_shape(operands: Sequence[ArrayLike]) -> tuple[int, ...]:
    return _broadcast_shapes([t.shape if isinstance(t, Traced) else np.shape(t) for t in operands])


def elementwise(name: str, *operands: ArrayLike) -> Array:
    formats = _formats(operands)
    fmt, shape = _promoted(operands, formats), common_shape(operands)
    if _loses_top_bit(formats, fmt) and alu.has_function(name, on_floats=False):
        if ops.UFUNCS[name].has(Trait.COMPARISON):
            return _compared_across_signs(name, *operands)
        is_unsigned_shift = name.endswith("_shift") and _is_uint32(operands[0])
        fmt = UINT32 if is_unsigned_shift else common_format(operands)
    if not fmt.is_signed and name == "absolute":
        return as_array(operands[0])
    name = _ON_BOOLS.get(name, name) if fmt is BOOL else name
    if not fmt.is_float and not alu.has_function(name, on_floats=False):
        fmt = F32
    elif fmt is BOOL and not _takes_bools(ops.UFUNCS[name]):
        fmt = INT32
    return Array(emit(ops.UFUNCS[name](tuple([as_value(x, fmt, shape) for x in operands]))))


def _compared_across_signs(name: str, x: ArrayLike, y: ArrayLike) -> Array:
    """A uint32 and a signed integer, which is the lesser wherever it is negative."""
    unsigned = elementwise(name, *(Array(as_value(side, UINT32)) for side in (x, y)))
    is_negative = elementwise("less", y if _is_uint32(x) else x, 0)
    holds_then = getattr(np, name)(*((0, -1) if _is_uint32(x) else (-1, 0)))
    return unsigned | is_negative if holds_then else unsigned & ~is_negative


def _takes_bools(ufunc: type[ops.Ufunc]) -> bool:
    is_extremum = ufunc in (ops.Maximum, ops.Minimum)
    return is_extremum or ufunc.has(Trait.COMPARISON) or ufunc.has(Trait.BITWISE)
