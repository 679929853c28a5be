"""Checks a production kernel against its reference at a small size, and times it at a real one."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tpusim

TARGET_SECONDS = 5


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    reference: Callable[..., Any]  # of the same arguments, with no kernel
    size: str
    tolerance: float = 0.02  # as a share of the largest expected value; for rounding to bf16
    topology: str | None = None  # of a kernel that spans chips
    fault: str = ""  # a pattern of the warning for one that the kernel is known to have


class Inputs:
    """Gives random arrays for a check, and shapes at a production size."""

    def __init__(self, is_production: bool) -> None:
        self._is_production, self._rng = is_production, np.random.default_rng(0)

    def choose(self, small: Any, production: Any) -> Any:
        return production if self._is_production else small

    def normal(self, *shape: int, dtype: Any = jnp.bfloat16, scale: float = 1) -> Any:
        if self._is_production:
            return jax.ShapeDtypeStruct(shape, dtype)
        return (self._rng.standard_normal(shape) * scale).astype(dtype)

    def key(self) -> Any:
        words = self._rng.integers(2**32, size=2, dtype=np.uint32)
        return self.choose(words, jax.ShapeDtypeStruct(words.shape, words.dtype))

    def pages(self, sequences: int, pages_per_sequence: int) -> np.ndarray:
        """A page table, in which no two sequences share a page."""
        numbers = self._rng.permutation(sequences * pages_per_sequence)
        return numbers.reshape(sequences, pages_per_sequence).astype(np.int32)

    def ragged_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets of each sequence's new tokens, and its length with them. Decodes go first."""
        queries = self.choose([1, 1, 21, 9], [1] * 62 + [450, 512])
        lengths = self.choose([37, 128, 21, 90], [*self._rng.integers(256, 2048, 62), 450, 2048])
        return np.cumsum([0, *queries], dtype=np.int32), np.array(lengths, np.int32)

    def group_sizes(self, rows: int, groups: int) -> np.ndarray:
        return self._rng.multinomial(rows, self._rng.dirichlet([4] * groups)).astype(np.int32)


Workload = Callable[[Inputs], Call]


def check(workload: Workload, chip: str) -> float:
    """The largest error as a share of the largest value. Anything amiss is an `AssertionError`."""
    call = workload(Inputs(is_production=False))
    fast, stepped = (_run(call, chip, engine) for engine in ("fast", "stepped"))
    assert fast.cycles == stepped.cycles, "the engines' cycles differ"
    if call.topology:
        _check_emulated(call, chip, fast)
    expected, errors = call.reference(*jax.tree.map(jnp.array, call.args)), []
    for ours, other, theirs in zip(
        *map(jax.tree.leaves, (fast.output, stepped.output, expected)), strict=True
    ):
        assert ours.tobytes() == other.tobytes(), "the engines' bits differ"
        assert ours.shape == theirs.shape, f"its shape is {ours.shape}, not {theirs.shape}"
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        errors.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
    error = float(np.max(errors))
    assert error <= call.tolerance, f"it is off by {error:.3g} of the largest value"
    return error


def _check_emulated(call: Call, chip: str, expected: tpusim.Result) -> None:
    with _unwarned(call), tpusim.emulate(chip, topology=call.topology) as emulation:
        found = call.function(*jax.tree.map(jnp.asarray, call.args))
    assert len(emulation.results) == 1, f"emulate has {len(emulation.results)} launches"
    for ours, other in zip(*map(jax.tree.leaves, (expected.output, found)), strict=True):
        assert ours.tobytes() == np.asarray(other).tobytes(), "emulate's bits differ from run's"


def timed(workload: Workload, chip: str) -> tuple[Call, tpusim.Result, float]:
    """A run on shapes, and the seconds that it took, with tracing and compilation."""
    call, start = workload(Inputs(is_production=True)), time.perf_counter()
    return call, _run(call, chip, "fast"), time.perf_counter() - start


def _run(call: Call, chip: str, engine: str) -> tpusim.Result:
    program = tpusim.from_jax(call.function)
    with _unwarned(call):
        return tpusim.run(program, *call.args, chip=chip, engine=engine, topology=call.topology)


@contextmanager
def _unwarned(call: Call) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        warnings.filterwarnings("ignore", ".*donated buffers were not usable")  # as JAX says too
        if call.fault:
            warnings.filterwarnings("ignore", call.fault)
        yield
    messages = [str(x.message) for x in caught if issubclass(x.category, UserWarning)]
    assert not messages, f"it warns: {messages[0]}"


def with_gradient(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The function's result, and its gradients in the first `count` arguments."""

    def both(*args: Any) -> Any:
        result, pullback = jax.vjp(lambda *some: function(*some, *args[count:]), *args[:count])
        return result, pullback(result)

    return both


def in_f32(function: Callable[..., Any]) -> Callable[..., Any]:
    def widened(x: jax.Array) -> jax.Array:
        return x if x.dtype == np.int32 else x.astype(np.float32)

    return lambda *args: function(*map(widened, args))
