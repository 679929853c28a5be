"""Limits on the ids of a partition, and the minibatches that keep a batch within them.

A partition is the ids of one table that one core sends to one owning core.
"""

import math
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.sparsecore.job import LIMITS, Job
from tpusim.sparsecore.sharding import Batch, Ints, run_starts, scrambled

BUCKETS = 64


class Split(NamedTuple):
    needed: Ints  # [limit, table]: what would let the whole batch run at once
    minibatches: int
    row_minibatch: Ints


def split(job: Job, batch: Batch) -> Split:
    """Group the buckets of ids, in order, into as few minibatches as the limits allow."""
    row_bucket = scrambled(batch.row_id, salt=1) % BUCKETS
    counts = _counts(batch, row_bucket, len(job.work))
    needed = counts.sum(axis=0).max(axis=2)
    limits = np.array([min(getattr(job.options, name) or math.inf, 2**62) for name in LIMITS])
    is_over = (needed.max(axis=1) > limits).any()
    if not is_over or job.options.sharding == "replicated":
        return Split(needed, 1, np.zeros_like(row_bucket))
    if not job.options.minibatching:
        raise _refusal(job, needed, "", ", or allow minibatching")
    least = counts.max(axis=(0, 3))
    if (least.max(axis=1) > limits).any():
        raise _refusal(job, least, " even in the smallest minibatches", "")
    bucket_minibatch, minibatch, held = np.zeros(BUCKETS, np.int64), 0, np.zeros_like(counts[0])
    for bucket, more in enumerate(counts):
        held += more
        if (held.max(axis=(1, 2)) > limits).any():
            minibatch, held = minibatch + 1, more.copy()
        bucket_minibatch[bucket] = minibatch
    return Split(needed, minibatch + 1, bucket_minibatch[row_bucket])


def _counts(batch: Batch, row_bucket: Ints, tables: int) -> Ints:
    """[bucket, limit, table, partition]. Repeats of an id within a bag count once."""
    (_, row, bag, sender, owner_tile), partitions = batch.by_row, batch.cores**2
    cell = (row_bucket * tables + batch.row_table)[row] * partitions
    cell += sender * batch.cores + owner_tile // batch.tiles
    is_new_row = run_starts(row)
    counts = [
        np.bincount(cell[is_new_row | run_starts(within)], minlength=BUCKETS * tables * partitions)
        for within in (bag, sender)
    ]
    return np.stack([count.reshape(BUCKETS, tables, partitions) for count in counts], axis=1)


def _refusal(job: Job, needed: Ints, when: str, other_fix: str) -> Error:
    causes, fixes = [], []
    for name, noun, counts in zip(LIMITS, ("ids", "unique ids"), needed, strict=True):
        limit, most = getattr(job.options, name), int(counts.max())
        if limit is not None and most > limit:
            table = f" of table {counts.argmax()}" if len(counts) > 1 else ""
            causes.append(f"a partition{table} has {most} {noun}{when}, and {name} is {limit}")
            fixes.append(f"{name}={most}")
    return Error(f"{'; '.join(causes)}; set {' and '.join(fixes)}{other_fix}")
