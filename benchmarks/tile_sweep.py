"""A sweep of tile sizes on one core, with every kernel traced and compiled afresh.

The time is the processor's, so that other work on the computer does not count.
"""

import time
from collections.abc import Iterator

import tpusim
from benchmarks.fairness import on_threads
from benchmarks.rows import MILLISECONDS, Row, within
from tpusim.runtime.compiled import forget_compiled

IN_TEN_SECONDS = within(10, "10 s")

_WIDE = [128, 256, 384, 512, 768, 1024, 2048, 4096]
_FITTING = [128, 256, 384, 512, 640, 768, 896, 1024]  # no trial is spared by not fitting
SPACES = [dict.fromkeys(("bm", "bk", "bn"), sizes) for sizes in (_WIDE, _FITTING)]
TINY = dict(size=256, spaces=[{"bm": [128, 256]}], rounds=1)


def measure(size: int = 4096, spaces: list[dict] = SPACES, rounds: int = 2) -> Iterator[Row]:
    operand = tpusim.Shape((size, size), "bf16")
    problem = tpusim.kernels.matmul, operand, operand
    tpusim.run(*problem)  # loads what Numba has compiled
    for space in spaces:
        times = []
        for _ in range(rounds):
            forget_compiled()
            start = time.process_time()
            with on_threads(1):
                found = tpusim.tune(*problem, space=space, progress=False)
            times.append(time.process_time() - start)
        fit = sum(trial.error is None for trial in found.trials)
        name = f"{size}³ bf16, {len(found.trials)} tile choices of which {fit} fit"
        yield Row(name, MILLISECONDS, min(times), target=IN_TEN_SECONDS)
