"""Each kind of job at ten times its usual size. Time and memory may grow tenfold, and a fifth more
for the host's caches and noise. Memory is the peak of what Python and NumPy allocate.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tpusim
from benchmarks.fairness import best_seconds, on_threads, peak_bytes
from benchmarks.rows import MEBIBYTES, MILLISECONDS, Row, at_most
from tpusim import Shape, fleet, kernels, pod, sparsecore

TINY = dict(unit=1, rounds=1)
Work = Callable[[], object]


def _matmul(size: int) -> Work:
    a, b = (np.ones(shape, np.float32) for shape in ((32 * size, 1024), (1024, 1024)))
    return partial(tpusim.run, partial(kernels.matmul, bm=256, bk=512, bn=512), a, b)


def _timing(size: int) -> Work:
    a, b = Shape((1024 * size, 4096), "bf16"), Shape((4096, 4096), "bf16")
    return partial(tpusim.run, partial(kernels.matmul, bm=128, bk=128, bn=128), a, b)


def _stepping(size: int) -> Work:
    a, b = np.ones((128 * size, 128), np.float32), np.ones((128, 128), np.float32)
    return partial(tpusim.run, partial(kernels.matmul, bm=128), a, b, engine="stepped")


def _lookups(size: int) -> Work:
    ids = np.random.default_rng(0).integers(0, 10**9, 8192 * size)
    bags = sparsecore.Lookup(Shape((10**9, 128), "f32"), ids, np.arange(0, len(ids) + 1, 32))
    return partial(sparsecore.run, sparsecore.Job([bags]))


def _faults(size: int) -> Work:
    return partial(fleet.goodput, chips=16_384, days=4 * size)


def _pipeline(size: int) -> Work:
    config = dict(
        model_type="gpt2", n_layer=4, n_embd=256, n_head=2, n_positions=128, vocab_size=512
    )
    return partial(pod.step, config, topology="2x2", pipeline=4, batch=20 * size, microbatch=1)


JOBS = {
    "a matmul's rows, values and cycles": _matmul,
    "a matmul's rows, timing only": _timing,
    "a matmul's rows, stepped": _stepping,
    "ids on the SparseCores": _lookups,
    "microbatches in a pod's step": _pipeline,
    "days of a fleet": _faults,
}


def measure(unit: int = 32, rounds: int = 2) -> Iterator[Row]:
    for name, job in JOBS.items():
        works = [job(10 * unit), job(unit)]
        with on_threads(1):
            large, usual = best_seconds(works, rounds)
        yield Row(f"10 times {name}: time", MILLISECONDS, large, usual, at_most(12))
        large, usual = map(peak_bytes, works)
        yield Row(f"10 times {name}: memory", MEBIBYTES, large, usual, at_most(12))
