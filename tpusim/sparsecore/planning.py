"""Plans a job as phases of tasks. The ids decide it all, so it needs no table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.errors import Error, format_bytes
from tpusim.host import require_memory
from tpusim.jit import jit
from tpusim.sparsecore import tasks
from tpusim.sparsecore.job import Job
from tpusim.sparsecore.limits import Split, split
from tpusim.sparsecore.scheduling import BLOCK_IDS, NO_ROWS, Rows, Scheduler
from tpusim.sparsecore.sharding import Batch, Ints, places_among_equals, run_starts, shard
from tpusim.sparsecore.tasks import GRANULE_BYTES, NOTHING, Schedule, array_of

_PLANNING_BYTES_PER_ID = 400


@dataclass(frozen=True, eq=False)
class Plan:
    schedule: Schedule
    split: Split
    ids_per_tile: Ints  # whose rows the tile owns
    hot_hits: int
    hot_rows: Ints  # [row, 3]: its table, its id, and its granule in each core's SPMEM
    spmem_granules: int  # of a core. The cores' SPMEMs are numbered one after another


def make_plan(job: Job, chip: Chip) -> Plan:
    cores = _cores(job, chip)
    size = sum(len(lookup.ids) + len(lookup.offsets) for lookup in job.lookups)
    require_memory(size * _PLANNING_BYTES_PER_ID, f"planning {size:,} ids and bags")
    planner = _Planner(job, chip, cores)
    planner.sort()
    kinds = planner.update() if job.updates else planner.look_up()
    ids_per_tile = np.bincount(planner.batch.by_row.owner_tile, minlength=cores * chip.sparse_tiles)
    return Plan(
        planner.scheduler.finish(["sort", *kinds]),
        planner.split,
        ids_per_tile,
        planner.hot_hits,
        planner.hot_rows,
        planner.granules,
    )


def _cores(job: Job, chip: Chip) -> int:
    if not chip.sparse_cores:
        raise Error(
            f"{chip.name} has no SparseCore; choose a chip that has, such as v5p, "
            "or give it some with sparse_cores"
        )
    cores = job.options.sparse_cores or chip.sparse_cores
    if cores > chip.sparse_cores:
        raise Error(f"sparse_cores is {cores}, and {chip.name} has {chip.sparse_cores}; use fewer")
    return cores


class _Planner:
    """Phase 0 sorts. `look_up` and `update` add the rest, and give their kinds."""

    def __init__(self, job: Job, chip: Chip, cores: int) -> None:
        self.job, self.scheduler = job, Scheduler(job, chip, cores)
        self.batch: Batch = shard(job, cores, chip.sparse_tiles)
        self.split = split(job, self.batch)
        self.gains = np.concatenate([lookup.gains() for lookup in job.lookups])
        spmem = self.scheduler.arrays[array_of(np.arange(len(job.work)), tasks.SPMEM)]
        self.table_granules = spmem["moved_bytes"] // GRANULE_BYTES  # of one row
        self.granules = chip.spmem_bytes * chip.sparse_tiles // GRANULE_BYTES
        self.hot_hits, self.hot_rows, self.hot_granules = 0, np.empty((0, 3), np.int64), 0

    def sort(self) -> None:
        """Each core's tiles take the blocks of its ids in turn."""
        batch, tables = self.batch, len(self.job.work)
        cells = batch.bag_tile // batch.tiles * tables + batch.bag_table
        blocks = -(-np.bincount(cells, batch.bag_size).astype(np.int64) // BLOCK_IDS)
        core, table = np.divmod(np.repeat(np.arange(len(blocks)), blocks), tables)
        tile = core * batch.tiles + places_among_equals(core) % batch.tiles
        source = Rows(array_of(table, tasks.IDS), np.arange(len(tile)))
        self.scheduler.add(tasks.SORT, 0, tile, source)

    def look_up(self) -> list[str]:
        """In each wave, owners gather rows into the senders' SPMEM, and the senders add them."""
        batch, stride = self.batch, self.split.minibatches + 1
        table, ids = batch.row_table[batch.row], batch.row_id[batch.row]
        granule = self._keep_hot_rows()[batch.row]
        if self.job.options.sharding == "replicated":
            wave = np.zeros_like(granule)
        else:
            wave = self._gather(table, granule)
        is_near = granule >= 0
        source = Rows(
            array_of(table, np.where(is_near, tasks.SPMEM, tasks.TABLE)),
            np.where(is_near, batch.sender * self.granules + granule, ids),
        )
        is_last = np.roll(run_starts(batch.bag), -1)
        outputs = np.where(is_last, array_of(table, tasks.OUTPUT), NOTHING)
        target, tile = Rows(outputs, batch.bag_index[batch.bag]), batch.bag_tile[batch.bag]
        self.scheduler.add(tasks.ADD, (wave + 1) * stride, tile, source, target, self.gains)
        empty = np.flatnonzero(batch.bag_size == 0)
        target = Rows(array_of(batch.bag_table[empty], tasks.OUTPUT), batch.bag_index[empty])
        self.scheduler.add(tasks.ZERO, stride, batch.bag_tile[empty], NO_ROWS, target)
        return (["gather"] * (stride - 1) + ["combine"]) * (int(wave.max(initial=0)) + 1)

    def update(self) -> list[str]:
        """Each owner adds up a row's gradients, and then rewrites the row."""
        batch, updates = self.batch, self.job.updates
        gradients = self._spread()
        is_adagrad = np.array([update.optimizer == "adagrad" for update in updates])
        rates = np.array([update.learning_rate for update in updates], np.float32)
        # A row's tasks: an add for each of its entries, a scale under Adagrad, and a step.
        counts = batch.row_uses + is_adagrad[batch.row_table] + 1
        row, ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts)
        table, op = batch.row_table[row], np.full(len(row), tasks.ADD)
        op[ends[is_adagrad[batch.row_table]] - 2], op[ends - 1] = tasks.SCALE, tasks.STEP
        adds, bags = op == tasks.ADD, batch.by_row.bag
        array = array_of(table, np.where(op == tasks.SCALE, tasks.ACCUMULATOR, tasks.TABLE))
        target = Rows(np.where(adds, NOTHING, array), batch.row_id[row])
        source, gain = Rows(array, batch.row_id[row]), rates[table]
        source.array[adds], source.row[adds] = gradients.array[bags], gradients.row[bags]
        gain[adds] = self.gains[batch.by_row.entry]
        row_tile = np.empty_like(counts)
        row_tile[batch.by_row.row] = batch.by_row.owner_tile
        phase = 2 + self.split.row_minibatch[row]
        self.scheduler.add(op, phase, row_tile[row], source, target, gain)
        return ["spread"] + ["update"] * self.split.minibatches

    def _keep_hot_rows(self) -> Ints:
        """Put the most used rows at the start of every SPMEM. Gives each row's granule, or -1."""
        batch, wanted = self.batch, self.job.options.hot_rows
        granule, widest = np.full(len(batch.row_id), -1), int(self.table_granules.max())
        spmem = f"a SparseCore's SPMEM ({format_bytes(self.granules * GRANULE_BYTES)})"
        if widest > self.granules:
            raise Error(f"a row does not fit in {spmem}; narrow the table, or raise spmem_bytes")
        if not wanted:
            return granule
        hot = np.argsort(-batch.row_uses, kind="stable")[:wanted]
        sizes = self.table_granules[batch.row_table[hot]]
        ends = np.cumsum(sizes)
        if (most := np.count_nonzero(ends + widest <= self.granules)) < len(hot):
            raise Error(f"{wanted} hot rows overfill {spmem}; set hot_rows to at most {most}")
        granule[hot] = ends - sizes
        self.hot_rows = np.stack([batch.row_table[hot], batch.row_id[hot], granule[hot]], axis=1)
        self.hot_hits, self.hot_granules = int(batch.row_uses[hot].sum()), int(sizes.sum())
        return granule

    def _gather(self, table: Ints, granule: Ints) -> Ints:
        """Bring every entry's row to a `granule` of its sender. Gives the wave of each."""
        batch, by_row, sizes = self.batch, self.batch.by_row, self.table_granules[table]
        copy = np.arange(len(table))  # entries with the same number can share a copy of their row
        if self.job.options.deduplicate:
            is_first = run_starts(by_row.row) | run_starts(by_row.sender)
            copy[by_row.entry] = by_row.entry[is_first][np.cumsum(is_first) - 1]
        wave, is_new = np.empty_like(copy), np.zeros(len(table), bool)
        copies, cores = np.full((len(table), 2), -1), np.zeros((batch.cores, 2), np.int64)
        room = self.hot_granules, self.granules
        _fill_waves(batch.sender, copy, sizes, room, copies, cores, wave, granule, is_new)
        is_new = is_new[by_row.entry]
        new, row = by_row.entry[is_new], by_row.row[is_new]
        row_table = batch.row_table[row]
        source = Rows(array_of(row_table, tasks.TABLE), batch.row_id[row])
        place = by_row.sender[is_new] * self.granules + granule[new]
        target = Rows(array_of(row_table, tasks.SPMEM), place)
        phase = 1 + wave[new] * (self.split.minibatches + 1) + self.split.row_minibatch[row]
        self.scheduler.add(tasks.COPY, phase, by_row.owner_tile[is_new], source, target)
        return wave

    def _spread(self) -> Rows:
        """Copy the bags' gradients to SPMEM, as far as they fit. Gives where each is then."""
        batch = self.batch
        core = batch.bag_tile // batch.tiles
        sizes = np.where(batch.bag_size > 0, self.table_granules[batch.bag_table], 0)
        ends = np.empty_like(sizes)
        for each in range(batch.cores):
            ends[core == each] = np.cumsum(sizes[core == each])
        fits = np.flatnonzero((ends <= self.granules) & (sizes > 0))
        found = Rows(array_of(batch.bag_table, tasks.GRADIENTS), batch.bag_index.copy())
        source = Rows(found.array[fits], found.row[fits])
        place = core[fits] * self.granules + (ends - sizes)[fits]
        target = Rows(array_of(batch.bag_table[fits], tasks.SPMEM), place)
        self.scheduler.add(tasks.COPY, 1, batch.bag_tile[fits], source, target)
        found.array[fits], found.row[fits] = target
        return found


@jit
def _fill_waves(
    senders: Ints,
    copy: Ints,
    sizes: Ints,
    room: tuple[int, int],
    copies: Any,
    cores: Any,
    wave: Ints,
    granule: Ints,
    is_new: NDArray[np.bool_],
) -> None:
    """A core starts a new wave when the next row that it needs would overfill its SPMEM.

    `copies` holds the wave and granule of each copy; `cores` the wave and the granules filled.
    """
    first, end = room
    for entry, core in enumerate(senders):
        held = copies[copy[entry]]
        if granule[entry] < 0:
            if held[0] != cores[core, 0]:
                if first + cores[core, 1] + sizes[entry] > end:
                    cores[core, 0], cores[core, 1] = cores[core, 0] + 1, 0
                held[0], held[1], is_new[entry] = cores[core, 0], first + cores[core, 1], True
                cores[core, 1] += sizes[entry]
            granule[entry] = held[1]
        wave[entry] = cores[core, 0]
