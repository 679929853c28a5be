"""Refs: the memory that a kernel's body reads and writes by indexing."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NoReturn

from tpusim.errors import Error
from tpusim.ir import Buffer, Space, Value, Window, ops
from tpusim.ir.builder import active, constant
from tpusim.ir.source_locations import warn_portability
from tpusim.ir.types import Shape
from tpusim.lang import views
from tpusim.lang.bounds import Checks, holding, in_bounds
from tpusim.lang.slices import RefIndex, Rest, narrowed
from tpusim.numerics.formats import BOOL, INT32, format_of
from tpusim.trace import hlo
from tpusim.trace.data_movement import (
    along,
    broadcast_to,
    concatenate,
    fit_to,
    getitem,
    reshape,
    reshaped_sizes,
)
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.manipulation import repeat
from tpusim.trace.tracer import (
    Array,
    ArrayLike,
    DTypeLike,
    Traced,
    UnknownAttribute,
)


class Ref(Traced):
    """Memory. `ref[index]` loads, `ref[index] = x` stores, and `ref.at[index]` is a part of it."""

    def __init__(self, buffer: Buffer, window: Window | None = None, checks: Checks = ()) -> None:
        # An access is checked against its buffer or view. `checks` are for the parts on the way.
        self.buffer, self._window, self._checks = buffer, window, checks

    @property
    def window(self) -> Window:
        return self._window or whole(self.buffer)

    @property
    def type(self) -> Shape:
        return self._window.type if self._window else self.buffer.type

    @property
    def at(self) -> _Parts:
        return _Parts(self)

    def reshape(self, *shape: Any) -> Ref:
        """The same memory, in row-major order, with another shape."""
        sizes = reshaped_sizes(self.type, shape[0] if len(shape) == 1 else shape)
        return self if sizes == self.shape else self._viewed(views.reshaped(self.window, sizes))

    def bitcast(self, dtype: DTypeLike) -> Ref:
        """The same bits in another format. Its width scales the second-to-last dimension: the low
        half of a uint32 in row `i` is the bf16 in row `2 * i`, and the high half is in the next."""
        if (fmt := format_of(dtype)) is self.type.format:
            return self
        if BOOL in (fmt, self.type.format):
            raise Error(f"{self.buffer.name} cannot be bitcast to or from bool; use int8")
        window, is_aligned = views.bitcast(self.window, fmt)
        problem = f"this part of {self.buffer.name} starts inside an element of {fmt}; align it"
        return self._viewed(window, holding(is_aligned, problem))

    def __getitem__(self, index: RefIndex) -> Array:
        part, rest = self._narrowed(index)
        block = getitem(part._load(), tuple(slice(None) if isinstance(x, int) else x for x in rest))
        sizes = [x if isinstance(x, int) else n for x, n in zip(rest, block.shape, strict=True)]
        return broadcast_to(block, sizes)

    def __setitem__(self, index: RefIndex, value: ArrayLike) -> None:
        part, rest = self._narrowed(index)
        if any(isinstance(item, int) for item in rest):
            raise Error(f"only a load takes a stride of 0; store one row of {self.buffer.name}")
        steps = [item.step or 1 for item in rest if isinstance(item, slice)]
        counts = [(size - 1) // abs(step) + 1 for size, step in zip(part.shape, steps, strict=True)]
        sizes = iter(counts)
        # As in Pallas, a traced value is never cast silently.
        fmt = None if isinstance(value, Traced) else self.type.format
        block = fit_to(value, fmt, tuple(1 if item is None else next(sizes) for item in rest))
        if any(step != 1 for step in steps):
            signs = tuple(slice(None, None, -1 if step < 0 else 1) for step in steps)
            block = getitem(reshape(block, counts), signs)
            if block.shape != part.shape:
                block = _interleaved(block, part._load(), abs(steps[-1]))
        part._store(block)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnknownAttribute(f"a ref has no attribute {name!r}; read its value with ref[...]")

    def __repr__(self) -> str:
        return f"Ref({self.buffer.name}: {self.type})"

    def require_writable(self) -> None:
        """For code whose stores must reach the caller, as those to an input never do."""
        if self.buffer.role == "input":
            raise Error(f"{self.buffer.name} is an input; write to an output or to scratch")

    def _load(self) -> Array:
        if cut := views.irregular_cut(self.window):
            if rows := views.unfolded(self.window):
                return reshape(self._viewed(rows)._load(), self.shape)
            return concatenate([part._load() for _, part in self._cut(*cut)], cut[0])
        window = accessed(self)
        if self.buffer.space is Space.CMEM:
            _copy_and_wait(window, window := _staging(window))
        return reshape(Array(self._access(ops.Load, window)[0]), self.shape)

    def _store(self, block: Array) -> None:
        if cut := views.irregular_cut(self.window):
            if rows := views.unfolded(self.window):
                return self._viewed(rows)._store(block)
            for place, part in self._cut(*cut):
                part._store(along(reshape(block, self.shape), cut[0], place))
            return None
        window = accessed(self)
        target = _staging(window) if self.buffer.space is Space.CMEM else window
        self._access(ops.Store, target, reshape(block, with_lanes(target).type.shape).value)
        return None if target is window else _copy_and_wait(target, window)

    def _cut(self, axis: int, edges: list[int]) -> list[tuple[slice, Ref]]:
        places = [slice(*edge) for edge in pairwise(edges)]
        return [(place, self.at[(*[slice(None)] * axis, place)]) for place in places]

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
        if window.lengths:
            raise Error(
                "the size of a slice must be fixed, unless it is only copied; take the most, and "
                "mask it with np.where"
            )
        is_dynamic = any(start.constant is None for start in window.starts)
        return active().add(kind(operands, windows=(with_lanes(window),), checked=is_dynamic))

    def _viewed(self, window: Window, checks: Checks = ()) -> Ref:
        """A view forgets the bounds of what it was made from, so those get a check."""
        checks = self._checks + in_bounds(self.window, self.buffer.name) + checks
        return Ref(self.buffer, window, checks)

    def _narrowed(self, index: RefIndex) -> tuple[Ref, Rest]:
        window, checks, rest = narrowed(self.window, index)
        if rest and isinstance(rest[-1], slice) and rest[-1].step not in (None, 1):
            problem = f"a TPU cannot stride along the last axis of {self.buffer.name}"
            warn_portability(f"{problem}; transpose it, and take rows", *active().pinned[-1:])
        return Ref(self.buffer, window, self._checks + checks), rest


@dataclass(frozen=True)
class _Parts:
    ref: Ref

    def __setitem__(self, index: RefIndex, value: object) -> NoReturn:
        raise Error("ref.at[index] only names a part; store with ref[index] = x")

    def __getitem__(self, index: RefIndex) -> Ref:
        part, rest = self.ref._narrowed(index)
        if any(item != slice(None) for item in rest):
            raise Error(
                f"{part.buffer.name}.at takes integers and slices that step forwards, and by 1 "
                "along the last dimension"
            )
        return part


def _interleaved(block: Array, old: Array, step: int) -> Array:
    """`old`, with the block's lanes in every `step`th of its own."""
    spread = along(repeat(block, step, axis=-1), old.ndim - 1, slice(old.shape[-1]))
    return where(hlo.iota(old.shape, old.ndim - 1) % step == 0, spread, old)


def accessed(ref: Ref) -> Window:
    """A ref's window, for an access that follows."""
    for check in ref._checks:
        active().add(check.on())
    return ref.window


def along_lanes(ref: Ref) -> Ref:
    """The ref with its buffer's last dimension, so that a column moves with no transpose."""
    return Ref(ref.buffer, with_lanes(ref.window), ref._checks)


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


def temporary_semaphore(space: Space) -> Window:
    return whole(Buffer("(semaphore)", Shape(1, INT32), space, "temporary"))


def _copy_and_wait(source: Window, target: Window) -> None:
    semaphore, enabled = temporary_semaphore(Space.DMA_SEMAPHORE), (constant(True, BOOL),)
    active().add(ops.DmaStart(enabled, windows=(source, target, semaphore), manual=True))
    active().add(ops.DmaWait(enabled, windows=(semaphore,)))
