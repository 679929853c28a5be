"""The stepped 128×128 array beside vectorised NumPy steppers, and a whole core beside the array.

Each steps a weight-stationary array under a steady stream of rows. Loading, filling and draining
are left out of the time, and the outputs must agree in every bit.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

import tpusim
from benchmarks.fairness import best_seconds, on_threads
from benchmarks.rows import KILOCYCLES_PER_SECOND, Row, Unit, at_least, beside
from tpusim.mxu import SystolicArray

SIZE = 128
FILL_CYCLES = 3 * SIZE
UPDATES_PER_SECOND: Unit = ("G PE updates/s", 1e9)

Floats = NDArray[np.float32]
TINY = dict(round_cycles=10, rounds=1)


class RegisterStepper:
    """Shift, multiply, add: three contiguous whole-array operations a cycle, with no allocation.

    Its weights are in place, and its skew and de-skew are done outside the time. Registers are
    held as [column, row]. Products of bf16 values are exact, so a multiply and then an add give
    the bits of a fused multiply-add.
    """

    def __init__(self, a: Floats, b: Floats) -> None:
        self.rows, self.cycle, self.cycles = len(a), 0, len(a) + 2 * SIZE - 2
        skewed = np.zeros((self.cycles + SIZE - 1, SIZE), np.float32)
        for k in range(SIZE):
            skewed[SIZE - 1 + k :, k][: len(a)] = a[:, k]
        self.inputs = skewed[::-1].copy()  # the latest first, as the columns see them
        self.weights = b.T.copy()
        self.activations = np.zeros(SIZE * SIZE, np.float32)
        self.sums = np.zeros((2, SIZE * SIZE), np.float32)
        self.bottom = np.full((self.cycles, SIZE), np.nan, np.float32)

    def shift(self, head: int) -> Floats:
        self.activations[SIZE:] = self.activations[:-SIZE]
        self.activations[:SIZE] = self.inputs[head]
        return self.activations

    def step(self, n: int) -> None:
        weights, (old, new) = self.weights.ravel(), self.sums[:: -1 if self.cycle % 2 else 1]
        stop = min(self.cycle + n, self.cycles)
        for cycle in range(self.cycle, stop):
            np.multiply(self.shift(self.cycles - 1 - cycle), weights, out=new)
            np.add(new[1:], old[:-1], out=new[1:])
            last_row = new[SIZE - 1 :: SIZE]
            self.bottom[cycle] = last_row
            last_row.fill(0)  # what the top of the next column adds
            old, new = new, old
        self.cycle = stop

    def output(self) -> Floats:
        return np.stack([self.bottom[SIZE - 1 + c :, c][: self.rows] for c in range(SIZE)], axis=1)


class WindowStepper(RegisterStepper):
    """A harder peer, with no activation registers: it reads a window of the whole skewed input."""

    def shift(self, head: int) -> Floats:
        return self.inputs[head : head + SIZE].ravel()


def measure(round_cycles: int = 500, rounds: int = 24) -> Iterator[Row]:
    yield from _array(round_cycles, rounds)
    yield _core(2 * round_cycles, -(-rounds // 5))


def _core(rows: int, rounds: int) -> Row:
    """Whole runs of one matmul, on a v5e core and on the bare array.

    A PE update is one of the matmul's own multiply-adds. So neither side gets credit for a PE that
    is idle or holds padding, and the core pays for its DMAs, its stalls and its other units.
    """
    rng = np.random.default_rng(0)
    a = rng.standard_normal((rows, 8 * SIZE)).astype(bfloat16)
    b = rng.standard_normal((8 * SIZE, 8 * SIZE)).astype(bfloat16)
    core = partial(tpusim.run, tpusim.kernels.matmul, a, b, chip="v5e", engine="stepped")
    with on_threads(1):
        times = best_seconds([core, partial(SystolicArray(SIZE, SIZE).run, a, b)], rounds)
    ours, bare = (rows * b.size / seconds for seconds in times)
    name = f"stepped v5e core, {rows}×{len(b)}×{len(b)} bf16, vs the bare array"
    return Row(name, UPDATES_PER_SECOND, ours, bare, at_least(0.5))


def _array(round_cycles: int, rounds: int) -> Iterator[Row]:
    """Each stepper's best of several rounds, taken in turns on one thread."""
    rng = np.random.default_rng(0)
    stream_rows = FILL_CYCLES + (1 + rounds) * round_cycles  # one round warms up
    a = rng.standard_normal((stream_rows, SIZE)).astype(bfloat16).astype(np.float32)
    b = rng.standard_normal((SIZE, SIZE)).astype(bfloat16).astype(np.float32)
    ours, peers = SystolicArray(SIZE, SIZE), (RegisterStepper(a, b), WindowStepper(a, b))
    ours.start(a, b)
    steps = [ours.step, *(peer.step for peer in peers)]
    for step in steps:
        step(FILL_CYCLES)
    times = best_seconds([partial(step, round_cycles) for step in steps], rounds)
    for step in steps:
        step(FILL_CYCLES)
    if any(peer.output().tobytes() != ours.result.output.tobytes() for peer in peers):
        raise AssertionError("the steppers give different outputs")
    stepped, registers, window = (round_cycles / seconds for seconds in times)
    rates = {"NumPy registers": registers, "NumPy sliding window": window}
    name = f"stepped {SIZE}×{SIZE} array"
    yield from beside(name, KILOCYCLES_PER_SECOND, stepped, rates, at_least(3), max)
