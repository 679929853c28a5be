"""What a traced array shares with its views.

A graph's values never change. A write makes a new value, which the storage then stands for, and a
view is read again by repeating the moves that made it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.ir.builder import active, active_or_none, emit
from tpusim.ir.graph import Op, Value


class Layout(NamedTuple):
    """How an array lies in its storage."""

    moves: tuple[Op, ...] = ()  # from the storage's value to the array's
    # In elements, as NumPy would have them. Empty stands for C order, and None for unknown.
    strides: tuple[int, ...] | None = ()
    writable: bool = True


class Storage:
    # Those that NumPy may or may not have made the same memory, if there are any. It is among them.
    twins: Sequence["Storage"] = ()
    is_stale = False

    def __init__(self, value: Value) -> None:
        self.value, self.builder = value, active_or_none()

    def read(self, moves: Sequence[Op] = ()) -> Value:
        if self.is_stale:
            raise Error(
                "this array may share its memory with one that has since been changed, as only its "
                "order in memory decides whether NumPy's reshape copies; reshape a .copy() of it"
            )
        value = self.value
        for move in moves:
            value = moved(value, move)
        return value

    def write(self, value: Value) -> None:
        self.rebind(value)
        for twin in self.twins:
            if twin is not self:
                twin.rebind(twin.value)  # so that a loop is traced again, and meets it stale
                twin.is_stale = True

    def rebind(self, value: Value) -> None:
        """A branch or a loop notes what it changes outside itself, to carry that out of it."""
        if self.builder is not (builder := active()):
            builder.changed.setdefault(self, self.value)
        self.value = value

    def add_twin(self, other: "Storage") -> None:
        twins = self.twins if isinstance(self.twins, list) else [self]
        twins.append(other)
        self.twins = other.twins = twins


def moved(value: Value, move: Op) -> Value:
    return emit(move.on(value, *move.operands[1:]))
