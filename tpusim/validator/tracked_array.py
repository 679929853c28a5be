"""An array that carries an error bound through an unchanged NumPy reference.

It implements NumPy's dispatch protocols with the rules in `numpy_bounds`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from tpusim.numerics.formats import BOOL, F32, HostArray, format_of
from tpusim.validator import numpy_bounds as rules
from tpusim.validator.dot_bounds import Contraction, MxuModel, integer_dot
from tpusim.validator.error_bounds import Axis, Interval, constant, converted, selected, summed
from tpusim.validator.numpy_bounds import Untrackable, apply_ufunc, moved, moved_many, promoted

_DType = DTypeLike | None
_Function = Callable[..., object]

_MOVEMENT_METHODS = {"reshape", "transpose", "swapaxes", "squeeze", "ravel", "flatten", "copy"}
_FUNCTION_METHODS = {"sum", "mean", "var", "std", "max", "min", "any", "all", "clip", "round"}
_FUNCTION_METHODS |= {"dot", "repeat", "take", "cumsum", "argsort", "argmax", "argmin"}


class TrackedArray(NDArrayOperatorsMixin):
    """An `Interval` that acts as an array. With no `mxu` nothing rounds, so it has no error."""

    def __init__(self, interval: Interval, mxu: MxuModel | None) -> None:
        self.interval = interval if mxu else replace(interval, error=None)
        self.mxu = mxu
        if mxu and interval.error is not None and interval.fmt.is_float and interval.fmt is not F32:
            mxu.formats.add(interval.fmt)
        self.shape, self.ndim = interval.value.shape, interval.value.ndim
        self.size, self.dtype = interval.value.size, interval.fmt.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a function that asks `isinstance(x, np.ndarray)` does what it does in NumPy."""
        return np.ndarray

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> object:
        out, dtype = kwargs.pop("out", None), kwargs.pop("dtype", None)
        if method == "reduce" and ufunc is np.add:
            return np.sum(*inputs, **{"axis": 0, **kwargs})
        if method != "__call__" or kwargs:
            raise Untrackable
        if dtype is not None:
            inputs = tuple(x.astype(dtype) if isinstance(x, TrackedArray) else x for x in inputs)
        if ufunc in rules.DOTS:
            result = self._dot(*rules.DOTS[ufunc](*inputs))
        else:
            result = self._like(apply_ufunc(ufunc.__name__, ufunc, *_unwrapped(inputs)))
        if out is None:
            return result
        if isinstance(out[0], TrackedArray):
            out[0][...] = result
            return out[0]
        # `plain += tracked` rebinds its name to what this returns, so tracking goes on.
        out[0][...] = result.interval.value
        return result

    def __array_function__(
        self, function: _Function, types: object, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if "out" in kwargs:
            raise Untrackable
        if function in rules.COMPOSITES:
            return rules.COMPOSITES[function](*args, **kwargs)
        if function in rules.DOTS:
            kwargs.pop("dtype", None)
            return self._dot(*rules.DOTS[function](*args, **kwargs))
        if function is np.sum:
            depth = self.mxu.sum_depth if self.mxu else 0
            return self._reduce(partial(summed, depth=depth), *args, **kwargs)
        if function in rules.EXTREMES:
            return self._reduce(rules.EXTREMES[function], *args, **kwargs)
        if function in rules.FILLS:
            return self._filled(args[0], rules.FILLS[function], *args[1:], **kwargs)
        if function is np.full_like:
            return self._filled(*args, **kwargs)
        if function is np.where and len(args) == 3:
            condition, *sides = _unwrapped(args)
            return self._like(selected(converted(promoted(condition)[0], BOOL), *promoted(*sides)))
        kwargs = {name: _plain(value) for name, value in kwargs.items()}
        if function is np.pad:
            return self._pad(args[0], *_plain(args[1:]), **kwargs)
        if function in rules.DATA_MOVEMENT:
            rest = _plain(args[1:])
            found = moved_many(lambda x: function(x, *rest, **kwargs), _unwrapped(args[0]))
            return list(map(self._like, found)) if isinstance(found, list) else self._like(found)
        return function(*_plain(args), **kwargs)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self:
        x, fmt = self.interval, format_of(dtype)
        result = converted(x, F32 if fmt.is_float and not self.mxu else fmt)
        narrows = fmt.is_float and fmt not in (F32, x.fmt) and x.is_exact
        if self.mxu and narrows and not np.array_equal(result.value, x.value, equal_nan=True):
            self.mxu.has_rounded = self.mxu.has_cast = True
            self.mxu.formats.add(fmt)
        return self._like(moved(np.copy, replace(result, fmt=fmt)))

    def __getitem__(self, index: object) -> Self:
        at = _plain(index)
        return self._like(moved(lambda x: x[at], self.interval))

    def __setitem__(self, index: object, item: Self | ArrayLike) -> None:
        at, target = _plain(index), self.interval
        if isinstance(item, TrackedArray):
            source = item.astype(self.dtype).interval
        else:
            source = constant(np.asarray(item), target.fmt)
        if self.mxu and target.error is None and not source.is_exact:
            if target.value.base is not None:
                raise Untrackable  # the array that this is a view of would miss the errors
            target.error = np.zeros(self.shape)
        target.value[at] = source.value
        if target.error is not None:
            target.error[at] = source.errors()

    def __getattr__(self, name: str) -> object:
        if name in ("T", "mT"):
            return self._like(moved(lambda x: getattr(x, name), self.interval))
        if name in _MOVEMENT_METHODS:
            return lambda *args, **kwargs: self._like(
                moved(lambda x: getattr(x, name)(*args, **kwargs), self.interval)
            )
        if name in _FUNCTION_METHODS:
            return partial(getattr(np, name), self)
        if name in ("item", "tolist"):
            return getattr(_plain(self), name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self.interval.value)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: _DType = None, copy: bool | None = None) -> HostArray:
        return np.array(_plain(self), dtype)

    def __index__(self) -> int:
        return int(_plain(self).__index__())

    def __bool__(self) -> bool:
        return bool(_plain(self))

    def __float__(self) -> float:
        if not self.interval.is_exact:
            raise Untrackable
        return float(self.interval.value.item())

    def _like(self, result: Interval) -> Self:
        return type(self)(result, self.mxu)

    def _dot(self, contract: Contraction, lhs: ArrayLike, rhs: ArrayLike, length: int) -> Self:
        (a,), (b,) = promoted(_unwrapped(lhs)), promoted(_unwrapped(rhs))
        if self.mxu:
            return self._like(self.mxu.dot(contract, a, b, length))
        if a.fmt.is_float or b.fmt.is_float:
            return self._like(Interval(np.asarray(contract(a.value, b.value)), None, F32))
        return self._like(integer_dot(contract, a, b, length))

    def _reduce(
        self,
        rule: Callable[..., Interval],
        x: Self,
        axis: Axis = None,
        dtype: _DType = None,
        *,
        keepdims: bool = False,
    ) -> Self:
        x = x if dtype is None else x.astype(dtype)
        return self._like(rule(x.interval, axis=axis, keepdims=keepdims))

    def _filled(
        self, like: Self, fill_value: ArrayLike, dtype: _DType = None, shape: Axis = None
    ) -> Self:
        value = np.full(like.shape if shape is None else shape, fill_value)
        x = constant(value, format_of(like.dtype if dtype is None else dtype))
        return self._like(replace(x, error=x.errors().copy()))  # for its views to share

    def _pad(
        self, x: Self, pad_width: Any, mode: str = "constant", constant_values: ArrayLike = 0
    ) -> object:
        if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
            raise Untrackable
        pad: Callable[..., HostArray] = partial(np.pad, pad_width=pad_width, mode=mode)
        if mode != "constant" or not np.any(constant_values):
            return self._like(moved(pad, x.interval))
        inside = pad(np.ones(x.shape, bool))
        border = pad(np.zeros(x.shape), constant_values=constant_values)
        fill = self._like(constant(border, x.interval.fmt))
        return np.where(inside, self._like(moved(pad, x.interval)), fill)


def _unwrapped(item: object) -> Any:
    if isinstance(item, list | tuple):
        return [_unwrapped(part) for part in item]
    return item.interval if isinstance(item, TrackedArray) else item


def _plain(item: Any) -> Any:
    """`item` without tracking. Only exact integers can drop it and lose nothing."""
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    if not isinstance(item, TrackedArray):
        return item
    if item.interval.fmt.is_float or not item.interval.is_exact:
        raise Untrackable
    return item.interval.value
