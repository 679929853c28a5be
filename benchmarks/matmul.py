"""Values and cycles of a matmul, beside NumPy's `@` on float32."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tpusim
from benchmarks.fairness import best_seconds, on_threads
from benchmarks.rows import MILLISECONDS, Row, at_most
from tpusim import kernels
from tpusim.host import thread_count

# After a matmul, OpenBLAS's threads spin for about 0.1 s on the cores that come next in turn.
REST_SECONDS = 0.2

Floats = NDArray[np.float32]
TINY = dict(size=136, rounds=1)


@dataclass(frozen=True)
class Case:
    dtype: str
    tile: int | None = None

    def __str__(self) -> str:
        return f"{self.dtype}, {self.tile}³ tiles" if self.tile else self.dtype

    @property
    def kernel(self) -> Callable[..., Any]:
        return partial(kernels.matmul, bm=self.tile, bk=self.tile, bn=self.tile)

    def run(self, a: Floats, b: Floats) -> tpusim.Result:
        return tpusim.run(self.kernel, tpusim.cast(a, self.dtype), tpusim.cast(b, self.dtype))


CASES = [Case(dtype, tile) for tile in (None, 128) for dtype in ("bf16", "e4m3", "e5m2")]


def operands(size: int) -> tuple[Floats, Floats]:
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    return a, b


def measure(size: int = 2048, rounds: int = 9) -> Iterator[Row]:
    a, b = operands(size)
    thread_counts = sorted({1, thread_count()})
    for case in CASES:
        _check(case, a, b, thread_counts)
    for threads in thread_counts:
        works = [*(partial(case.run, a, b) for case in CASES), lambda: a @ b]
        with on_threads(threads):
            *ours, peer, _ = best_seconds([*works, partial(time.sleep, REST_SECONDS)], rounds)
        for case, seconds in zip(CASES, ours, strict=True):
            name = f"{size}³ {case}, {_threads(threads)}, with casts, vs NumPy f32"
            yield Row(name, MILLISECONDS, seconds, peer, at_most(4 if case.tile else 1.5))
    for (m, k, n), dtype, target in (
        ((size, size, size), "bf16", 1.15),
        ((size, size, size), "int8", 2),
        ((8, 2 * size, 2 * size), "bf16", 2),
        ((size // 8,) * 3, "bf16", 5),
    ):
        a, b = (
            np.random.default_rng(0).standard_normal(x, np.float32) * 20 for x in ((m, k), (k, n))
        )
        ours = partial(tpusim.run, kernels.matmul, tpusim.cast(a, dtype), tpusim.cast(b, dtype))
        with on_threads(1):
            seconds, peer = best_seconds([ours, partial(np.matmul, a, b)], 2 * rounds)
        name = f"{m}×{k}×{n} {dtype}, 1 thread, vs NumPy f32"
        yield Row(name, MILLISECONDS, seconds, peer, at_most(target))


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _check(case: Case, a: Floats, b: Floats, thread_counts: list[int]) -> None:
    """What is timed gives the right product, in the same bits and cycles on any threads."""
    judged = tpusim.validate(case.kernel, tpusim.cast(a, case.dtype), tpusim.cast(b, case.dtype))
    if not judged.ok:
        raise AssertionError(f"{case} is off by {judged.max_abs_error}")
    for threads in thread_counts:
        with on_threads(threads):
            got, expected = case.run(a, b), judged.result
        if got.cycles != expected.cycles or got.output.tobytes() != expected.output.tobytes():
            raise AssertionError(f"{case} gives another result on {threads} threads")
