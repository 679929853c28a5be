"""What the computer that runs the simulation has to offer: threads and memory."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tpusim.errors import Error, format_bytes

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OBJECTS_A_COLLECTION = 50_000


def thread_count() -> int:
    """Threads to compute on. No result depends on it."""
    for variable in ("TPUSIM_THREADS", "NUMBA_NUM_THREADS"):
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal() or int(text) < 1:
                raise Error(f"{variable} is {text!r}; set it to a whole number, 1 or more")
            return int(text)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_threads(work: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Map `work`, which should release the GIL and end soon, over `items`."""
    threads = min(thread_count(), len(items))
    if threads <= 1:
        return [work(item) for item in items]
    # A pool for each call costs little, and leaves no threads for a fork to lose.
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


@contextmanager
def fewer_collections() -> Iterator[None]:
    """For work that makes many objects. Each full collection walks all of JAX's and Numba's too."""
    usual = gc.get_threshold()[0]
    if is_ours := 0 < usual < _OBJECTS_A_COLLECTION:
        gc.set_threshold(_OBJECTS_A_COLLECTION)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(usual)


def memory_bytes() -> int | None:
    """The memory that this process may use, where the system says."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ImportError):
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            limits.append(cap)
    for path in _CGROUP_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def require_memory(needed_bytes: int, purpose: str) -> None:
    """Refuse work that cannot fit, before the system kills the process for trying."""
    if needed_bytes < 1 << 26:
        return
    limit = memory_bytes()
    if limit is not None and needed_bytes > limit:
        raise Error(
            f"{purpose} needs {format_bytes(needed_bytes)} of memory and this computer has "
            f"{format_bytes(limit)}; use smaller arrays, or ask for timing only"
        )
