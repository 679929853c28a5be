"""What makes a comparison fair: equal threads, warm code, and taking turns."""

import os
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import TypeVar
from unittest.mock import patch

from threadpoolctl import threadpool_limits

Answer = TypeVar("Answer")


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Give tpusim and NumPy's BLAS the same number of threads."""
    with patch.dict(os.environ, TPUSIM_THREADS=str(count)), threadpool_limits(count, "blas"):
        yield


def best_seconds(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The least time that each takes. They take turns, so that a busy spell touches them all."""
    for work in works:
        work()
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def in_a_fresh_process(work: Callable[..., Answer], *args: object) -> Answer:
    """So that nothing is cached but Numba's machine code, and the peak of memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(work, *args).result()


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def peak_bytes(work: Callable[[], object]) -> int:
    """Of what Python and NumPy allocate."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
