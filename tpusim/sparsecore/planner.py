"""Plans a job as phases of tasks. The plan depends on the ids alone, not on the tables' values."""

from dataclasses import dataclass

import numpy as np

from tpusim.chips import Chip
from tpusim.errors import Error, format_bytes
from tpusim.host import require_memory
from tpusim.sparsecore import tasks, waves
from tpusim.sparsecore.job import Job
from tpusim.sparsecore.sharding import Split, concatenate, first_bag, shard, split
from tpusim.sparsecore.task_scheduler import BLOCK_IDS, NO_ROWS, Rows, Scheduler
from tpusim.sparsecore.tasks import GRANULE_BYTES, NOTHING, Ints, Schedule, array_of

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
    return _Planner(job, chip, cores).plan()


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
    """Phase 0 sorts. `_look_up` and `_update` add the rest, and give their kinds."""

    def __init__(self, job: Job, chip: Chip, cores: int) -> None:
        self.job, self.scheduler = job, Scheduler(job, chip, cores)
        self.batch = shard(job, cores, chip.sparse_tiles)
        self.split = split(job, self.batch)
        self.gains = concatenate([lookup.gains() for lookup in job.lookups])
        spmem = self.scheduler.arrays[array_of(np.arange(len(job.work)), tasks.SPMEM)]
        self.table_granules = spmem["moved_bytes"] // GRANULE_BYTES  # of one row
        self.granules = chip.spmem_bytes * chip.sparse_tiles // GRANULE_BYTES
        self.hot_hits, self.hot_rows, self.hot_granules = 0, np.empty((0, 3), np.int64), 0

    def plan(self) -> Plan:
        self._sort()
        kinds = self._update() if self.job.updates else self._look_up()
        schedule, batch = self.scheduler.finish(["sort", *kinds]), self.batch
        ids_per_tile = np.bincount(batch.by_row.owner_tile, minlength=batch.cores * batch.tiles)
        return Plan(schedule, self.split, ids_per_tile, self.hot_hits, self.hot_rows, self.granules)

    def _sort(self) -> None:
        """Each core's tiles take the blocks of its ids in turn."""
        cores, tiles, tables = self.batch.cores, self.batch.tiles, len(self.job.work)
        edges = [
            x.offsets[first_bag(np.arange(cores + 1), cores, len(x.offsets) - 1)]
            for x in self.job.lookups
        ]
        ids = np.diff(edges).T.ravel()
        core, table = np.divmod(np.repeat(np.arange(len(ids)), -(-ids // BLOCK_IDS)), tables)
        block = np.arange(len(core))
        tile = core * tiles + (block - np.searchsorted(core, core)) % tiles
        self.scheduler.add(tasks.SORT, 0, tile, Rows(array_of(table, tasks.IDS), block))

    def _look_up(self) -> list[str]:
        """In each wave, owners gather rows into the senders' SPMEM, and the senders add them."""
        bags, stride = self.batch.bags, self.split.minibatches + 1
        ids = concatenate([lookup.ids for lookup in self.job.lookups])
        places = waves.Place.zeros(len(ids))
        places["granule"] = -1
        self._keep_hot_rows(places)
        if self.job.options.sharding != "replicated":
            self._gather(places, stride)
        spmem = places, stride, self.granules
        self.scheduler.add_from(waves.append_adds, bags, ids, self.gains, *spmem)
        empty = np.flatnonzero(bags.size == 0)
        target = Rows(array_of(bags.table[empty], tasks.OUTPUT), bags.number[empty])
        self.scheduler.add(tasks.ZERO, stride, bags.tile[empty], NO_ROWS, target)
        return (["gather"] * (stride - 1) + ["combine"]) * (int(places["wave"].max(initial=0)) + 1)

    def _update(self) -> list[str]:
        """Each owner adds up a row's gradients, and then rewrites the row."""
        batch, updates = self.batch, self.job.updates
        gradients = self._spread()
        is_adagrad = np.array([update.optimizer == "adagrad" for update in updates])
        rates = np.array([update.learning_rate for update in updates], np.float32)
        # A row's tasks: an add for each of its entries, a scale under Adagrad, and a step.
        counts = batch.rows.uses + is_adagrad[batch.rows.table] + 1
        row, ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts)
        table, op = batch.rows.table[row], np.full(len(row), tasks.ADD)
        op[ends[is_adagrad[batch.rows.table]] - 2], op[ends - 1] = tasks.SCALE, tasks.STEP
        adds, bags = op == tasks.ADD, batch.by_row.bag
        array = array_of(table, np.where(op == tasks.SCALE, tasks.ACCUMULATOR, tasks.TABLE))
        target = Rows(np.where(adds, NOTHING, array), batch.rows.id[row])
        source, gain = Rows(array, batch.rows.id[row]), rates[table]
        source.array[adds], source.row[adds] = gradients.array[bags], gradients.row[bags]
        gain[adds] = self.gains[batch.by_row.entry]
        row_tile = np.empty_like(batch.rows.table)
        row_tile[batch.by_row.row] = batch.by_row.owner_tile
        phase = 2 + self.split.row_minibatch[row]
        self.scheduler.add(op, phase, row_tile[row], source, target, gain)
        return ["spread"] + ["update"] * self.split.minibatches

    def _keep_hot_rows(self, places: waves.Places) -> None:
        """Put the most used rows at the start of every SPMEM, and tell their entries where."""
        batch, wanted = self.batch, self.job.options.hot_rows
        widest = int(self.table_granules.max())
        spmem = f"a SparseCore's SPMEM ({format_bytes(self.granules * GRANULE_BYTES)})"
        if widest > self.granules:
            raise Error(f"a row does not fit in {spmem}; narrow the table, or raise spmem_bytes")
        if not wanted:
            return
        hot = np.argsort(-batch.rows.uses, kind="stable")[:wanted]
        sizes = self.table_granules[batch.rows.table[hot]]
        ends = np.cumsum(sizes)
        if (most := np.count_nonzero(ends + widest <= self.granules)) < len(hot):
            raise Error(f"{wanted} hot rows overfill {spmem}; set hot_rows to at most {most}")
        granule = np.full(len(batch.rows.id), -1)
        granule[hot] = ends - sizes
        places["granule"][batch.by_row.entry] = granule[batch.by_row.row]
        self.hot_rows = np.stack([batch.rows.table[hot], batch.rows.id[hot], granule[hot]], axis=1)
        self.hot_hits, self.hot_granules = int(batch.rows.uses[hot].sum()), int(sizes.sum())

    def _gather(self, places: waves.Places, stride: int) -> None:
        """Bring every entry's row to its sender, and note when and where in `places`."""
        batch, by_row = self.batch, self.batch.by_row
        firsts, is_new = np.arange(len(places), dtype=np.int32), np.zeros(len(places), bool)
        if self.job.options.deduplicate:
            waves.find_firsts(by_row, firsts)
        room = self.hot_granules, self.granules
        state = waves.Place.empty(len(places)), np.zeros((batch.cores, 2), np.int64)
        waves.fill_waves(batch.bags, self.table_granules, room, firsts, *state, places, is_new)
        new, spare = firsts, state[0]  # reused, since fresh memory is slow to fault in
        count = waves.list_new(by_row.entry, is_new, places, new, spare)
        copies = batch.rows, by_row, new[:count], spare, self.split.row_minibatch
        self.scheduler.add_from(waves.append_copies, *copies, stride, self.granules)

    def _spread(self) -> Rows:
        """Copy the bags' gradients to SPMEM, as far as they fit. Gives where each is then."""
        bags, core = self.batch.bags, self.batch.bags.core.astype(np.int64)
        sizes = np.where(bags.size > 0, self.table_granules[bags.table], 0)
        ends = np.empty_like(sizes)
        for each in range(self.batch.cores):
            ends[core == each] = np.cumsum(sizes[core == each])
        fits = np.flatnonzero((ends <= self.granules) & (sizes > 0))
        found = Rows(array_of(bags.table, tasks.GRADIENTS), bags.number.astype(np.int64))
        source = Rows(found.array[fits], found.row[fits])
        place = core[fits] * self.granules + (ends - sizes)[fits]
        target = Rows(array_of(bags.table[fits], tasks.SPMEM), place)
        self.scheduler.add(tasks.COPY, 1, bags.tile[fits], source, target)
        found.array[fits], found.row[fits] = target
        return found
