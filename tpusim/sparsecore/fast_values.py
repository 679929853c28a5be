"""The fast engine's values. A sum takes its terms in the order of the ids, on any chip."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.host import in_threads, require_memory
from tpusim.jit import inlined, jit, pointer
from tpusim.numerics.codec import address_of, as_float, canonical, decode_run, encode_run, flushed
from tpusim.numerics.formats import F32_CODE, format_of
from tpusim.numerics.microkernel import LINE_WORDS, prefetch_line_to_l2
from tpusim.sparsecore.job import Job, Lookup, Update
from tpusim.sparsecore.radix_sort import run_starts, sort_stably

_CHUNK_ELEMENTS = 1 << 23  # a thread's share at a time: a few milliseconds
_LINE_BYTES = 4 * LINE_WORDS
_ROWS_AHEAD, _PREFETCH_BYTES = 32, 1024  # the host cannot foresee which row comes next


def compute(job: Job) -> tuple[NDArray[Any], ...]:
    """Each lookup's output; or each update's table, followed by its accumulator if it has one."""
    if job.updates:
        return tuple(array for update in job.updates for array in _updated(update))
    return tuple(
        _sums(lookup.table, lookup.ids, lookup.offsets, lookup.gains()) for lookup in job.lookups
    )


def blank_output(lookup: Lookup) -> NDArray[np.float32]:
    """Not yet a number anywhere, so that a row which is never written shows."""
    return np.full(_affordable(*lookup.output_shape), np.nan, np.float32)


@inlined
def add_product(total: Any, gain: Any, value: Any) -> Any:
    """`total + gain * value`, each step rounded and flushed. `total` is already flushed."""
    return flushed(total + flushed(flushed(gain) * flushed(value)))


@inlined
def adagrad_step(gradient: Any, accumulator: Any) -> tuple[Any, Any]:
    """The scaled gradient, and the new accumulator."""
    total = add_product(flushed(accumulator), gradient, gradient)
    return np.float32(0) if total == 0 else flushed(gradient / np.sqrt(total)), total


def _affordable(rows: int, width: int) -> tuple[int, int]:
    require_memory(4 * rows * width, f"{rows:,} sums of {width}")
    return rows, width


def _updated(update: Update) -> tuple[NDArray[Any], ...]:
    """The gradient of a row is itself a bag: of the gradients of the bags that hold it."""
    lookup, state = update.lookup, update.state()
    ids, order = sort_stably(lookup.ids.copy())
    starts = np.flatnonzero(run_starts(ids))
    rows, offsets = ids[starts], np.append(starts, len(order))
    sums = _sums(update.gradients, lookup.bags()[order], offsets, lookup.gains()[order])
    table, rate = state[0], np.float32(update.learning_rate)
    accumulator = state[1] if len(state) > 1 else np.empty((0, 0), np.float32)

    def step(first: int, last: int, words: NDArray[np.int32]) -> None:
        _descend(*_place(table), accumulator, rows[first:last], sums[first:last], rate, words)

    _in_chunks(step, np.arange(len(rows) + 1), table.shape[1])
    return state


def _sums(
    table: Any, ids: NDArray[np.int64], offsets: NDArray[np.int64], gains: NDArray[np.float32]
) -> NDArray[np.float32]:
    sums = np.zeros(_affordable(len(offsets) - 1, table.shape[1]), np.float32)
    gains = np.require(gains, requirements="W")  # a read-only array would compile again

    def add(first: int, last: int, words: NDArray[np.int32]) -> None:
        bags, total = offsets[first : last + 1], np.zeros(len(words), np.float32)
        _add_rows(*_place(table), ids, bags, gains, sums[first:last], total, words)

    _in_chunks(add, offsets, table.shape[1])
    return sums


def _in_chunks(work: Callable[[int, int, Any], None], offsets: NDArray[Any], width: int) -> None:
    """Share runs of bags over threads, each with a row of words to work in."""
    marks = np.arange(0, offsets[-1], _CHUNK_ELEMENTS // width)
    edges = np.unique(np.append(np.searchsorted(offsets, marks), len(offsets) - 1))
    in_threads(lambda run: work(run[0], run[1], np.empty(width, np.int32)), list(pairwise(edges)))


def _place(table: NDArray[Any]) -> tuple[int, int, int]:
    return format_of(table.dtype).code, table.ctypes.data, table.shape[1] * table.itemsize


@jit
def _add_rows(
    code: int,
    address: int,
    stride: int,
    ids: Any,
    offsets: Any,
    gains: Any,
    sums: Any,
    total: Any,
    words: Any,
) -> None:
    """`total` stays in the cache, and `sums` is only written: reading a fresh page faults twice."""
    for bag in range(len(sums)):
        for entry in range(offsets[bag], offsets[bag + 1]):
            ahead = address + ids[min(entry + _ROWS_AHEAD, len(ids) - 1)] * stride
            line, end = ahead & -_LINE_BYTES, ahead + min(stride, _PREFETCH_BYTES)
            while line < end:
                prefetch_line_to_l2(line)
                line += _LINE_BYTES
            source = address + ids[entry] * stride
            if code != F32_CODE:
                decode_run(code, source, words, 0, len(words))
                source = address_of(words, 0)
            row, gain = pointer(source, np.float32), gains[entry]
            for i in range(len(words)):
                total[i] = add_product(total[i], gain, row[i])
        for i in range(len(words)):
            sums[bag, i], total[i] = as_float(canonical(total[i])), 0


@jit
def _descend(
    code: int,
    address: int,
    stride: int,
    accumulator: Any,
    rows: Any,
    sums: Any,
    rate: Any,
    words: Any,
) -> None:
    for at, row in enumerate(rows):
        decode_run(code, address + row * stride, words, 0, len(words))
        for i in range(len(words)):
            step = sums[at, i]
            if len(accumulator):
                step, total = adagrad_step(step, accumulator[row, i])
                accumulator[row, i] = as_float(canonical(total))
            words[i] = canonical(add_product(flushed(as_float(words[i])), -rate, step))
        encode_run(code, words, 0, address + row * stride, len(words))
