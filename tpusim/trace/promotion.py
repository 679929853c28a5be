"""Turns operands into values of the IR, with type promotion and broadcasting."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Trait, Value, ops
from tpusim.ir.builder import active, constant, emit, literal
from tpusim.ir.types import EmptyError
from tpusim.numerics import alu
from tpusim.numerics.formats import BF16, BOOL, F32, INT8, INT32, Format, HostArray, format_of
from tpusim.trace import captures
from tpusim.trace.tracer import Array, ArrayLike, DTypeLike, Traced

# Gives the value of a NumPy array that the code being traced has captured; by default a literal.
CAPTURE: ContextVar[Callable[[HostArray], Value]] = ContextVar("capture")

_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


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
    first = array.flat[:1].tobytes()
    return all(part.tobytes() == first * part.size for part in (array.flat[:64], array))


def _scalar(array: HostArray, fmt: Format | None) -> Value:
    """The constant that every element of `array` holds."""
    own = INT32 if array.dtype == object else format_of(array.dtype)  # an int past 64 bits
    number = array.flat[0]
    if own.is_float or (fmt is not None and fmt.is_float):
        value = constant(float(number), F32)
    elif -(2**31) <= int(number) < 2**31:
        value = constant(number, BOOL if own is BOOL else INT32)
    else:
        raise Error(f"the integer {number} does not fit in 32 bits")
    narrow = own.packing > 1 and own is not BOOL and fmt is None
    return emit(ops.Convert((value,), format=own)) if narrow else value


def common_format(operands: Sequence[ArrayLike]) -> Format:
    """The format that operands are promoted to. As in JAX, a Python number takes on the others'."""
    weak = [type(operand) for operand in operands if type(operand) in (int, float)]
    strong = {
        operand.type.format
        if isinstance(operand, Traced)
        else format_of(_as_numbers(operand).dtype)
        for operand in operands
        if type(operand) not in (int, float)
    }
    if floats := {fmt for fmt in strong if fmt.is_float}:
        return floats.pop() if len(floats) == 1 else F32 if F32 in floats else BF16
    if float in weak:
        return F32
    integers = strong - {BOOL}
    if INT8 in integers and any(type(x) is int and not -128 <= x < 128 for x in operands):
        return INT32
    return integers.pop() if len(integers) == 1 else INT32 if integers or weak else BOOL


def common_shape(operands: Sequence[ArrayLike]) -> tuple[int, ...]:
    return _broadcast_shapes([t.shape if isinstance(t, Traced) else np.shape(t) for t in operands])


def elementwise(name: str, *operands: ArrayLike) -> Array:
    fmt, shape = common_format(operands), common_shape(operands)
    if fmt is BOOL and name == "absolute":
        return as_array(operands[0])
    name = _ON_BOOLS.get(name, name) if fmt is BOOL else name
    if not fmt.is_float and not alu.has_function(name, on_floats=False):
        fmt = F32
    elif fmt is BOOL and not _takes_bools(ops.UFUNCS[name]):
        fmt = INT32
    return Array(emit(ops.UFUNCS[name](tuple([as_value(x, fmt, shape) for x in operands]))))


def _takes_bools(ufunc: type[ops.Ufunc]) -> bool:
    is_extremum = ufunc in (ops.Maximum, ops.Minimum)
    return is_extremum or ufunc.has(Trait.COMPARISON) or ufunc.has(Trait.BITWISE)
