"""The executor that `--jobs` or `--scheduler` asks for."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tpusim.cli.terminal import show_error
from tpusim.errors import Error

if TYPE_CHECKING:
    from distributed import Client

    from tpusim.tuner.workers import ExecutorLike

CONNECT_SECONDS = 10
MAX_JOBS = 256


@contextmanager
def executor_for(scheduler: str | None, jobs: int | None) -> Iterator["ExecutorLike"]:
    if scheduler is not None and jobs is not None:
        raise Error("--scheduler and --jobs both say where the work runs; leave one of them out")
    if scheduler is not None:
        with _connect(scheduler) as client:
            if not client.nthreads():
                show_error(f"warning: {scheduler} has no workers yet; waiting for one")
            yield client
    elif jobs and jobs > 1:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as pool:
            yield pool
    else:
        yield None


def _connect(address: str) -> "Client":
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
    except ImportError:
        raise Error("--scheduler needs Dask; run: pip install 'dask[distributed]'") from None
    try:
        get_address_host_port(address)  # a client that fails on this leaves a traceback behind
    except (ValueError, NotImplementedError, ImportError):
        raise Error(f"--scheduler is {address!r}; give one like tcp://127.0.0.1:8786") from None
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise Error(
            f"cannot reach a Dask scheduler at {address} ({' '.join(str(error).split())}); check "
            "the address, and that `dask scheduler` is running"
        ) from None


def _start_worker() -> None:
    """A worker leaves Ctrl-C and stdout to its parent, and does not outlive it."""
    from multiprocessing import parent_process
    from threading import Thread

    def follow_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = sys.stderr
    Thread(target=follow_parent, daemon=True).start()
