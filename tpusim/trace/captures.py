"""The NumPy arrays that a traced function uses: what they hold, and what is written over them.

`zeros += x` cannot put traced values in a NumPy array. A traced array replaces it instead, and the
statement binds the name to that. Other names for the NumPy array lead to it too when they meet
traced values. What NumPy alone did with them would be wrong, so until the trace ends the array is
read-only and has a dtype that NumPy cannot compute on. Views that were taken earlier keep their
dtype, so for their sake it is also filled with a NaN that can be told from others.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Source
from tpusim.ir.source_locations import user_source, warn
from tpusim.numerics.casts import admit
from tpusim.numerics.formats import HostArray, format_of
from tpusim.trace.storage import Storage
from tpusim.trace.widening import held_format

_FIX = "start from a traced array, such as np.zeros(..., like=x), or pass it as an argument"
_LOCKED = ("traced", "values")  # the fields of that dtype; NumPy would cast a single one
# By the size of an element. These NaNs signal, so any arithmetic on them changes their bits.
_POISON = {1: 0xFF, 2: 0xFDBF, 4: 0xFFBFFFFF, 8: 0xFFF7FFFFFFFFFFFF}
_PAYLOAD = 0x003FFFFF  # of an f32's NaN; NumPy's own have none


class _Lock:
    """Keeps NumPy from an array, and remembers how it was."""

    def __init__(self, array: HostArray) -> None:
        self.array, self._was = weakref.ref(array), (array.dtype, array.flags.writeable)
        layout = np.dtype([*zip(_LOCKED, (f"V{array.itemsize}", "V0"), strict=True)])
        array.dtype, array.flags.writeable = layout, False  # type: ignore[misc]

    def release(self) -> None:
        if (array := self.array()) is not None:
            array.dtype, array.flags.writeable = self._was  # type: ignore[misc]


@dataclass
class _Overwritten:
    lock: _Lock
    owner: _Lock  # of the array's memory, which lives as long as any view of it
    original: HostArray  # the owner's bits
    replacement: Storage
    source: Source | None

    def error(self) -> Error:
        problem = f"a NumPy array was given traced values at {self.source}"
        return Error(f"{problem}, so NumPy alone can neither compute on it nor change it; {_FIX}")

    def restore(self) -> None:
        self.owner.release()
        self.lock.release()
        if (owner := self.owner.array()) is not None:
            owner.flags.writeable, was_writable = True, owner.flags.writeable
            _bits(owner)[...], owner.flags.writeable = self.original, was_writable


@dataclass
class _Scope:
    snapshots: dict[int, HostArray]  # the latest, by the id of the array
    overwritten: list[_Overwritten] = field(default_factory=list)
    outer: "_Scope | None" = None  # the nearest that has overwritten any

    def __iter__(self) -> Iterator[_Overwritten]:
        yield from reversed(self.overwritten)
        yield from self.outer or ()


_scope: ContextVar[_Scope | None] = ContextVar("captures", default=None)


@contextmanager
def scope(*, is_control_flow: bool = False) -> Iterator[None]:
    """Of a program, a kernel, a branch or a loop. Afterwards NumPy's arrays are as they were."""
    outer = _scope.get() or _Scope({})
    own = _Scope(outer.snapshots, [], outer if outer.overwritten else outer.outer)
    token = _scope.set(own)
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        is_locked_out = not isinstance(error, Error) or repr(_LOCKED[0]) in str(error)
        for entry in _living(own) if is_locked_out else ():
            raise entry.error().with_traceback(error.__traceback__) from error
        raise
    finally:
        _scope.reset(token)
        for entry in reversed(own.overwritten):
            entry.restore()
    for entry in own.overwritten if is_control_flow else ():
        if entry.owner.array() is not None:
            problem = "a change to a NumPy array does not outlast a branch or a loop"
            warn(f"{problem}; {_FIX}", entry.source)


def _living(own: _Scope | None) -> Iterator[_Overwritten]:
    return (entry for entry in own or () if entry.owner.array() is not None)


def snapshot(thing: HostArray) -> HostArray:
    """What it holds now, as the machine takes it. The function may go on to change it."""
    array, own = admit(thing), _scope.get()
    array = array.astype(held_format(format_of(array.dtype)).dtype, copy=False)
    if _is_frozen(array):
        return array
    snapshots = own.snapshots if own else {}
    earlier = snapshots.get(id(thing))
    if earlier is None or earlier.dtype != array.dtype or not _same_bits(earlier, array):
        snapshots[id(thing)] = array.copy() if np.may_share_memory(array, thing) else array
    return snapshots[id(thing)]


def _is_frozen(array: object) -> bool:
    """As a file that is mapped for reading is."""
    return not isinstance(array, np.ndarray) or (
        not array.flags.writeable and _is_frozen(array.base)
    )


def _same_bits(a: HostArray, b: HostArray) -> bool:
    return np.array_equal(_bits(a), _bits(b))


def _bits(array: HostArray) -> HostArray:
    return np.asarray(array).view(f"u{array.itemsize}")


def replace(array: HostArray, replacement: Storage) -> None:
    """Lock a NumPy array until the scope ends, and redirect its uses to traced storage."""
    if (own := _scope.get()) is None:
        return
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    original = _bits(owner).copy()
    _bits(array)[...] = _POISON[array.itemsize]
    lock = _Lock(array)
    owners = lock if owner is array else _Lock(owner)
    own.overwritten.append(_Overwritten(lock, owners, original, replacement, user_source()))


def has_replacements() -> bool:
    return any(_living(_scope.get()))


def replacement(thing: object) -> Storage | None:
    """The traced storage that has replaced a NumPy array, if any has."""
    for entry in _scope.get() or ():
        if (array := entry.lock.array()) is thing and array is not None:
            if np.any(_bits(array) != _POISON[array.itemsize]):  # by way of an earlier view
                raise entry.error()
            return entry.replacement
    return None


def checked_array(thing: object, *, is_read: bool = True) -> HostArray:
    """As an array, unless NumPy made it from one that was overwritten. One that is only written
    may hold anything, as one from `np.empty` does."""
    array = np.asarray(thing)
    for entry in _scope.get() or ():
        overwritten = entry.lock.array()
        is_view = overwritten is not None and np.shares_memory(array, overwritten)
        if is_view or array.dtype.names == _LOCKED or (is_read and _is_poisoned(array)):
            raise entry.error()
    return array


def _is_poisoned(array: HostArray) -> bool:
    if array.dtype.kind not in "fV" or not format_of(array.dtype).is_float:
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.any(_bits(array[array != array].astype(np.float32)) & _PAYLOAD))
