"""Runs tasks here, on any `concurrent.futures.Executor`, or on a Dask cluster."""

import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from queue import SimpleQueue
from types import ModuleType
from typing import Generic, Protocol, TypeVar

import cloudpickle

from tpusim.errors import Error

Key = TypeVar("Key")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_MAX_IN_FLIGHT = 1024


class DaskClient(Protocol):
    def get_executor(self, *, pure: bool) -> Executor: ...


ExecutorLike = Executor | DaskClient | None


class Workers:
    def __init__(self, executor: ExecutorLike, program: object) -> None:
        # A Dask client reruns a dead worker's tasks.
        if executor is not None and hasattr(executor, "get_executor"):
            executor = executor.get_executor(pure=False)
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise Error(
                f"executor is {executor!r}; give a concurrent.futures.Executor or a Dask Client"
            )
        self._executor = executor
        self._is_local = executor is None or isinstance(executor, ThreadPoolExecutor)
        self._modules = set() if self._is_local else _own_modules(program)
        self.program = self.serialize(program)

    def serialize(self, thing: T) -> "T | Pickled[T]":
        """`thing`, pickled if it must go to another process. `deserialize` gives it back."""
        return thing if self._is_local else Pickled(thing, self._modules)

    def run(self, tasks: Iterable[tuple[Key, Callable[[], T]]]) -> Iterator[tuple[Key, T]]:
        """Each task's key and result, as they finish."""
        if self._executor is None:
            yield from ((key, task()) for key, task in tasks)
            return
        waiting, finished = iter(tasks), SimpleQueue[Future[T]]()
        in_flight: dict[Future[T], Key] = {}
        try:
            while True:
                for key, task in islice(waiting, _MAX_IN_FLIGHT - len(in_flight)):
                    in_flight[future := _guarded(partial(self._executor.submit, task))] = key
                    future.add_done_callback(finished.put)
                    if not finished.empty():
                        break
                if not in_flight:
                    return
                future = finished.get()
                yield in_flight.pop(future), _guarded(future.result)
        finally:
            for future in in_flight:
                future.cancel()


def _guarded(call: Callable[[], T]) -> T:
    try:
        return call()
    except (Error, MemoryError):
        raise
    except Exception as error:  # a trial reports its own faults, so this is the executor's
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
        raise Error(
            f"the workers failed ({cause}); check that they run and can import tpusim and the "
            "program's modules. With a resume file, no finished trial is lost"
        ) from error


class Pickled(Generic[T_co]):
    """Code on its way to another process. Plain pickle sends no lambda or closure."""

    def __init__(self, thing: T_co, by_value: set[ModuleType]) -> None:
        with ExitStack() as stack:
            for module in by_value:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                self._bytes = cloudpickle.dumps(thing)
            except Exception as error:
                raise Error(
                    f"the program cannot be sent to another process ({error}); use threads, or "
                    "keep that object out of it"
                ) from None

    def load(self) -> T_co:
        thing: T_co = pickle.loads(self._bytes)
        return thing


def deserialize(thing: T | Pickled[T]) -> T:
    return thing.load() if isinstance(thing, Pickled) else thing


def _own_modules(program: object) -> set[ModuleType]:
    """The user's file and those beside it, which a worker may not have."""
    while isinstance(program, partial):
        program = program.func
    name = getattr(program, "__module__", None) or ""
    path = getattr(sys.modules.get(name), "__file__", None)
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    if not path or path.startswith(installed) or name.startswith("tpusim."):
        return set()
    registered = cloudpickle.list_registry_pickle_by_value()
    return {
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and vars(module).get("__name__") == name
        if os.path.dirname(vars(module).get("__file__") or "") == os.path.dirname(path)
        if name not in registered
    }
