"""The NumPy arrays that a traced function uses: what they hold, and what is written over them.

`zeros += x` cannot put traced values in a NumPy array. A traced array takes over instead, and the
statement binds the name to that. Other names for the NumPy array lead to it too when they meet
traced values. What NumPy computes from them alone would be out of date, so the array is filled with
NaNs, which give that away, until the trace ends.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.ir.citing import user_source, warn
from tpusim.ir.graph import Source
from tpusim.ir.storage import Storage
from tpusim.numerics.casts import admit
from tpusim.numerics.formats import format_of

_FIX = "start from a traced array, such as np.zeros(..., like=x), or pass it as an argument"


@dataclass
class _Overwritten:
    array: "weakref.ref[NDArray[Any]]"
    view: NDArray[Any] | None  # the array itself if its memory is another's, to restore that
    original: NDArray[Any]
    successor: Storage
    source: Source | None


@dataclass
class _Scope:
    snapshots: dict[int, NDArray[Any]]  # the latest, by the id of the array
    overwritten: list[_Overwritten] = field(default_factory=list)
    outer: "_Scope | None" = None

    def __iter__(self) -> Iterator[_Overwritten]:
        yield from reversed(self.overwritten)
        yield from self.outer or ()


_scope: ContextVar[_Scope | None] = ContextVar("captures", default=None)


@contextmanager
def scope(*, is_control_flow: bool = False) -> Iterator[None]:
    """Of a program, a kernel, a branch or a loop. Afterwards NumPy's arrays are as they were."""
    outer = _scope.get()
    token = _scope.set(own := _Scope(outer.snapshots if outer else {}, [], outer))
    try:
        yield
    finally:
        _scope.reset(token)
        survivors = [(x, array) for x in own.overwritten[::-1] if (array := x.array()) is not None]
        for entry, array in survivors:
            array[...] = entry.original
    for entry, _ in survivors if is_control_flow else ():
        warn(f"a change to a NumPy array does not outlast a branch or a loop; {_FIX}", entry.source)


def snapshot(thing: Any) -> NDArray[Any]:
    """What it holds now, as the machine takes it. The function may go on to change it."""
    array, own = admit(thing), _scope.get()
    if not isinstance(thing, np.ndarray) or _is_frozen(array):
        return array
    snapshots = own.snapshots if own else {}
    earlier = snapshots.get(id(thing))
    if earlier is None or earlier.dtype != array.dtype or not _same_bits(earlier, array):
        snapshots[id(thing)] = array.copy() if np.may_share_memory(array, thing) else array
    return snapshots[id(thing)]


def _is_frozen(array: Any) -> bool:
    """As a file that is mapped for reading is."""
    return not isinstance(array, np.ndarray) or (
        not array.flags.writeable and _is_frozen(array.base)
    )


def _same_bits(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return np.array_equal(_bits(a), _bits(b))


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


def hand_over(array: NDArray[Any], successor: Storage) -> None:
    if (own := _scope.get()) is None:
        return
    source = user_source()

    def freed(_: object) -> None:
        if user_source() == source:  # by the statement itself, so it had no other name
            own.overwritten[:] = [x for x in own.overwritten if x.successor is not successor]

    view = None if array.base is None else array
    entry = _Overwritten(weakref.ref(array, freed), view, array.copy(), successor, source)
    own.overwritten.append(entry)
    _bits(array)[...] = _all_ones(array)  # a NaN in every format


def _all_ones(array: NDArray[Any]) -> int:
    return (1 << 8 * array.itemsize) - 1


def successor(thing: Any) -> Storage | None:
    """What has taken over from a NumPy array, if anything has and NumPy has not written since."""
    for entry in _scope.get() or ():
        if (array := entry.array()) is thing and array is not None:
            return entry.successor if np.all(_bits(array) == _all_ones(array)) else None
    return None


def current(thing: Any, array: NDArray[Any]) -> NDArray[Any]:
    """`array`, which is `thing`, unless NumPy computed it from an array that was overwritten."""
    if thing is np.nan or type(thing) in (int, bool):
        return array
    for entry in _scope.get() or ():
        problem = f"a NumPy array with another name was given traced values at {entry.source}"
        if (array != array).any():
            raise Error(f"{problem}, which NumPy alone cannot compute on; {_FIX}")
        are_floats = all(format_of(x.dtype).is_float for x in (array, entry.original))
        if not are_floats and type(thing) is not float:
            warn(f"{problem}, and this is wrong if NumPy computed it from that one; {_FIX}")
    return array
