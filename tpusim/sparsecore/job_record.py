"""What a job cost, as plain data. Both engines give the same record."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore import tasks
from tpusim.sparsecore.checks import checked_count
from tpusim.sparsecore.hbm_contention import BusyIntervals
from tpusim.sparsecore.job import LIMITS, Job
from tpusim.sparsecore.tasks import FETCH, FLUSH, Counters, Ints, Schedule

if TYPE_CHECKING:
    from tpusim.sparsecore.planner import Plan

CAUSES = ("sort", *tasks.STATES, "barrier")
_SATURATED = 0.75  # the share of its time from which a channel counts as the bound
_BALANCED = 2 / 3  # the share of its time that the mean tile of a balanced job is at work


class Interval(NamedTuple):
    """A tile's part in one phase, or in a few that were merged."""

    core: int
    tile: int
    start: int
    end: int
    phase: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """docs/sparsecore.md explains each field."""

    chip: str
    cycles: int
    seconds: float
    bound: str
    breakdown: dict[str, int]
    phase_cycles: dict[str, int]
    traffic: dict[str, int]
    ids: int
    rows_fetched: int
    deduplication_rate: float
    spmem_hit_rate: float
    limits_needed: dict[str, list[int]]  # for each table
    minibatches: int
    table_bytes: int
    fits_hbm: bool
    hbm_utilization: float
    imbalance: dict[str, float]
    ids_per_tile: Ints = field(repr=False)  # [core, tile], as are the next two
    rows_per_tile: Ints = field(repr=False)
    cycles_per_tile: Ints = field(repr=False)
    cycles_per_channel: Ints = field(repr=False)  # [pipe, channel]
    _phases: tuple[str, ...] = field(repr=False)
    _starts: Ints = field(repr=False)  # of each phase
    _lengths: Ints = field(repr=False)  # [phase, tile]

    def intervals(self, most: int = 20_000) -> list[Interval]:
        """When each tile was at work. Phases merge to leave `most`, or one for each tile."""
        groups = max(checked_count(most, "most", 1) // self.ids_per_tile.size, 1)
        merged, found = max(-(-len(self._phases) // groups), 1), []
        for first in range(0, len(self._phases), merged):
            group = slice(first, first + merged)
            for number, lengths in enumerate(self._lengths[group].T):
                if (busy := np.flatnonzero(lengths)).size:
                    starts = self._starts[group][busy]
                    name = " + ".join(dict.fromkeys(self._phases[first + i] for i in busy))
                    core, tile = divmod(number, self.ids_per_tile.shape[1])
                    end = int(starts[-1] + lengths[busy[-1]])
                    found.append(Interval(core, tile, int(starts[0]), end, name))
        return found

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready, without the intervals."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name[0] != "_"}
        plain = {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in values.items()}
        return {"format": 1, **plain}


class Outcome(NamedTuple):
    # Each lookup's output; or each update's table, followed by its accumulator if it has one.
    outputs: tuple[HostArray, ...] | None
    record: Record


def make_record(
    job: Job, chip: Chip, plan: "Plan", load: BusyIntervals, counters: Counters
) -> Record:
    schedule, hardware = plan.schedule, plan.schedule.hardware
    lengths = counters.state_cycles.sum(axis=2)
    spans = lengths.max(axis=1) + hardware.barrier_cycles
    phase_cycles = dict.fromkeys(schedule.phases, 0)
    for kind, span in zip(schedule.phases, spans.tolist(), strict=True):
        phase_cycles[kind] += span
    breakdown = _breakdown(schedule, counters.state_cycles)
    rows_per_tile = schedule.rows_per_tile.reshape(hardware.cores, -1)
    cycles_per_tile = lengths.sum(axis=0).reshape(hardware.cores, -1)
    served_cycles = counters.served_cycles.reshape(hardware.pipes, -1)
    cycles = max(counters.cycles, 1)
    busy = (served_cycles + load.cycles_before(counters.cycles)[:, None]) / cycles
    ids, fetched = int(plan.ids_per_tile.sum()), int(rows_per_tile.sum())
    table_bytes = _table_bytes(job, schedule)
    loads = {"core": rows_per_tile.sum(axis=1), "tile": rows_per_tile, "channel": served_cycles}
    return Record(
        chip=chip.name,
        cycles=counters.cycles,
        seconds=counters.cycles / chip.clock_hz,
        bound=_bound(breakdown, busy, cycles_per_tile.mean() / cycles),
        breakdown=breakdown,
        phase_cycles=phase_cycles,
        traffic=_traffic(schedule),
        ids=ids,
        rows_fetched=fetched,
        deduplication_rate=(ids - plan.hot_hits - fetched) / max(ids, 1),
        spmem_hit_rate=plan.hot_hits / max(ids, 1),
        limits_needed=dict(zip(LIMITS, plan.split.needed.tolist(), strict=True)),
        minibatches=plan.split.minibatches,
        table_bytes=table_bytes,
        fits_hbm=table_bytes <= chip.hbm_bytes,
        hbm_utilization=float(served_cycles.mean() / cycles),
        imbalance={name: float(x.max() / x.mean()) if x.any() else 1 for name, x in loads.items()},
        ids_per_tile=plan.ids_per_tile.reshape(hardware.cores, -1),
        rows_per_tile=rows_per_tile,
        cycles_per_tile=cycles_per_tile,
        cycles_per_channel=served_cycles,
        _phases=schedule.phases,
        _starts=np.cumsum(spans) - spans,
        _lengths=lengths,
    )


def _breakdown(schedule: Schedule, state_cycles: Ints) -> dict[str, int]:
    """The cycles of the last tile to end each phase."""
    last = state_cycles[np.arange(len(state_cycles)), state_cycles.sum(axis=2).argmax(axis=1)]
    sorts = np.array([kind == "sort" for kind in schedule.phases], bool)
    barriers = len(last) * schedule.hardware.barrier_cycles
    cycles = last[sorts].sum(), *last[~sorts].sum(axis=0), barriers
    return dict(zip(CAUSES, map(int, cycles), strict=True))


def _bound(breakdown: dict[str, int], busy: NDArray[np.floating], share_at_work: float) -> str:
    if busy.mean(axis=1).max() >= _SATURATED:
        return "hbm_bandwidth"
    if busy.max() >= _SATURATED:
        return "hot_channel"
    if 0 < share_at_work < _BALANCED:
        return "imbalance"
    waits = {"hbm_wait": "hbm_latency", "spmem_wait": "spmem_latency", "flush_wait": "flush"}
    cause = max(breakdown, key=breakdown.__getitem__)
    return waits.get(cause, cause)


def _traffic(schedule: Schedule) -> dict[str, int]:
    arrays, traffic = schedule.arrays, {}
    for side, verb in ((FETCH, "read"), (FLUSH, "write")):
        moved = schedule.uses[side] * arrays["moved_bytes"]
        in_hbm = arrays["channel_cycles"][:, side] > 0
        traffic[f"hbm_{verb}"] = int(moved[in_hbm].sum())
        traffic[f"spmem_{verb}"] = int(moved[~in_hbm].sum())
    return dict(sorted(traffic.items()))


def _table_bytes(job: Job, schedule: Schedule) -> int:
    """The tables as padded and sharded, with Adagrad's accumulators."""
    hardware, total = schedule.hardware, 0
    is_replicated = job.options.sharding == "replicated"
    for table, lookup in enumerate(job.lookups):
        rows = lookup.table.shape[0]
        rows = rows * hardware.pipes if is_replicated else rows + -rows % (8 * hardware.cores)
        has_accumulator = job.updates and job.updates[table].optimizer == "adagrad"
        for role in (tasks.TABLE, tasks.ACCUMULATOR) if has_accumulator else (tasks.TABLE,):
            total += rows * int(schedule.arrays["moved_bytes"][tasks.array_of(table, role)])
    return total
