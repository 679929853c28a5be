"""Lookups on the SparseCores beside NumPy, their memory, and two gathers measured on a real v7.

The gathers are those of JAX's guide to SparseCore kernels: 4,194,304 random rows of 128 int32 from
a table of 4,096, on one core, timed from the host. Both matches are fitted, the SparseCores' by
`sparse_requests` and the TensorCore's by `UNROLL`, so neither has a target.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tpusim
from benchmarks.fairness import best_seconds, on_threads, peak_bytes
from benchmarks.matmul import Floats
from benchmarks.rows import MEBIBYTES, MILLISECONDS, Row, at_most, beside, table
from tpusim import Shape, sparsecore
from tpusim import lang as tl
from tpusim.sparsecore import Job, Lookup, Options
from tpusim.sparsecore.random_ids import zipf_ids

Ids = NDArray[np.integer]

TINY = dict(ids=2048, rows=1000, gathered=2048, rounds=1)
WIDTH = 128
# A distribution, its exponent, and the size of a bag.
CASES = (("uniform", 0, 32), ("Zipf", 1, 32), ("uniform", 0, 1))

MEASURED_IDS, MEASURED_ROWS = 1 << 22, 4096
SPARSECORE_SECONDS, TENSORCORE_SECONDS = 4.05e-3, 18.1e-3
UNROLL = 3  # fitted to TENSORCORE_SECONDS: how XLA gathers is unpublished

_STEP_ROWS = 1024
_BLOCK_ROWS = 1024  # that stay in the host's cache between their take and their sum


def measure(
    ids: int = 1 << 20, rows: int = 1 << 20, gathered: int = MEASURED_IDS, rounds: int = 3
) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    values = rng.random((rows, WIDTH), np.float32)
    for distribution, exponent, size in CASES:
        bags = zipf_ids(ids, rows, exponent, rng).reshape(-1, size)
        peers = {"take + sum": _summed, "take + sum in blocks": _summed_in_blocks}
        peers = peers if size > 1 else {"take + sum": _summed, "take": _taken}
        works = [partial(work, values, bags) for work in (_run, *peers.values())]
        _check(*works)
        with on_threads(1):
            ours, *times = best_seconds(works, rounds)
        name = f"{ids:,} {distribution} lookups of {WIDTH} f32 in bags of {size}"
        found = dict(zip(peers, times, strict=True))
        yield from beside(name, MILLISECONDS, ours, found, at_most(2))

    huge, small = (_peak_bytes(ids, height) for height in (10**9, rows))
    name = f"{ids:,} lookups, timing only, peak memory with 10⁹ rows vs {rows:,}"
    yield Row(name, MEBIBYTES, huge, small, at_most(1.25))

    for unit, seconds, real in (
        ("SparseCores", sparsecore_gather_seconds(gathered), SPARSECORE_SECONDS),
        ("TensorCore", tensorcore_gather_seconds(gathered), TENSORCORE_SECONDS),
    ):
        name = f"v7 gather on the {unit}, simulated time vs silicon (fitted)"
        yield Row(name, MILLISECONDS, seconds, real * gathered / MEASURED_IDS)


def sparsecore_gather_seconds(count: int = MEASURED_IDS, chip: str | tpusim.Chip = "v7") -> float:
    """A bag for each id, and no de-duplication. One core of v7 has two SparseCores."""
    rows = Lookup(Shape((MEASURED_ROWS, WIDTH), "f32"), _random_rows(count), np.arange(count + 1))
    options = Options(sharding="replicated", deduplicate=False, sparse_cores=2)
    return sparsecore.run(Job([rows], options), chip).record.seconds


def tensorcore_gather_seconds(count: int = MEASURED_IDS, unroll: int = UNROLL) -> float:
    """A DMA for each row, `unroll` of them to an iteration."""

    def body(ids_ref: tl.Ref, table_ref: tl.Ref, out_ref: tl.Ref, semaphore: tl.Ref) -> None:
        def copy(at: Any) -> Any:
            source, target = table_ref.at[tl.ds(ids_ref[at], 1)], out_ref.at[tl.ds(at, 1)]
            return tl.make_async_copy(source, target, semaphore)

        tl.fori_loop(0, _STEP_ROWS, lambda at, _: copy(at).start(), None, unroll=unroll)
        tl.fori_loop(0, _STEP_ROWS, lambda at, _: copy(at).wait(), None, unroll=unroll)

    gather = tl.kernel(
        body,
        Shape((count, WIDTH), "int32"),
        grid=count // _STEP_ROWS,
        in_specs=[
            tl.BlockSpec((_STEP_ROWS,), lambda i: (i,), memory_space=tl.SMEM),
            tl.BlockSpec(memory_space=tl.HBM),
        ],
        out_specs=tl.BlockSpec((_STEP_ROWS, WIDTH), lambda i: (i, 0)),
        scratch_shapes=[tl.SemaphoreType.DMA],
    )
    rows = Shape((MEASURED_ROWS, WIDTH), "int32")
    return tpusim.run(gather, _random_rows(count), rows, chip="v7", cores=1).seconds


def _random_rows(count: int) -> Ids:
    return np.random.default_rng(0).integers(0, MEASURED_ROWS, count, np.int32)


def _run(values: Floats | Shape, bags: Ids) -> Any:
    offsets = np.arange(0, bags.size + 1, bags.shape[1])
    return sparsecore.run(Job([Lookup(values, bags.ravel(), offsets)]))


def _taken(values: Floats, bags: Ids) -> Floats:
    return values.take(bags.ravel(), axis=0)


def _summed(values: Floats, bags: Ids) -> Floats:
    return _taken(values, bags).reshape(*bags.shape, -1).sum(1)


def _summed_in_blocks(values: Floats, bags: Ids) -> Floats:
    sums, step = np.empty((len(bags), WIDTH), np.float32), _BLOCK_ROWS // bags.shape[1]
    for at in range(0, len(bags), step):
        values.take(bags[at : at + step], axis=0).sum(1, out=sums[at : at + step])
    return sums


def _check(ours: Callable[[], Any], *peers: Callable[[], Any]) -> None:
    (found,) = ours().outputs
    if not all(np.allclose(found, peer(), rtol=1e-5) for peer in peers):
        raise AssertionError("the lookups give different sums")


def _peak_bytes(count: int, rows: int) -> int:
    ids = np.random.default_rng(0).integers(0, rows, count)
    return peak_bytes(partial(_run, Shape((rows, WIDTH), "f32"), ids.reshape(-1, 32)))


if __name__ == "__main__":
    print(table(measure()))
