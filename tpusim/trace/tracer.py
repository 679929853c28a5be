"""A stand-in for an array that records the NumPy calls made on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active, constant, emit, literal
from tpusim.ir.graph import Value
from tpusim.ir.traits import Trait
from tpusim.ir.types import EmptyError, Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import BF16, BOOL, F32, INT8, INT32, Format, format_of
from tpusim.trace import captures
from tpusim.trace.dispatch import NUMPY_RULES, call, has_rule, name_of, refuse
from tpusim.trace.storage import Layout, Storage

# Gives the value of a NumPy array that the code being traced has captured; by default a literal.
CAPTURE: ContextVar[Callable[[NDArray[Any]], Value]] = ContextVar("capture")

_METHODS = frozenset(dir(np.ndarray))
_IN_C_ORDER = Layout()
_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


class UnknownAttribute(Error, AttributeError):
    """Also an `AttributeError`, for the sake of `hasattr`."""


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: ufunc(*operands)


def _both_ways(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), lambda right, left: ufunc(left, right)


def _update(ufunc: np.ufunc) -> Callable[..., Any]:
    """An operator such as `+=`. A scalar never changes, as in NumPy: its name is bound anew."""

    def update(x: Array, y: Any) -> Any:
        if x.is_scalar:
            return ufunc(x, y)
        return call(ufunc.__name__, x, y, out=(x,), is_update=True)

    return update


class Traced:
    """What arrays and refs share: a type, and NumPy's protocols."""

    @property
    def type(self) -> Shape:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def size(self) -> int:
        return self.type.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        name = name_of(ufunc)
        return call(name if method == "__call__" else f"{name}.{method}", *args, **options)

    def __array_function__(self, func: Any, _: Any, args: Any, options: Any) -> Any:
        return call(name_of(func), *args, **options)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self.require_value()
        refuse(
            "a traced value cannot become or index a NumPy array; use .astype to cast it, ",
            "np.broadcast_to or np.stack to make a block of it, and a ref to look it up in",
            "np.stack to join several, np.zeros(..., like=x) for an array to assign it to, and "
            "nn.embedding(table, ids) to look it up in a table",
        )

    def require_value(self) -> None:
        raise Error("a ref is memory, not a value; read it with ref[...]")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length, and nothing to iterate over")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return call("getitem", self, index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> NoReturn:
        self.require_value()
        others = "& | ~ for `and` `or` `not`, and np.maximum or np.minimum for max or min"
        refuse(
            "a traced value is not known until it runs; use ",
            f"tl.when or np.where for `if`, {others}",
            f"nn.cond or np.where for `if`, nn.while_loop for `while`, {others}",
        )

    def __index__(self) -> NoReturn:
        self.require_value()
        others = "fori_loop for range, .astype for int or float, and NumPy for math"
        problem = "a traced value is not known until it runs, so it cannot be a Python number; use "
        refuse(problem, f"tl.{others}", f"nn.embedding to index a NumPy array, nn.{others}")

    __int__ = __float__ = __index__
    __divmod__, __rdivmod__ = _both_ways(np.divmod)
    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __pow__, __rpow__ = _both_ways(np.power)
    __lshift__, __rlshift__ = _both_ways(np.left_shift)
    __rshift__, __rrshift__ = _both_ways(np.right_shift)
    __lt__, __gt__ = _both_ways(np.less)
    __le__, __ge__ = _both_ways(np.less_equal)
    __eq__ = _operator(np.equal)
    __ne__ = _operator(np.not_equal)
    __neg__ = _operator(np.negative)
    __pos__ = _operator(np.positive)
    __abs__ = _operator(np.absolute)
    __invert__ = _operator(np.invert)


