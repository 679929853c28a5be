"""An array that follows NumPy's protocols, so that a plain reference bounds its own error."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tpusim.numerics.formats import BOOL, F32, format_of
from tpusim.validator.dot_bounds import Mxu, integer_dot
from tpusim.validator.error_bounds import (
    Array,
    Bounded,
    constant,
    converted,
    extremum,
    selected,
    summed,
)
from tpusim.validator.numpy_bounds import (
    COMPOSITES,
    DOTS,
    MOVES,
    Untrackable,
    apply_ufunc,
    moved,
    promoted,
)

_EXTREMES: dict[Any, Callable[..., Bounded]] = {
    **dict.fromkeys((np.max, np.amax), partial(extremum, np.max)),
    **dict.fromkeys((np.min, np.amin), partial(extremum, np.min)),
}
_FILLS = {np.zeros_like: 0, np.empty_like: 0, np.ones_like: 1}
_MOVING_METHODS = {"reshape", "transpose", "swapaxes", "squeeze", "ravel", "flatten", "copy"}
_FUNCTION_METHODS = {"sum", "mean", "var", "std", "max", "min", "any", "all", "clip", "round"}
_FUNCTION_METHODS |= {"dot", "repeat", "take", "cumsum", "argsort", "argmax", "argmin"}


class Tracked(NDArrayOperatorsMixin):
    """A `Bounded` that acts as an array. With no `mxu`, it is ideal: nothing rounds."""

    def __init__(self, bounded: Bounded, mxu: Mxu | None) -> None:
        self.bounded = bounded if mxu else replace(bounded, error=None)
        self.mxu = mxu
        if mxu and bounded.error is not None and bounded.fmt.is_float and bounded.fmt is not F32:
            mxu.formats.add(bounded.fmt)
        self.shape, self.ndim, self.size = (
            np.shape(bounded.value),
            bounded.value.ndim,
            bounded.value.size,
        )
        self.dtype = bounded.fmt.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a function that asks `isinstance(x, np.ndarray)` does what it does in NumPy."""
        return np.ndarray

    def __array_ufunc__(
        self,
        ufunc: np.ufunc,
        method: str,
        *inputs: Any,
        out: Any = None,
        dtype: Any = None,
        **axes: Any,
    ) -> Any:
        if method == "reduce" and ufunc is np.add:
            return np.sum(*inputs, **{"axis": 0, **axes})
        if method != "__call__" or axes:
            raise Untrackable
        if dtype is not None:
            inputs = tuple(x.astype(dtype) if isinstance(x, Tracked) else x for x in inputs)
        if ufunc in DOTS:
            result = self._dot(*DOTS[ufunc](*inputs))
        else:
            result = self._like(apply_ufunc(ufunc.__name__, ufunc, *_unwrapped(inputs)))
        if out is None:
            return result
        if isinstance(out[0], Tracked):
            out[0][...] = result
            return out[0]
        # `plain += tracked` rebinds its name to what this returns, so tracking goes on.
        out[0][...] = result.bounded.value
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if "out" in kwargs:
            raise Untrackable
        if function in COMPOSITES:
            return COMPOSITES[function](*args, **kwargs)
        if function in DOTS:
            kwargs.pop("dtype", None)
            return self._dot(*DOTS[function](*args, **kwargs))
        if function is np.sum:
            depth = self.mxu.sum_depth if self.mxu else 0
            return self._reduce(partial(summed, depth=depth), *args, **kwargs)
        if function in _EXTREMES:
            return self._reduce(_EXTREMES[function], *args, **kwargs)
        if function in _FILLS:
            return self._filled(args[0], _FILLS[function], *args[1:], **kwargs)
        if function is np.full_like:
            return self._filled(*args, **kwargs)
        if function is np.where and len(args) == 3:
            condition, *sides = _unwrapped(args)
            return self._like(selected(converted(promoted(condition)[0], BOOL), *promoted(*sides)))
        kwargs = {name: _plain(value) for name, value in kwargs.items()}
        if function is np.pad:
            return self._pad(args[0], *_plain(args[1:]), **kwargs)
        if function in MOVES:
            rest = _plain(args[1:])
            return self._like(moved(lambda x: function(x, *rest, **kwargs), _unwrapped(args[0])))
        return function(*_plain(args), **kwargs)

    def astype(self, dtype: Any, copy: bool = True) -> "Tracked":
        x, fmt = self.bounded, format_of(dtype)
        if np.dtype(dtype) != fmt.dtype and np.dtype(dtype).itemsize <= 4:
            raise Untrackable  # such as float16: a rounding that the machine does not have
        result = converted(x, F32 if fmt.is_float and not self.mxu else fmt)
        narrows = fmt.is_float and fmt not in (F32, x.fmt) and x.is_exact
        if self.mxu and narrows and not np.array_equal(result.value, x.value, equal_nan=True):
            self.mxu.has_rounded = self.mxu.has_cast = True
            self.mxu.formats.add(fmt)
        return Tracked(moved(np.copy, replace(result, fmt=fmt)), self.mxu)

    def __getitem__(self, index: Any) -> "Tracked":
        index = _plain(index)
        return Tracked(moved(lambda x: x[index], self.bounded), self.mxu)

    def __setitem__(self, index: Any, item: Any) -> None:
        index, target = _plain(index), self.bounded
        if isinstance(item, Tracked):
            source = item.astype(self.dtype).bounded
        else:
            source = constant(np.asarray(item), target.fmt)
        if self.mxu and target.error is None and not source.is_exact:
            if target.value.base is not None:
                raise Untrackable  # the array that this is a view of would miss the errors
            target.error = np.zeros(self.shape)
        target.value[index] = source.value
        if target.error is not None:
            target.error[index] = source.errors()

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return self._like(moved(lambda x: getattr(x, name), self.bounded))
        if name in _MOVING_METHODS:
            return lambda *args, **kwargs: self._like(
                moved(lambda x: getattr(x, name)(*args, **kwargs), self.bounded)
            )
        if name in _FUNCTION_METHODS:
            return partial(getattr(np, name), self)
        if name in ("item", "tolist"):
            return getattr(_plain(self), name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self.bounded.value)

    def __iter__(self) -> Iterator["Tracked"]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(_plain(self), dtype)

    def __index__(self) -> int:
        return int(_plain(self).__index__())

    def __bool__(self) -> bool:
        return bool(_plain(self))

    def __float__(self) -> float:
        if not self.bounded.is_exact:
            raise Untrackable
        return float(self.bounded.value.item())

    def _like(self, result: Any) -> Any:
        if isinstance(result, list):
            return [Tracked(part, self.mxu) for part in result]
        return Tracked(result, self.mxu)

    def _dot(self, contract: Any, a: Any, b: Any, length: int) -> Any:
        (a,), (b,) = promoted(_unwrapped(a)), promoted(_unwrapped(b))
        if self.mxu:
            return self._like(self.mxu.dot(contract, a, b, length))
        if a.fmt.is_float or b.fmt.is_float:
            return self._like(Bounded(np.asarray(contract(a.value, b.value)), None, F32))
        return self._like(integer_dot(contract, a, b, length))

    def _reduce(
        self, rule: Any, x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
    ) -> Any:
        x = x if dtype is None else x.astype(dtype)
        return self._like(rule(x.bounded, axis=axis, keepdims=keepdims))

    def _filled(self, like: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
        value = np.full(like.shape if shape is None else shape, fill_value)
        x = constant(value, format_of(like.dtype if dtype is None else dtype))
        return self._like(replace(x, error=x.errors().copy()))  # for its views to share

    def _pad(self, x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
        if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
            raise Untrackable
        pad: Any = partial(np.pad, pad_width=pad_width, mode=mode)
        if mode != "constant" or not np.any(constant_values):
            return self._like(moved(pad, x.bounded))
        inside = pad(np.ones(x.shape, bool))
        border = pad(np.zeros(x.shape), constant_values=constant_values)
        fill = self._like(constant(border, x.bounded.fmt))
        return np.where(inside, self._like(moved(pad, x.bounded)), fill)


def _unwrapped(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_unwrapped(part) for part in item]
    return item.bounded if isinstance(item, Tracked) else item


def _plain(item: Any) -> Any:
    """`item` without tracking, which only exact integers can give up at no loss."""
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    if not isinstance(item, Tracked):
        return item
    if item.bounded.fmt.is_float or not item.bounded.is_exact:
        raise Untrackable
    return item.bounded.value
