"""`x[mask]`. Its shape depends on the data, yet it can be updated, assigned and summed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tpusim.errors import Error
from tpusim.ir import Source
from tpusim.ir.source_locations import located, user_source
from tpusim.trace.data_movement import expand_index, reshape
from tpusim.trace.dispatch import Rule
from tpusim.trace.tracer import Array, ArrayLike, Index, IndexItem, UnknownAttribute

DATA_DEPENDENT = (
    "the shape of x[mask] depends on the data, and a program's shapes are fixed; "
    "use np.where(mask, x, 0)"
)
_REDUCTIONS = ("sum", "prod", "mean")


def select(x: Array, index: Index) -> "Selection | None":
    """If `index` is one traced mask, with nothing but `:` and `...` beside it."""
    items = index if isinstance(index, tuple) else (index,)
    picks = [item for item in items if item is not ... and not _is_colon(item)]
    if len(picks) != 1 or not isinstance(mask := picks[0], Array) or mask.dtype != np.bool_:
        return None
    by_axis = [part for item in items for part in ([item] * mask.ndim if item is mask else [item])]
    axes = [at for at, item in enumerate(expand_index(tuple(by_axis), x.ndim)) if item is mask]
    if not axes or mask.shape != tuple(x.shape[axis] for axis in axes):
        raise Error(f"a mask of shape {mask.shape} does not suit those axes of {x.type}")
    return Selection(Array(x.value), Array(mask.value), x.ndim - 1 - axes[-1], user_source())


def _is_colon(item: IndexItem) -> bool:
    return isinstance(item, slice) and all(x is None for x in (item.start, item.stop, item.step))


@dataclass(eq=False)
class Selection(NDArrayOperatorsMixin):
    """All of `whole`, of which only what `mask` picks counts."""

    whole: Array
    mask: Array
    rest: int  # how many axes follow the mask's
    source: Source | None

    @property
    def picked(self) -> Array:
        """The mask, ready to broadcast."""
        return reshape(self.mask, self.mask.shape + (1,) * self.rest)

    def unmasked(self, operand: "ArrayLike | Selection") -> ArrayLike:
        """An operand that goes with this selection, as one that goes with `whole`."""
        if isinstance(operand, Selection):
            if operand.mask.value is self.mask.value and operand.rest == self.rest:
                return operand.whole
        elif np.ndim(operand) <= self.rest:
            return operand
        raise Error(
            "the shape of x[mask] depends on the data, so it goes only with one value for every "
            "place, or with y[mask] of the same mask; otherwise use np.where"
        )

    def __array_ufunc__(
        self,
        ufunc: np.ufunc,
        method: str,
        *args: ArrayLike,
        out: tuple["Selection", ...] = (),
        **options: object,
    ) -> "Selection":
        is_plain = method == "__call__" and ufunc.nout == 1 and not (ufunc.signature or options)
        if not is_plain or not all(isinstance(x, Selection) for x in out):
            self.refuse()
        result = ufunc(*map(self.unmasked, args), out=tuple(map(self.unmasked, out)) or None)
        return replace(self, whole=result)

    def __array_function__(self, func: Rule, _: object, args: Any, options: Any) -> object:
        if func not in (getattr(np, name) for name in _REDUCTIONS) or args[0] is not self:
            self.refuse()
        return self._reduce(func.__name__, *args[1:], **options)

    def __getattr__(self, name: str) -> Callable[..., Array]:
        if name not in _REDUCTIONS:
            raise UnknownAttribute(DATA_DEPENDENT)
        return partial(self._reduce, name)

    def _reduce(self, name: str, axis: int | None = None) -> Array:
        is_leading = self.mask.ndim + self.rest == self.whole.ndim
        if axis is not None and not (axis == 0 and is_leading):
            self.refuse()
        axes = None if axis is None else tuple(range(self.mask.ndim))
        reduced: Array = getattr(np, name)(self.whole, axes, where=self.picked)
        return reduced

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise located(Error(DATA_DEPENDENT), self.source)

    __array__ = __len__ = __bool__ = __getitem__ = __setitem__ = refuse
