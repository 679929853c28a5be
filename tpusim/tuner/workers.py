"""Runs tasks here, on any `concurrent.futures.Executor`, or on a Dask cluster."""

import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from queue import SimpleQueue
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

from tpusim.errors import Error

Key = TypeVar("Key")

_MOST_IN_FLIGHT = 1024


class Workers:
    def __init__(self, executor: Any, program: Callable[..., Any]) -> None:
        if hasattr(executor, "get_executor"):  # a Dask client, which reruns a dead worker's tasks
            executor = executor.get_executor(pure=False)
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise Error(
                f"executor is {executor!r}; give a concurrent.futures.Executor or a Dask Client"
            )
        self._executor = executor
        self._is_local = executor is None or isinstance(executor, ThreadPoolExecutor)
        self._modules = set() if self._is_local else _own_modules(program)
        self.program = self.packed(program)

    def packed(self, thing: Any) -> Any:
        """`thing` as a task should hold it. `unpacked` gives it back."""
        return thing if self._is_local else _Parcel(thing, self._modules)

    def run(self, tasks: Iterable[tuple[Key, Callable[[], Any]]]) -> Iterator[tuple[Key, Any]]:
        """Each task's key and answer, as they finish."""
        if self._executor is None:
            yield from ((key, task()) for key, task in tasks)
            return
        waiting, finished = iter(tasks), SimpleQueue[Future[Any]]()
        flying: dict[Future[Any], Key] = {}
        try:
            while True:
                for key, task in islice(waiting, _MOST_IN_FLIGHT - len(flying)):
                    flying[future := _guarded(partial(self._executor.submit, task))] = key
                    future.add_done_callback(finished.put)
                    if not finished.empty():
                        break
                if not flying:
                    return
                future = finished.get()
                yield flying.pop(future), _guarded(future.result)
        finally:
            for future in flying:
                future.cancel()


def _guarded(call: Callable[[], Any]) -> Any:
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


class _Parcel:
    """Code on its way to another process. Plain pickle sends no lambda or closure."""

    def __init__(self, thing: Any, by_value: set[ModuleType]) -> None:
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

    def open(self) -> Any:
        return pickle.loads(self._bytes)


def unpacked(thing: Any) -> Any:
    return thing.open() if isinstance(thing, _Parcel) else thing


def _own_modules(program: Any) -> set[ModuleType]:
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
