"""What a traced array shares with its views.

A graph's values never change. A write makes a new value and binds the storage to it. A view is then
read by applying the ops that made it (slices, transposes, reshapes) to that new value.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.ir import Op, Value
from tpusim.ir.builder import active, active_or_none, emit


class Layout(NamedTuple):
    """How an array lies in its storage."""

    view_ops: tuple[Op, ...] = ()  # from the storage's value to the array's
    # In elements, as NumPy would have them. Empty stands for C order, and None for unknown.
    strides: tuple[int, ...] | None = ()
    writable: bool = True


class Storage:
    # Those that may be the same memory in NumPy, itself included. A write makes the others stale.
    may_alias: Sequence["Storage"] = ()
    is_stale = False

    def __init__(self, value: Value) -> None:
        self.value, self.builder = value, active_or_none()

    def read(self, view_ops: Sequence[Op] = ()) -> Value:
        if self.is_stale:
            raise Error(
                "this array may share its memory with one that has since been changed, as only its "
                "order in memory decides whether NumPy's reshape copies; reshape a .copy() of it"
            )
        value = self.value
        for op in view_ops:
            value = reapply(value, op)
        return value

    def write(self, value: Value) -> None:
        self.rebind(value)
        for other in self.may_alias:
            if other is not self:
                other.rebind(other.value)  # so that a loop is traced again, and meets it stale
                other.is_stale = True

    def rebind(self, value: Value) -> None:
        """A branch or a loop notes what it changes outside itself, to carry that out of it."""
        if self.builder is not (builder := active()):
            builder.changed.setdefault(self, self.value)
        self.value = value

    def add_alias(self, other: "Storage") -> None:
        aliases = self.may_alias if isinstance(self.may_alias, list) else [self]
        aliases.append(other)
        self.may_alias = other.may_alias = aliases


def reapply(value: Value, op: Op) -> Value:
    """The same view of another value."""
    return emit(op.on(value, *op.operands[1:]))
