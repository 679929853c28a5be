"""The debugger's seek to the middle of a large matmul, beside a fast run of the whole of it.

A seek's time runs from `debug` to the machine at that cycle. It computes values on one thread.
"""

from collections.abc import Iterator
from functools import partial

import tpusim
from benchmarks.fairness import best_seconds, on_threads
from benchmarks.matmul import operands
from benchmarks.rows import MILLISECONDS, Row, at_most
from tpusim.host import thread_count

TINY = dict(size=136, rounds=1)


def measure(size: int = 4096, rounds: int = 3) -> Iterator[Row]:
    problem = tpusim.kernels.matmul, *(tpusim.cast(x, "bf16") for x in operands(size))
    middle = tpusim.run(*problem).cycles // 2
    works = [lambda: tpusim.debug(*problem).seek(middle), partial(tpusim.run, *problem)]
    for threads in sorted({1, thread_count()}):
        with on_threads(threads):
            seek, run = best_seconds(works, rounds)
        name = f"seek to the middle of {size}³ bf16, vs a fast run, threads: {threads}"
        yield Row(name, MILLISECONDS, seek, run, at_most(3))
