"""Where each id of a job comes from and where its row lives, over all the tables at once.

A job has millions of ids, so each column is as narrow as it can be, and one pass fills many.

A *partition* is the ids of one table that one core sends to one owning core. `split` divides a
batch into minibatches that keep each partition within the job's limits.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.jit import inlined, jit
from tpusim.sparsecore.job import LIMITS, Job
from tpusim.sparsecore.radix_sort import sort_stably
from tpusim.sparsecore.tasks import Indices, IntOrArray, Ints

_Scalar = TypeVar("_Scalar", bound=np.generic)

BUCKETS = 64  # into which ids are hashed; a minibatch is a run of them

# Each use of the hash has a salt of its own, so that no two of them agree.
CORE_SALT, BUCKET_SALT, CHANNEL_SALT, TILE_SALT = (
    np.uint64(turn * 0x9E3779B97F4A7C15 % 2**64) for turn in range(1, 5)
)


class Bags(NamedTuple):
    table: Indices
    number: Indices  # within its table
    size: Indices
    tile: Indices  # which adds it up
    core: Indices  # of that tile


class UniqueRows(NamedTuple):
    """The rows that are used, in the order of their tables and ids."""

    table: Indices
    id: Ints
    uses: Indices


class SortedEntries(NamedTuple):
    """The entries in the order of their rows, and then of their positions.

    Reordering a column misses the host's caches, so each is reordered once.
    """

    entry: Indices
    row: Indices
    bag: Indices
    sender: Indices  # the core of its bag
    owner_tile: Indices


class Batch(NamedTuple):
    """An *entry* is one id of one bag. Bags and distinct rows are numbered through the job."""

    cores: int
    tiles: int  # in a core; elsewhere, a tile is numbered through the chip
    bags: Bags
    rows: UniqueRows
    by_row: SortedEntries


class Split(NamedTuple):
    needed: Ints  # [limit, table]: what would let the whole batch run at once
    minibatches: int
    row_minibatch: Indices


def shard(job: Job, cores: int, tiles: int) -> Batch:
    lookups, sharding = job.lookups, job.options.sharding
    counts = np.array([lookup.output_shape[0] for lookup in lookups])
    heights = np.array([lookup.table.shape[0] for lookup in lookups])
    bases = np.cumsum(np.append(0, heights))
    keys = concatenate([x.ids + base for x, base in zip(lookups, bases[:-1], strict=True)])

    bags, bag = Bags(*np.empty((5, counts.sum()), np.int32)), np.empty(len(keys), np.int32)
    np.concatenate([np.diff(lookup.offsets) for lookup in lookups], out=bags.size)
    _assign_bags(counts, tiles, np.zeros(cores, np.int64), bags, bag)

    keys, order = sort_stably(keys)
    by_row = SortedEntries(order, *np.empty((4, len(keys)), np.int32))
    _reorder(bag, order, by_row.bag)
    _reorder(bags.core, by_row.bag, by_row.sender)
    rows = UniqueRows(np.empty_like(bag), keys, np.empty_like(bag))
    count = _number_rows(bases, rows, by_row.row)
    rows = UniqueRows(rows.table[:count], rows.id[:count], rows.uses[:count])

    if sharding == "replicated":
        _reorder(bags.tile, by_row.bag, by_row.owner_tile)
    else:
        blocks = -(-heights // cores) if sharding == "block" else heights[:0]
        _find_owners(rows, by_row, cores, tiles, blocks, sharding == "hash")
    return Batch(cores, tiles, bags, rows, by_row)


def concatenate(columns: list[NDArray[_Scalar]]) -> NDArray[_Scalar]:
    """One table's column is not copied."""
    if len(columns) == 1:
        return np.require(columns[0], requirements=["C", "W"])  # any other would compile again
    return np.concatenate(columns)


@inlined
def first_bag(core: IntOrArray, cores: int, count: int) -> IntOrArray:
    """The cores take equal runs of a table's `count` bags."""
    return -(-core * count // cores)


@jit
def _assign_bags(counts: Ints, tiles: int, turns: Ints, bags: Bags, entry_bag: Indices) -> None:
    """A core's tiles take its bags round-robin."""
    cores, bag, entry = len(turns), 0, 0
    for table, count in enumerate(counts):
        for core in range(cores):
            turn = turns[core]
            for number in range(first_bag(core, cores, count), first_bag(core + 1, cores, count)):
                bags.table[bag], bags.number[bag] = table, number
                bags.core[bag], bags.tile[bag] = core, core * tiles + turn
                for _ in range(bags.size[bag]):
                    entry_bag[entry] = bag
                    entry += 1
                bag, turn = bag + 1, turn + 1 if turn + 1 < tiles else 0
            turns[core] = turn


@jit
def _reorder(column: Indices, order: Indices, found: Indices) -> None:
    """NumPy's `take` would first widen the indices."""
    for at, index in enumerate(order):
        found[at] = column[index]


@jit
def _number_rows(bases: Ints, rows: UniqueRows, entry_row: Indices) -> int:
    """Turn the sorted keys in `rows.id` into the distinct rows, in place. Gives their count."""
    row, table, last, uses = -1, 0, -1, 0
    for at, key in enumerate(rows.id):
        while key >= bases[table + 1]:
            table += 1
        row, uses, last = row + (key != last), uses * (key == last) + 1, key
        rows.table[row], rows.id[row], rows.uses[row] = table, key - bases[table], uses
        entry_row[at] = row
    return row + 1


@jit
def _find_owners(
    rows: UniqueRows, by_row: SortedEntries, cores: int, tiles: int, blocks: Ints, is_hashed: bool
) -> None:
    """Under block sharding, `blocks` has the rows of each table that a core owns."""
    for at, row in enumerate(by_row.row):
        number = rows.id[row]
        if len(blocks):
            core = number // blocks[rows.table[row]]
        else:
            core = hashed(number, CORE_SALT, cores) if is_hashed else number % cores
        # How tiles share a core's rows is unpublished. A hash invents no hot spot of its own.
        by_row.owner_tile[at] = core * tiles + hashed(number, TILE_SALT, tiles)


@inlined
def hashed(number: int, salt: np.uint64, count: int) -> np.int64:
    """Hash a number to one of `count` buckets, by SplitMix64's mixing function."""
    bits = np.uint64(number) + salt
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits >> np.uint64(32)) % np.uint32(count))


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
