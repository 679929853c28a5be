"""Where each id of a job comes from and where its row lives, over all the tables at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.sparsecore.job import Job

Ints = NDArray[np.int64]


class Sorted(NamedTuple):
    """The entries in the order of their rows, and then of their positions.

    Reordering a column misses the host's caches, so each is reordered once.
    """

    entry: Ints
    row: Ints
    bag: Ints
    sender: Ints
    owner_tile: Ints


@dataclass(frozen=True, eq=False)
class Batch:
    """An *entry* is one id of one bag. Bags and distinct rows are numbered through the job."""

    cores: int
    tiles: int  # in a core; below, a tile is numbered through the chip

    bag_table: Ints
    bag_index: Ints  # within its table
    bag_tile: Ints  # which adds it up
    bag_size: Ints

    row_table: Ints
    row_id: Ints
    row_uses: Ints

    bag: Ints  # of each entry, as are the next two
    row: Ints
    sender: Ints  # the core of its bag
    by_row: Sorted


def shard(job: Job, cores: int, tiles: int) -> Batch:
    lookups = job.lookups
    counts = np.array([lookup.output_shape[0] for lookup in lookups])
    bag_table = np.repeat(np.arange(len(lookups)), counts)
    bag_index = np.concatenate([np.arange(count) for count in counts])
    bag_size = np.concatenate([np.diff(lookup.offsets) for lookup in lookups])
    bag_core = bag_index * cores // counts[bag_table]
    bag_tile = bag_core * tiles + places_among_equals(bag_core) % tiles
    bag = np.repeat(np.arange(len(bag_size)), bag_size)

    heights = np.array([lookup.table.shape[0] for lookup in lookups])
    bases = np.cumsum(heights) - heights
    keys = np.concatenate([lookup.ids + base for lookup, base in zip(lookups, bases, strict=True)])
    by_row = stable_order(keys)
    keys, sorted_bag = keys[by_row], bag[by_row]
    is_first = run_starts(keys)
    row, sorted_row = np.empty_like(by_row), np.cumsum(is_first) - 1
    row[by_row] = sorted_row
    distinct = keys[is_first]
    row_table = np.searchsorted(bases, distinct, "right") - 1
    row_id = distinct - bases[row_table]

    if job.options.sharding == "replicated":
        owner_tile = bag_tile[sorted_bag]
    else:
        owners = _owners(job.options.sharding, row_id, heights[row_table], cores, tiles)
        owner_tile = owners[sorted_row]
    bags = bag_table, bag_index, bag_tile, bag_size
    rows = row_table, row_id, np.bincount(sorted_row)
    by_rows = Sorted(by_row, sorted_row, sorted_bag, bag_core[sorted_bag], owner_tile)
    return Batch(cores, tiles, *bags, *rows, bag, row, bag_core[bag], by_rows)


def _owners(sharding: str, ids: Ints, heights: Ints, cores: int, tiles: int) -> Ints:
    if sharding == "block":
        core = ids // -(-heights // cores)
    else:
        core = (scrambled(ids) if sharding == "hash" else ids) % cores
    # How tiles share a core's rows is unpublished. A hash invents no hot spot of its own.
    owners: Ints = core * tiles + scrambled(ids, salt=3) % tiles
    return owners


def scrambled(numbers: Ints, salt: int = 0) -> Ints:
    """A 32-bit hash of each number, from the mixing function of SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return (bits >> np.uint64(32)).view(np.int64)


def stable_order(keys: Ints) -> Ints:
    """A stable argsort of keys that are not negative."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    # NumPy sorts plain numbers several times faster than it sorts indices.
    packed: Ints = keys << bits | np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def run_starts(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each value differs from the one before it."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def places_among_equals(keys: Ints) -> Ints:
    """For each key, how many equal ones come before it."""
    order, counts = stable_order(keys), np.bincount(keys)
    places = np.empty_like(order)
    places[order] = np.arange(len(keys)) - np.repeat(np.cumsum(counts) - counts, counts)
    return places
