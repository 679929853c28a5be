"""DMAs and semaphores that a kernel manages itself."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import mul

from tpusim.errors import Error
from tpusim.ir import Buffer, Shape, Space, Value, Window, ops
from tpusim.ir.builder import active, constant, emit
from tpusim.lang.bounds import holding
from tpusim.lang.devices import DeviceId, peer
from tpusim.lang.refs import Ref, accessed, temporary_semaphore
from tpusim.numerics.formats import F32, INT32
from tpusim.trace.context import TARGET
from tpusim.trace.control_flow import as_index
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array, ArrayLike

BARRIER = "(barrier)"

_MEMORIES = (Space.HBM, Space.VMEM, Space.SMEM, Space.CMEM)


@dataclass(frozen=True, eq=False)
class AsyncCopy:
    source: Ref
    target: Ref
    semaphore: Ref

    def start(self) -> None:
        start_copy(self.source, self.target, self.semaphore)

    def wait(self) -> None:
        """Wait until the semaphore holds this copy's size in bytes, and take that much from it."""
        wait_for_bytes(self.target, self.semaphore, or_one_copy=True)


@dataclass(frozen=True, eq=False)
class RemoteCopy:
    """A copy to another core or chip. Every core runs the same code, so it also describes the
    copy that this core receives."""

    source: Ref
    target: Ref
    send_semaphore: Ref
    receive_semaphore: Ref
    core_index: ArrayLike | None
    device_id: DeviceId | None = None

    def start(self) -> None:
        core, across = peer(self.device_id, self.core_index)
        start_copy(self.source, self.target, self.receive_semaphore, *core, across=across)
        count, unit_bytes = _size(source := self.source.window)
        windows = source, source, _one(self.send_semaphore, Space.DMA_SEMAPHORE)
        operands = (*core, count) if across else (count,)
        sent = ops.DmaStart(operands, windows=windows, manual=True, unit_bytes=unit_bytes)
        active().add(replace(sent, fence=True, across=across or None))

    def wait_send(self) -> None:
        """Afterwards this core may change its source."""
        wait_for_bytes(self.source, self.send_semaphore)

    def wait_recv(self) -> None:
        """Afterwards this core's own target holds what was sent to it."""
        wait_for_bytes(self.target, self.receive_semaphore)

    def wait(self) -> None:
        self.wait_send()
        self.wait_recv()


def make_async_copy(source: Ref, target: Ref, semaphore: Ref) -> AsyncCopy:
    """A copy to `.start()` and later `.wait()` for. In between, leave both of its ends alone."""
    _require_alike(source, target)
    return AsyncCopy(source, target, semaphore)


def make_async_remote_copy(
    source: Ref,
    target: Ref,
    send_semaphore: Ref,
    receive_semaphore: Ref,
    device_id: DeviceId | None = None,
    *,
    core_index: ArrayLike | None = None,
) -> RemoteCopy:
    """A copy whose target and `receive_semaphore` are those of another chip, another core, or both.

    `device_id` is a number in the mesh's row-major order, an index for each of its axes, or a dict
    from some of them to indices. What is left out is the sender's own.
    """
    _require_alike(source, target)
    if device_id is None and core_index is None:
        raise Error("a remote copy needs somewhere to go; give it a device_id or a core_index")
    return RemoteCopy(source, target, send_semaphore, receive_semaphore, core_index, device_id)


def async_copy(source: Ref, target: Ref, semaphore: Ref) -> AsyncCopy:
    """A copy that has been started."""
    copy = make_async_copy(source, target, semaphore)
    copy.start()
    return copy


def sync_copy(source: Ref, target: Ref) -> None:
    semaphore = temporary_semaphore(Space.DMA_SEMAPHORE)
    async_copy(source, target, Ref(semaphore.buffer)).wait()


def start_copy(
    source: Ref, target: Ref, semaphore: Ref, *core: Value, across: bool = False
) -> None:
    _require_alike(source, target)
    ends = accessed(source), accessed(target)
    for first, second in zip(*map(_lengths, ends), strict=True):
        if first is not second:
            problem = f"the copy from {source.buffer.name} to {target.buffer.name} has ends of "
            for check in holding(Array(first) == Array(second), problem + "different sizes"):
                active().add(check)
    count, unit_bytes = _size(ends[1])
    windows = *ends, _one(semaphore, Space.DMA_SEMAPHORE)
    start = ops.DmaStart((*core, count), windows=windows, manual=True, unit_bytes=unit_bytes)
    active().add(replace(start, across=across or None))


