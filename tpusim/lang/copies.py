"""DMAs and semaphores that a kernel manages itself."""

from dataclasses import dataclass

from tpusim.errors import Error
from tpusim.ir import Space, Window, ops
from tpusim.ir.builder import active
from tpusim.lang.refs import Ref, copy_and_wait, start_copy, wait_for_copy
from tpusim.trace.control_flow import as_index
from tpusim.trace.tracer import ArrayLike

_MEMORIES = (Space.HBM, Space.VMEM, Space.SMEM, Space.CMEM)


@dataclass(frozen=True, eq=False)
class AsyncCopy:
    source: Ref
    target: Ref
    semaphore: Ref

    def start(self) -> None:
        start_copy(*_ends(self.source, self.target), _one(self.semaphore, Space.DMA_SEMAPHORE))

    def wait(self) -> None:
        """Wait for the oldest copy on the semaphore that has not been waited for."""
        wait_for_copy(_one(self.semaphore, Space.DMA_SEMAPHORE))


def make_async_copy(source: Ref, target: Ref, semaphore: Ref) -> AsyncCopy:
    """A copy to `.start()` and later `.wait()` for. In between, leave both of its ends alone."""
    _ends(source, target)
    return AsyncCopy(source, target, semaphore)


def async_copy(source: Ref, target: Ref, semaphore: Ref) -> AsyncCopy:
    """A copy that has been started."""
    copy = make_async_copy(source, target, semaphore)
    copy.start()
    return copy


def sync_copy(source: Ref, target: Ref) -> None:
    copy_and_wait(*_ends(source, target))


def semaphore_signal(
    semaphore: Ref, inc: ArrayLike = 1, *, core_index: ArrayLike | None = None
) -> None:
    """Add `inc` to a semaphore: this core's, or that of core `core_index`."""
    given = (inc,) if core_index is None else (inc, core_index)
    operands = tuple(as_index(number, "a signal's amount or core") for number in given)
    active().add(ops.Signal(operands, windows=(_one(semaphore, Space.SEMAPHORE),)))


def semaphore_wait(semaphore: Ref, value: ArrayLike = 1) -> None:
    """Wait until this core's semaphore holds `value`, and take that much from it."""
    amount = as_index(value, "the amount to wait for")
    active().add(ops.Wait((amount,), windows=(_one(semaphore, Space.SEMAPHORE),)))


def _ends(source: Ref, target: Ref) -> tuple[Window, Window]:
    for end in (source, target):
        if not isinstance(end, Ref) or end.buffer.space not in _MEMORIES:
            raise Error(f"a copy goes from a ref to a ref, such as x_ref.at[i], not {end!r}")
    target.require_writable()
    windows = source.window, target.window
    if source.type != target.type or windows[0].sizes[-1] != windows[1].sizes[-1]:
        raise Error(
            f"cannot copy {source.type} of {source.buffer.name} to {target.type} of "
            f"{target.buffer.name}; a copy keeps the shape, the last dimension and the dtype"
        )
    return windows


def _one(semaphore: Ref, space: Space) -> Window:
    if not isinstance(semaphore, Ref) or semaphore.buffer.space is not space:
        kind = "DMA" if space is Space.DMA_SEMAPHORE else "REGULAR"
        raise Error(f"this needs a semaphore made with tl.SemaphoreType.{kind}, not {semaphore!r}")
    if semaphore.size != 1:
        raise Error(f"{semaphore.buffer.name} is several semaphores; pick one with .at[i]")
    return semaphore.window