class Array(Traced):
    """A block or a scalar whose values exist only when the machine runs.

    A view has the `storage` of the array that it was made from.
    """

    def __init__(
        self, value: Value, storage: Storage | None = None, layout: Layout = _IN_C_ORDER
    ) -> None:
        self.storage, self.layout = storage or Storage(value), layout
        self.is_scalar = storage is None and not value.type.shape  # and not a 0-d array
        self.stands_for: np.dtype[Any] | None = None  # its dtype in NumPy, if the machine lacks it
        self._value, self._stored = value, self.storage.value

    @property
    def value(self) -> Value:
        """What it holds at this point of the program."""
        if self._stored is self.storage.value and not self.storage.is_stale:
            return self._value
        return self.storage.read(self.layout.moves)

    @value.setter
    def value(self, value: Value) -> None:
        """It was just given this value, which so need not be read back from its storage."""
        self._value, self._stored = value, self.storage.value

    @property
    def type(self) -> Shape:
        return self._value.type

    def require_value(self) -> None:
        pass

    def astype(self, dtype: Any, *, copy: bool = True, **options: Any) -> Array:
        cast: Array = call("astype", self, dtype, copy=copy, **options)
        return cast

    def view(self, dtype: Any = None) -> Array:
        view: Array = call("ndarray.view", self, self.dtype if dtype is None else dtype)
        return view

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: self)

    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def __getattr__(self, name: str) -> Any:
        """A method such as `sum` is the function of the same name, unless it has its own rule."""
        if name in ("item", "tolist"):
            return self.__index__
        for rule in (f"ndarray.{name}", name) if name in _METHODS else ():
            if has_rule(rule) and callable(getattr(np.ndarray, name)):
                return partial(call, rule, self)
        at = "write x[index] = value, or use np.where"
        fix = at if name == "at" else "compute it with NumPy's functions"
        raise UnknownAttribute(f"a traced array has no attribute {name!r}; {fix}")

    def __setitem__(self, index: Any, value: Any) -> None:
        call("setitem", self, index, value)

    def __copy__(self, _: object = None) -> Any:
        return call("copy", self) if self.ndim else self.copy()

    def __round__(self, digits: int | None = None) -> Any:
        return np.round(self).astype(INT32) if digits is None else np.round(self, digits)

    def __format__(self, spec: str) -> str:
        if spec:
            raise Error("a traced value is not known until it runs; show it with tl.debug_print")
        return repr(self)

    def __repr__(self) -> str:
        return f"Array({self.type})"

    __deepcopy__ = __copy__
    __iadd__, __isub__, __imul__ = map(_update, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__, __imod__ = map(_update, (np.divide, np.floor_divide, np.remainder))
    __ipow__, __imatmul__ = _update(np.power), _update(np.matmul)
    __iand__, __ior__, __ixor__ = map(_update, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__ = map(_update, (np.left_shift, np.right_shift))


def named_format(dtype: Any) -> Format:
    """The format to cast to. One of 64 bits narrows, but none other stands in for the one named."""
    fmt = format_of(dtype)
    if not isinstance(dtype, Format | str) or dtype in np.sctypeDict:
        native = np.dtype(dtype)
        if native != fmt.dtype and native not in (np.float64, np.int64):
            raise Error(f"the machine has no dtype {native}; cast to {fmt} or another that it has")
    return fmt


def _as_numbers(thing: Any) -> NDArray[Any]:
    array = np.asarray(thing)
    if array.dtype.kind in "OSU" and type(thing) is not int:
        raise Error(f"a number or an array is needed here, not {type(thing).__name__}")
    return array


def as_value(thing: Any, fmt: Format | None = None, shape: tuple[int, ...] | None = None) -> Value:
    """`thing` as a value, cast to `fmt` and broadcast to `shape` where those are given."""
    if isinstance(thing, Array):
        value = thing.value
    elif successor := captures.successor(thing):
        value = successor.read()
    elif _is_uniform(array := captures.current(_as_numbers(thing))):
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


def _is_uniform(array: NDArray[Any]) -> bool:
    if array.size == 0:
        raise EmptyError(f"an array of shape {array.shape} is empty")
    first = array.flat[:1].tobytes()
    return all(part.tobytes() == first * part.size for part in (array.flat[:64], array))


def _scalar(array: NDArray[Any], fmt: Format | None) -> Value:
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


def common_format(things: Sequence[Any]) -> Format:
    """The format that operands meet in. As in JAX, a Python number takes on the others'."""
    weak = [type(thing) for thing in things if type(thing) in (int, float)]
    strong = {
        thing.type.format if isinstance(thing, Traced) else format_of(_as_numbers(thing).dtype)
        for thing in things
        if type(thing) not in (int, float)
    }
    if floats := {fmt for fmt in strong if fmt.is_float}:
        return floats.pop() if len(floats) == 1 else F32 if F32 in floats else BF16
    if float in weak:
        return F32
    integers = strong - {BOOL}
    if INT8 in integers and any(type(x) is int and not -128 <= x < 128 for x in things):
        return INT32
    return integers.pop() if len(integers) == 1 else INT32 if integers or weak else BOOL


def common_shape(things: Sequence[Any]) -> tuple[int, ...]:
    return _broadcast_shapes([t.shape if isinstance(t, Traced) else np.shape(t) for t in things])


def elementwise(name: str, *operands: Any) -> Array:
    fmt, shape = common_format(operands), common_shape(operands)
    if fmt is BOOL and name == "absolute":
        return Array(as_value(*operands))
    name = _ON_BOOLS.get(name, name) if fmt is BOOL else name
    if not fmt.is_float and not alu.has_function(name, on_floats=False):
        fmt = F32
    elif fmt is BOOL and not _takes_bools(ops.UFUNCS[name]):
        fmt = INT32
    return Array(emit(ops.UFUNCS[name](tuple([as_value(x, fmt, shape) for x in operands]))))


def _takes_bools(ufunc: type[ops.Ufunc]) -> bool:
    is_extremum = ufunc in (ops.Maximum, ops.Minimum)
    return is_extremum or ufunc.has(Trait.COMPARISON) or ufunc.has(Trait.BITWISE)


NUMPY_RULES.update({name: partial(elementwise, name) for name in ops.UFUNCS})