def wait_for_bytes(part: Ref, semaphore: Ref, *, or_one_copy: bool | None = None) -> None:
    """Wait for as many bytes as `part` holds. It is not accessed, so it may be out of bounds."""
    count, unit_bytes = _size(part.window)
    operands, windows = (count,), (_one(semaphore, Space.DMA_SEMAPHORE),)
    wait = ops.DmaWait(operands, windows=windows, unit_bytes=unit_bytes, or_one_copy=or_one_copy)
    active().add(wait)


def semaphore_signal(
    semaphore: Ref,
    inc: ArrayLike = 1,
    *,
    device_id: DeviceId | None = None,
    core_index: ArrayLike | None = None,
) -> None:
    """Add `inc` to a semaphore: this core's, or another's, named as for a remote copy."""
    amount, (core, across) = as_index(inc, "a signal's amount"), peer(device_id, core_index)
    windows = (_one(semaphore, Space.SEMAPHORE),)
    active().add(ops.Signal((amount, *core), windows=windows, across=across or None))


def semaphore_wait(semaphore: Ref, value: ArrayLike = 1) -> None:
    """Wait until this core's semaphore holds `value`, and take that much from it."""
    amount = as_index(value, "the amount to wait for")
    active().add(ops.Wait((amount,), windows=(_one(semaphore, Space.SEMAPHORE),)))


def semaphore_read(semaphore: Ref) -> Array:
    """What this core's semaphore holds in this cycle: for a DMA semaphore, bytes."""
    is_dma = isinstance(semaphore, Ref) and semaphore.buffer.space is Space.DMA_SEMAPHORE
    window = _one(semaphore, Space.DMA_SEMAPHORE if is_dma else Space.SEMAPHORE)
    scalar = Window(window.buffer, window.starts, window.sizes, (), window.view)
    return Array(emit(ops.Load(windows=(scalar,))))


def get_barrier_semaphore() -> Ref:
    """A regular semaphore that every core has even before it starts the kernel."""
    return Ref(barrier(None))


@cache
def barrier(tag: Hashable) -> Buffer:
    return Buffer(BARRIER, Shape(1, INT32), Space.SEMAPHORE, "temporary")


def delay(nanoseconds: ArrayLike) -> None:
    """Stall this core for about that long."""
    time = Array(as_value(Array(as_index(nanoseconds, "a delay")), F32))
    cycles = as_value(time * (TARGET.get().chip.clock_hz / 1e9), INT32)
    timer = temporary_semaphore(Space.SEMAPHORE)
    active().add(ops.Signal((cycles,), windows=(timer,), timer=True))
    active().add(ops.Wait((constant(1),), windows=(timer,)))


def _lengths(window: Window) -> list[Value]:
    traced = dict(window.lengths)
    return [traced.get(axis) or constant(window.sizes[axis]) for axis in window.kept]


def _size(window: Window) -> tuple[Value, int]:
    """A window's bytes, as a count that may be traced and the bytes in each."""
    traced = dict(window.lengths)
    fixed = math.prod(size for axis, size in enumerate(window.sizes) if axis not in traced)
    count = reduce(mul, map(Array, traced.values()), Array(constant(1)))
    return count.value, window.type.format.nbytes(fixed)


def _require_alike(source: Ref, target: Ref) -> None:
    for end in (source, target):
        if not isinstance(end, Ref) or end.buffer.space not in _MEMORIES:
            raise Error(f"a copy goes from a ref to a ref, such as x_ref.at[i], not {end!r}")
    first, second = source.window, target.window
    traced = [window.kept.index(axis) for window in (first, second) for axis, _ in window.lengths]
    outlines = [
        (
            [size for at, size in enumerate(window.type.shape) if at not in traced],
            len(window.kept),
            window.type.format,
            len(window.sizes) - 1 in window.kept or window.type.shape[-1:] in ((), (1,)),
        )
        for window in (first, second)
    ]
    if outlines[0] != outlines[1]:
        raise Error(
            f"cannot copy {source.type} of {source.buffer.name} to {target.type} of "
            f"{target.buffer.name}; a copy keeps the shape, the last dimension and the dtype"
        )


def _one(semaphore: Ref, space: Space) -> Window:
    if not isinstance(semaphore, Ref) or semaphore.buffer.space is not space:
        kind = "DMA" if space is Space.DMA_SEMAPHORE else "REGULAR"
        raise Error(f"this needs a semaphore made with tl.SemaphoreType.{kind}, not {semaphore!r}")
    if semaphore.size != 1:
        raise Error(f"{semaphore.buffer.name} is several semaphores; pick one with .at[i]")
    return accessed(semaphore)
