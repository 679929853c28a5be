"""The traced array: a stand-in that sends each NumPy call made on it to that call's rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from tpusim.errors import Error
from tpusim.ir import Shape, Value
from tpusim.numerics.formats import INT32, Format, HostArray
from tpusim.trace.dispatch import Rule, call, has_rule, name_of, refuse
from tpusim.trace.storage import Layout, Storage

_METHODS = frozenset(dir(np.ndarray))
_IN_C_ORDER = Layout()
_call_for_array: Callable[..., Array] = call


class UnknownAttribute(Error, AttributeError):
    """Also an `AttributeError`, for the sake of `hasattr`."""


_Operator: TypeAlias = Callable[["Traced", "ArrayLike"], "Array"]


def _unary(ufunc: np.ufunc) -> Callable[[Traced], Array]:
    return lambda x: ufunc(x)


def _binary(ufunc: np.ufunc) -> tuple[_Operator, _Operator]:
    """An operator and its reflection."""
    return lambda *operands: ufunc(*operands), lambda right, left: ufunc(left, right)


def _in_place(ufunc: np.ufunc) -> Callable[[Array, ArrayLike], Array]:
    """An operator such as `+=`. A scalar never changes, as in NumPy: its name is rebound."""
    return lambda x, y: (
        ufunc(x, y) if x.is_scalar else call(ufunc.__name__, x, y, out=(x,), is_update=True)
    )


class Traced:
    """What arrays and refs share: a type, and NumPy's protocols."""

    @property
    def type(self) -> Shape:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def size(self) -> int:
        return self.type.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kw: object) -> Any:
        name = name_of(ufunc)
        return call(name if method == "__call__" else f"{name}.{method}", *args, **kw)

    def __array_function__(self, func: Rule, _: object, args: Any, options: Any) -> Any:
        return call(name_of(func), *args, **options)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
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

    def __getitem__(self, index: Index) -> Array:
        return _call_for_array("getitem", self, index)

    def __iter__(self) -> Iterator[Array]:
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

    def __divmod__(self, other: ArrayLike) -> tuple[DuckArray, DuckArray]:
        return np.divmod(self, other)

    def __rdivmod__(self, other: ArrayLike) -> tuple[DuckArray, DuckArray]:
        return np.divmod(other, self)

    __int__ = __float__ = __index__
    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder)
    __matmul__, __rmatmul__ = _binary(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __pow__, __rpow__ = _binary(np.power)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __lt__, __gt__ = _binary(np.less)
    __le__, __ge__ = _binary(np.less_equal)
    __eq__ = _binary(np.equal)[0]  # type: ignore[assignment]
    __ne__ = _binary(np.not_equal)[0]  # type: ignore[assignment]
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)


class Array(Traced):
    """A block or a scalar whose values exist only when the machine runs.

    A view has the `storage` of the array that it was made from.
    """

    def __init__(
        self, value: Value, storage: Storage | None = None, layout: Layout = _IN_C_ORDER
    ) -> None:
        self.storage, self.layout = storage or Storage(value), layout
        self.is_scalar = storage is None and not value.type.shape  # and not a 0-d array
        self.numpy_dtype: np.dtype[np.generic] | None = None  # see `uint64_tracking`
        self._value, self._stored = value, self.storage.value

    @property
    def value(self) -> Value:
        """What it holds at this point of the program."""
        if self._stored is self.storage.value and not self.storage.is_stale:
            return self._value
        return self.storage.read(self.layout.view_ops)

    @value.setter
    def value(self, value: Value) -> None:
        """Remember a value just written, to save reading it back from the storage."""
        self._value, self._stored = value, self.storage.value

    @property
    def type(self) -> Shape:
        return self._value.type

    def require_value(self) -> None:
        pass

    def astype(self, dtype: DTypeLike, *, copy: bool = True, **options: str) -> Array:
        return _call_for_array("astype", self, dtype, copy=copy, **options)

    def view(self, dtype: DTypeLike = None) -> Array:
        return _call_for_array("ndarray.view", self, self.dtype if dtype is None else dtype)

    def reshape(self, *shape: ShapeLike, **options: str) -> Array:
        return _call_for_array("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: AxisLike) -> Array:
        return _call_for_array("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Array:
        return self.transpose()

    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: self)

    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def __getattr__(self, name: str) -> Callable[..., Array]:
        """A method such as `sum` is the function of the same name, unless it has its own rule."""
        if name in ("item", "tolist"):
            return self.__index__
        for rule in (f"ndarray.{name}", name) if name in _METHODS else ():
            if has_rule(rule) and callable(getattr(np.ndarray, name)):
                return partial(call, rule, self)
        at = "write x[index] = value, or use np.where"
        fix = at if name == "at" else "compute it with NumPy's functions"
        raise UnknownAttribute(f"a traced array has no attribute {name!r}; {fix}")

    def __setitem__(self, index: Index, value: ArrayLike) -> None:
        call("setitem", self, index, value)

    def __copy__(self, _: object = None) -> Array:
        return _call_for_array("copy", self) if self.ndim else self.copy()

    def __round__(self, digits: int | None = None) -> DuckArray:
        return np.round(self).astype(INT32) if digits is None else np.round(self, digits)

    def __format__(self, spec: str) -> str:
        if spec:
            raise Error("a traced value is not known until it runs; show it with tl.debug_print")
        return repr(self)

    def __repr__(self) -> str:
        return f"Array({self.type})"

    __deepcopy__ = __copy__
    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = map(_in_place, (np.divide, np.floor_divide))
    __imod__, __ipow__, __imatmul__ = map(_in_place, (np.remainder, np.power, np.matmul))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__ = map(_in_place, (np.left_shift, np.right_shift))


DuckArray: TypeAlias = Array | HostArray  # what NumPy's functions give: traced if an operand is
ArrayLike: TypeAlias = DuckArray | np.generic | float
DTypeLike: TypeAlias = Format | npt.DTypeLike | None
ShapeLike: TypeAlias = int | Sequence[int] | npt.NDArray[np.integer]
AxisLike: TypeAlias = ShapeLike  # one axis, or several
Axis: TypeAlias = AxisLike | None  # where `None` means all of them
IndexItem: TypeAlias = ArrayLike | slice | EllipsisType | Sequence["IndexItem"] | None
Index: TypeAlias = IndexItem | tuple[IndexItem, ...]
