"""The fast engine's values. A sum takes its terms in the order of the ids, on any chip."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from tpusim.host import in_threads, require_memory
from tpusim.jit import inlined, jit, pointer
from tpusim.numerics.codec import decode_run, encode_run
from tpusim.numerics.formats import F32_CODE, HostArray, format_of
from tpusim.numerics.microkernel import LINE_BYTES, prefetch_line_to_l2
from tpusim.numerics.words import Words, address_of, as_float, canonical, flushed
from tpusim.sparsecore.checks import Operand
from tpusim.sparsecore.job import Job, Lookup, Update
from tpusim.sparsecore.radix_sort import run_starts, sort_stably
from tpusim.sparsecore.tasks import Floats, Ints

_CHUNK_ELEMENTS = 1 << 23  # a thread's share at a time: a few milliseconds
_ROWS_AHEAD, _PREFETCH_BYTES = 32, 1024  # the host's prefetcher cannot predict the next row

_Table = tuple[int, int, int]  # its format's code, its address, and the stride of its rows


def compute(job: Job) -> tuple[HostArray, ...]:
    """Each lookup's output; or each update's table, followed by its accumulator if it has one."""
    if job.updates:
        return tuple(array for update in job.updates for array in _updated(update))
    return tuple(
        _sums(lookup.table, lookup.ids, lookup.offsets, lookup.gains()) for lookup in job.lookups
    )


def blank_output(lookup: Lookup) -> Floats:
    """All NaN, so that a row which is never written shows."""
    return np.full(_checked_shape(*lookup.output_shape), np.nan, np.float32)


@inlined
def add_product(total: np.float32, gain: np.float32, value: np.float32) -> np.float32:
    """`total + gain * value`, each step rounded and flushed. `total` is already flushed."""
    return flushed(total + flushed(flushed(gain) * flushed(value)))


@inlined
def adagrad_step(gradient: np.float32, accumulator: np.float32) -> tuple[np.float32, np.float32]:
    """The scaled gradient, and the new accumulator."""
    total = add_product(flushed(accumulator), gradient, gradient)
    return np.float32(0) if total == 0 else flushed(gradient / np.sqrt(total)), total


def _checked_shape(rows: int, width: int) -> tuple[int, int]:
    require_memory(4 * rows * width, f"{rows:,} sums of {width}")
    return rows, width


def _updated(update: Update) -> tuple[HostArray, ...]:
    """The gradient of a row is itself a bag: of the gradients of the bags that hold it."""
    lookup, state = update.lookup, update.state()
    ids, order = sort_stably(lookup.ids.copy())
    starts = np.flatnonzero(run_starts(ids))
    rows, offsets = ids[starts], np.append(starts, len(order))
    sums = _sums(update.gradients, lookup.bags()[order], offsets, lookup.gains()[order])
    target, rate = _addressing(state[0]), np.float32(update.learning_rate)
    accumulator = state[1] if len(state) > 1 else np.empty((0, 0), np.float32)

    def step(first: int, last: int, words: Words) -> None:
        _apply_gradients(target, accumulator, rows[first:last], sums[first:last], rate, words)

    _in_chunks(step, np.arange(len(rows) + 1), sums.shape[1])
    return state


def _sums(table: Operand, ids: Ints, offsets: Ints, gains: Floats) -> Floats:
    assert isinstance(table, np.ndarray)
    sums = np.zeros(_checked_shape(len(offsets) - 1, table.shape[1]), np.float32)
    gains = np.require(gains, requirements="W")  # a read-only array would compile again

    def add(first: int, last: int, words: Words) -> None:
        bags, total = offsets[first : last + 1], np.zeros(len(words), np.float32)
        _add_rows(_addressing(table), ids, bags, gains, sums[first:last], total, words)

    _in_chunks(add, offsets, table.shape[1])
    return sums


def _in_chunks(work: Callable[[int, int, Words], None], offsets: Ints, width: int) -> None:
    """Share runs of bags over threads, each with a row of words to work in."""
    marks = np.arange(0, offsets[-1], _CHUNK_ELEMENTS // width)
    edges = np.unique(np.append(np.searchsorted(offsets, marks), len(offsets) - 1))
    in_threads(lambda run: work(run[0], run[1], np.empty(width, np.int32)), list(pairwise(edges)))


def _addressing(table: HostArray) -> _Table:
    return format_of(table.dtype).code, table.ctypes.data, table.shape[1] * table.itemsize


@jit
def _add_rows(
    table: _Table,
    ids: Ints,
    offsets: Ints,
    gains: Floats,
    sums: Floats,
    total: Floats,
    words: Words,
) -> None:
    """`total` stays in the cache, and `sums` is only written: reading a fresh page faults twice."""
    code, address, stride = table
    for bag in range(len(sums)):
        for entry in range(offsets[bag], offsets[bag + 1]):
            ahead = address + ids[min(entry + _ROWS_AHEAD, len(ids) - 1)] * stride
            line, end = ahead & -LINE_BYTES, ahead + min(stride, _PREFETCH_BYTES)
            while line < end:
                prefetch_line_to_l2(line)
                line += LINE_BYTES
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
def _apply_gradients(
    table: _Table, accumulator: Floats, rows: Ints, sums: Floats, rate: np.float32, words: Words
) -> None:
    code, address, stride = table
    for at, row in enumerate(rows):
        decode_run(code, address + row * stride, words, 0, len(words))
        for i in range(len(words)):
            step = sums[at, i]
            if len(accumulator):
                step, total = adagrad_step(step, accumulator[row, i])
                accumulator[row, i] = as_float(canonical(total))
            words[i] = canonical(add_product(flushed(as_float(words[i])), -rate, step))
        encode_run(code, words, 0, address + row * stride, len(words))
