"""Refs: the memory that a kernel's body reads and writes by indexing."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, replace
from typing import NoReturn

from tpusim.errors import Error
from tpusim.ir import Buffer, Space, Value, Window, ops
from tpusim.ir.builder import active, constant
from tpusim.ir.types import Shape, dimensions
from tpusim.numerics.formats import BOOL, INT32
from tpusim.trace.control_flow import as_index
from tpusim.trace.data_movement import expand_index, fit_to, getitem, reshape, static_range
from tpusim.trace.tracer import Array, ArrayLike, IndexItem, Traced, UnknownAttribute


@dataclass(frozen=True, eq=False)
class Slice:
    start: ArrayLike
    size: int


RefIndex = IndexItem | Slice | tuple[object, ...]  # the items are checked as they are used


def ds(start: ArrayLike, size: int) -> Slice:
    """`size` elements from `start`, which may be traced."""
    if isinstance(size, Traced):
        raise Error("the size of a slice must be fixed; take the most, and mask it with np.where")
    return Slice(start, dimensions(size, "the size of a slice")[0])


class Ref(Traced):
    """Memory. `ref[index]` loads, `ref[index] = x` stores, and `ref.at[index]` is a part of it."""

    def __init__(self, buffer: Buffer, window: Window | None = None) -> None:
        self.buffer, self._window = buffer, window

    @property
    def window(self) -> Window:
        return self._window or whole(self.buffer)

    @property
    def type(self) -> Shape:
        return self._window.type if self._window else self.buffer.type

    @property
    def at(self) -> _Parts:
        return _Parts(self)

    def __getitem__(self, index: RefIndex) -> Array:
        window, rest = self._narrowed(index)
        if self.buffer.space is Space.CMEM:
            staged = _staging(window)
            copy_and_wait(window, staged)
            window = staged
        loaded = self._access(ops.Load, window)[0]
        return getitem(reshape(Array(loaded), window.type.shape), rest)

    def __setitem__(self, index: RefIndex, value: ArrayLike) -> None:
        self.require_writable()
        window, rest = self._narrowed(index)
        if any(item is not None and item != slice(None) for item in rest):
            raise Error(f"a store to {self.buffer.name} takes slices with a step of 1")
        # As in Pallas, a traced value is never cast silently.
        fmt = None if isinstance(value, Traced) else self.type.format
        sizes = iter(window.type.shape)
        shape = tuple(1 if item is None else next(sizes) for item in rest)
        target = _staging(window) if self.buffer.space is Space.CMEM else window
        stored = reshape(fit_to(value, fmt, shape), with_lanes(target).type.shape)
        self._access(ops.Store, target, stored.value)
        if target is not window:
            copy_and_wait(target, window)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnknownAttribute(f"a ref has no attribute {name!r}; read its value with ref[...]")

    def __repr__(self) -> str:
        return f"Ref({self.buffer.name}: {self.type})"

    def require_writable(self) -> None:
        if self.buffer.role == "input":
            raise Error(f"{self.buffer.name} is an input; write to an output or to scratch")

    def _access(
        self, kind: builtins.type[ops.Access], window: Window, *operands: Value
    ) -> tuple[Value, ...]:
        buffer = window.buffer
        if buffer.space is Space.HBM:
            raise Error(f"{buffer.name} is in HBM; copy it with tl.make_async_copy to use it")
        if buffer.space not in (Space.VMEM, Space.SMEM):
            raise Error(
                f"{buffer.name} holds semaphores; pass {buffer.name}.at[i] to what uses one"
            )
        if buffer.space is Space.SMEM and window.kept:
            raise Error(f"{buffer.name} is in SMEM, which holds scalars; index every dimension")
        is_dynamic = any(start.constant is None for start in window.starts)
        return active().add(kind(operands, windows=(with_lanes(window),), checked=is_dynamic))

    def _check_within(self, start: Value, size: int, length: int) -> None:
        """An access is checked against its whole buffer, so a part needs a check of its own."""
        if start.constant is None:
            kind = Shape(length, self.dtype)
            part = Buffer(f"{self.buffer.name}.at[...]", kind, Space.HBM, "part")
            active().add(ops.Check(windows=(Window(part, (start,), (size,), (0,)),)))

    def _narrowed(self, index: RefIndex) -> tuple[Window, tuple[slice | None, ...]]:
        """The window that an index covers, and what is left of the index to apply to its value."""
        window = self.window
        starts, sizes, kept = list(window.starts), list(window.sizes), []
        rest: list[slice | None] = []
        axes = iter(window.kept)
        for item in expand_index(index, self.ndim):
            if item is None:
                rest.append(None)
                continue
            axis = next(axes)
            try:
                start, sizes[axis], step = _span(item, sizes[axis])
            except Error as error:
                raise Error(f"{self.buffer.name}: {error}") from None
            if isinstance(start, Array) and window.sizes[axis] < self.buffer.type.shape[axis]:
                self._check_within(start.value, sizes[axis], window.sizes[axis])
            starts[axis] = (Array(starts[axis]) + start).value
            if isinstance(item, slice | Slice):
                kept.append(axis)
                rest.append(slice(None, None, None if step == 1 else step))
        return Window(self.buffer, tuple(starts), tuple(sizes), tuple(kept)), tuple(rest)


@dataclass(frozen=True)
class _Parts:
    ref: Ref

    def __setitem__(self, index: RefIndex, value: object) -> NoReturn:
        raise Error("ref.at[index] only names a part; store with ref[index] = x")

    def __getitem__(self, index: RefIndex) -> Ref:
        window, rest = self.ref._narrowed(index)
        if any(item != slice(None) for item in rest):
            raise Error(f"{self.ref.buffer.name}.at takes integers and slices with a step of 1")
        return Ref(self.ref.buffer, window)


def _span(item: IndexItem | Slice, size: int) -> tuple[Array | int, int, int]:
    """Where an index item starts, how far it reaches, and its step."""
    if isinstance(item, Slice | Array):
        start, length = (item.start, item.size) if isinstance(item, Slice) else (item, 1)
        first = as_index(start, "an index")
        if not 0 <= (first.constant or 0) <= size - length:
            begins = "" if first.constant is None else f" from {first.constant}"
            raise Error(f"{length} elements{begins} are out of bounds for a dimension of {size}")
        return Array(first), length, 1
    picked = static_range(item, size)
    return min(picked[0], picked[-1]), abs(picked[-1] - picked[0]) + 1, picked.step


def whole(buffer: Buffer) -> Window:
    shape = buffer.type.shape
    return Window(buffer, (constant(0),) * len(shape), shape, tuple(range(len(shape))))


def with_lanes(window: Window) -> Window:
    """A block is loaded and stored with the buffer's last dimension along its lanes."""
    last = len(window.sizes) - 1
    lacks_lanes = window.kept and window.kept[-1] < last
    return replace(window, kept=(*window.kept, last)) if lacks_lanes else window


def _staging(window: Window) -> Window:
    """The vregs reach CMEM through a DMA and a place in VMEM."""
    buffer = Buffer(f"({window.buffer.name})", with_lanes(window).type, Space.VMEM, "temporary")
    if not window.kept:
        return replace(whole(replace(buffer, type=Shape(1, buffer.type.format))), kept=())
    return replace(whole(buffer), kept=tuple(range(len(window.kept))))


def start_copy(source: Window, target: Window, semaphore: Window) -> None:
    enabled = (constant(True, BOOL),)
    active().add(ops.DmaStart(enabled, windows=(source, target, semaphore), manual=True))


def wait_for_copy(semaphore: Window) -> None:
    active().add(ops.DmaWait((constant(True, BOOL),), windows=(semaphore,)))


def copy_and_wait(source: Window, target: Window) -> None:
    semaphore = whole(Buffer("(semaphore)", Shape(1, INT32), Space.DMA_SEMAPHORE, "temporary"))
    start_copy(source, target, semaphore)
    wait_for_copy(semaphore)
