"""Limits on the ids of a partition, and the minibatches that keep a batch within them.

A partition is the ids of one table that one core sends to one owning core.
"""

import math
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.jit import jit
from tpusim.sparsecore.job import LIMITS, Job
from tpusim.sparsecore.sharding import BUCKET_SALT, Batch, hashed
from tpusim.sparsecore.tasks import Indices, Ints

BUCKETS = 64


class Split(NamedTuple):
    needed: Ints  # [limit, table]: what would let the whole batch run at once
    minibatches: int
    row_minibatch: Indices


def split(job: Job, batch: Batch) -> Split:
    """Group the buckets of ids, in order, into as few minibatches as the limits allow."""
    row_bucket = np.empty_like(batch.rows.table)
    counts = np.zeros((BUCKETS, len(LIMITS), len(job.work), batch.cores**2), np.int64)
    _count(batch, np.repeat(np.arange(batch.cores), batch.tiles), row_bucket, counts)
    needed = counts.sum(axis=0).max(axis=2)
    limits = np.array([min(getattr(job.options, name) or math.inf, 2**62) for name in LIMITS])
    is_over = (needed.max(axis=1) > limits).any()
    if not is_over or job.options.sharding == "replicated":
        return Split(needed, 1, np.zeros_like(row_bucket))
    if not job.options.minibatching:
        raise _limit_error(job, needed, "", ", or allow minibatching")
    least = counts.max(axis=(0, 3))
    if (least.max(axis=1) > limits).any():
        raise _limit_error(job, least, " even in the smallest minibatches", "")
    bucket_minibatch, minibatch, held = np.zeros(BUCKETS, np.int32), 0, np.zeros_like(counts[0])
    for bucket, more in enumerate(counts):
        held += more
        if (held.max(axis=(1, 2)) > limits).any():
            minibatch, held = minibatch + 1, more.copy()
        bucket_minibatch[bucket] = minibatch
    return Split(needed, minibatch + 1, bucket_minibatch[row_bucket])


@jit
def _count(batch: Batch, tile_core: Ints, row_bucket: Indices, counts: Ints) -> None:
    """`counts` is [bucket, limit, table, partition]. Repeats of an id within a bag count once."""
    rows, by_row = batch.rows, batch.by_row
    for row, number in enumerate(rows.id):
        row_bucket[row] = hashed(number, BUCKET_SALT, BUCKETS)
    last_row = last_bag = last_sender = -1
    for at, row in enumerate(by_row.row):
        bag, sender = by_row.bag[at], by_row.sender[at]
        bucket, table = row_bucket[row], rows.table[row]
        partition = sender * batch.cores + tile_core[by_row.owner_tile[at]]
        counts[bucket, 0, table, partition] += (row != last_row) | (bag != last_bag)
        counts[bucket, 1, table, partition] += (row != last_row) | (sender != last_sender)
        last_row, last_bag, last_sender = row, bag, sender


def _limit_error(job: Job, needed: Ints, when: str, other_fix: str) -> Error:
    causes, fixes = [], []
    for name, noun, counts in zip(LIMITS, ("ids", "unique ids"), needed, strict=True):
        limit, most = getattr(job.options, name), int(counts.max())
        if limit is not None and most > limit:
            table = f" of table {counts.argmax()}" if len(counts) > 1 else ""
            causes.append(f"a partition{table} has {most} {noun}{when}, and {name} is {limit}")
            fixes.append(f"{name}={most}")
    return Error(f"{'; '.join(causes)}; set {' and '.join(fixes)}{other_fix}")
