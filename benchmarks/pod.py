"""How long a pod's training step takes to simulate, and collectives beside measured ones."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.fairness import in_a_fresh_process, seconds
from benchmarks.rows import MILLISECONDS, Row, Unit, within
from tpusim import pod

TINY = dict(topology="4x4x4", sequence=128)
CONFIG = Path(__file__).parents[1] / "examples" / "llama3_70b.json"
MICROSECONDS: Unit = ("us", 1e-6)
TIMES: Unit = ("times", 1)
# From "How to Scale Your Model": bf16 arrays on an axis of four v5e chips.
GATHERS = (((2048, 8192), 680e-6), ((256, 256), 8e-6))
TWISTS = (("4x4x8", 1.63), ("4x8x8", 1.31))  # Jouppi et al., ISCA 2023


def measure(topology: str = "16x20x28", sequence: int = 4096) -> Iterator[Row]:
    _step_seconds("4x4x4", 128)  # fills Numba's cache
    name = f"Llama-3-70B, a training step on v5p {topology}, compilation included"
    took = in_a_fresh_process(_step_seconds, topology, sequence)
    yield Row(name, MILLISECONDS, took, target=within(30, "30 s"))
    for (rows, columns), real in GATHERS:
        ours = pod.collective("all_gather", 2 * rows * columns, "v5e", "4x4", "x").seconds
        name = f"all-gather of bf16[{rows}, {columns}], simulated vs silicon"
        yield Row(name, MICROSECONDS, ours, real)
    for shape, real in TWISTS:
        plain, twisted = (
            pod.collective("all_to_all", 2**30, "v4", shape + twist).seconds
            for twist in ("", "_twisted")
        )
        name = f"all-to-all, gain from twisting {shape}, vs silicon"
        yield Row(name, TIMES, plain / twisted, real)


def _step_seconds(topology: str, sequence: int) -> float:
    work = partial(pod.step, CONFIG, chip="v5p", topology=topology, sequence=sequence, tensor=4)
    return seconds(work)
