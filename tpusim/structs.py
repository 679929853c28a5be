"""NumPy structured arrays, defined once for NumPy, Numba and the type checker.

    class Slot(Struct):
        cycle: int
        channel: Int32
        origin: Annotated[NDArray[np.int64], (3,)]

    slots = Slot.zeros(8)  # a StructArray[Slot]

Jitted code reads a row's fields as attributes, `slots[i].cycle`. In Python a row is a `np.void`,
which has only keys: `slots[i]["cycle"]`, or `slots["cycle"]` for the column.
"""

import inspect
import typing
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, TypeVar, cast, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Narrow in memory only: Numba does integer arithmetic in 64 bits.
Int32 = Annotated[int, np.int32]

Row = TypeVar("Row", bound="Struct")
_Index = int | np.integer


class Struct:
    """A row. Its annotations, in order, are the fields of `dtype`, packed unless `align=True`.

    `int` is int64 and `float` is float64. `Annotated[NDArray[T], shape]` is an array in the row.
    """

    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls, align: bool = False) -> None:
        fields = inspect.get_annotations(cls, eval_str=True)
        cls.dtype = np.dtype([(name, _dtype_of(hint)) for name, hint in fields.items()], align)

    @classmethod
    def zeros(cls, shape: int | Sequence[int]) -> "StructArray[Self]":
        return cls.view(np.zeros(shape, cls.dtype))

    @classmethod
    def empty(cls, shape: int | Sequence[int]) -> "StructArray[Self]":
        return cls.view(np.empty(shape, cls.dtype))

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[object, ...]]) -> "StructArray[Self]":
        return cls.view(np.array(rows, cls.dtype))

    @classmethod
    def view(cls, array: NDArray[np.generic]) -> "StructArray[Self]":
        """The same memory, as rows of this type."""
        return cast("StructArray[Self]", array.view(cls.dtype))

    if TYPE_CHECKING:

        def __getitem__(self, field: str) -> Any: ...
        def __setitem__(self, field: str, value: object) -> None: ...


class StructArray(np.ndarray[tuple[int, ...], np.dtype[np.void]], Generic[Row]):
    """For annotations only. Integers give a row, so write `grid[i, ...]` for a subarray."""

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Row: ...
        @overload
        def __getitem__(self, key: str) -> NDArray[Any]: ...
        @overload
        def __getitem__(self, key: slice | list[int] | NDArray[np.integer | np.bool]) -> Self: ...
        @overload
        def __getitem__(self, key: tuple[_Index, EllipsisType]) -> Self: ...
        def __getitem__(self, key: object) -> object: ...
        def __iter__(self) -> Iterator[Row]: ...


def _dtype_of(hint: type) -> DTypeLike:
    if typing.get_origin(hint) is not Annotated:
        return np.int64 if hint is int else hint
    kind, detail = typing.get_args(hint)
    if kind is int:
        return _dtype_of(detail)
    while typing.get_args(kind):  # NDArray[T] is ndarray[shape, dtype[T]]
        kind = typing.get_args(kind)[-1]
    return kind, detail
