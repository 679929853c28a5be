"""What the host callbacks of one XLA program share: a lock, and their first error.

A callback that raises stops its device, and the others might wait for that one in a collective. So
after an error the callbacks give zeros, and the error is raised once the program has ended.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jax.interpreters import mlir

_CALLS_AFTER_ERROR = 256  # from one place in a program, before its loop is taken to be endless


class HostState:
    def __init__(self) -> None:
        self.error: BaseException | None = None  # XLA would reduce it to its text
        self.lock, self._turn = threading.Lock(), threading.Lock()
        self.finishers: list[Callable[[], None]] = []  # called after each execution

    @classmethod
    def of(cls, module: mlir.ModuleContext) -> "HostState":
        if not any(isinstance(x, cls) for x in module.keepalives):
            module.add_keepalive(cls())
        return next(x for x in module.keepalives if isinstance(x, cls))

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = self.error or error

    @contextmanager
    def execution(self) -> Iterator[None]:
        """Around a run of the program, whose error it then raises. Threads take turns."""
        with self._turn:
            self.error = None  # an execution that was interrupted may have left one
            try:
                yield
            finally:
                for finisher in self.finishers:
                    finisher()
                error, self.error = self.error, None
        if error:
            raise error


class CallCounts:
    """Of one place in a program, by device. Long after an error, it stops them all at one call."""

    def __init__(self, state: HostState, devices: int) -> None:
        self._state, self._devices = state, devices
        self._reset()
        state.finishers.append(self._reset)

    def _reset(self) -> None:
        self._counts, self._limit = [0] * self._devices, 0

    def add(self, device: int) -> int:
        """Gives the number of this device's earlier calls."""
        if self._state.error:
            self._limit = self._limit or max(self._counts) + _CALLS_AFTER_ERROR
            if self._counts[device] >= self._limit:
                raise RuntimeError("a kernel has failed")
        self._counts[device] += 1
        return self._counts[device] - 1
