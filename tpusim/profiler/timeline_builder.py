"""Builds the `Timeline` of a whole run from its kernels' event logs and its SparseCore jobs."""

import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.event_log import BASIC_BLOCK, DMA, STALL, Event, Events
from tpusim.engines.kernel_record import Record
from tpusim.engines.replay import Replay
from tpusim.ir import Source, ops
from tpusim.memory.layout import TILE_BYTES
from tpusim.profiler.activity import Activity
from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.dma_tracks import BETWEEN_CHIPS, copy_name, is_between_chips, queue_tracks
from tpusim.profiler.timeline import Prefetch, Slice, Stage, Timeline, Track
from tpusim.profiler.whole_tracks import collective_tracks, with_tracks, within
from tpusim.sparsecore import Record as SparseRecord

_MAX_BINS = 2000
_MAX_BURSTS = 64  # for one unit in one basic block
_BATCH_EVENTS = 1 << 15
_LONGEST_TEXT = 160
_KEPT = ("kind", "core", "start", "end", "what", "remaining", "pipe", "bytes")
_PREFETCHES = Track("DMA queues", "Prefetch", "memory")

Runs = Sequence[tuple[Replay, Record]]  # one for each kernel
Jobs = Sequence[tuple[int, SparseRecord]]  # the SparseCores', each with its start
Ints = NDArray[np.int64]
Bins = dict[Track | str, NDArray[np.float64]]  # a total for each bin; "hbm" and "in_flight" too


def make_timeline(
    runs: Runs,
    starts: Sequence[int],
    jobs: Jobs,
    prefetches: Sequence[Prefetch],
    max_slices: int,
    collectives: Sequence[CollectiveRun] = (),
) -> Timeline:
    """It has at most `max_slices` slices, and as many bins over all its tracks."""
    cycles = max([starts[-1] + runs[-1][1].cycles, *(start + job.cycles for start, job in jobs)])
    cycles = max([cycles, *(collective.end for collective in collectives)])
    exchanges = collective_tracks(collectives, max_slices // 4)
    max_slices -= sum(map(len, exchanges.values()))
    chip, cores = runs[0][0].program.chip, max(len(replay.spans) for replay, _ in runs)
    max_tracks = cores * (chip.mxus + 9) + 3
    max_tracks += max((record.ids_per_tile.size for _, record in jobs), default=0)
    bins = max(min(_MAX_BINS, max_slices // max_tracks), 1)
    edges = np.append(np.arange(0, cycles, -(-cycles // bins)), cycles)
    sums: Bins = defaultdict(lambda: np.zeros(len(edges) - 1))
    slices: dict[Track, list[Slice]] = defaultdict(list)
    stages: list[Stage] = []
    budget = max_slices // (len(runs) + len(jobs)) - bool(prefetches)
    for start, (replay, record) in zip(starts, runs, strict=True):
        stages.append(_EventReader(replay, record, start, edges, sums, budget).read(slices))
    if remote := slices.get(BETWEEN_CHIPS):
        slices[BETWEEN_CHIPS] = within(remote, len(remote))
    for track, found in _sparsecore_slices(jobs, budget, stages, cycles, collectives):
        slices[track].append(found)
        sums[track] += np.diff(np.clip(edges, found.start, found.end))
    # Prefetches take the bandwidth that the kernels' own DMAs leave.
    spare = np.maximum(chip.hbm_bandwidth / chip.clock_hz - sums["hbm"] / np.diff(edges), 1e-9)
    for found in _prefetch_slices(prefetches):
        overlap = np.diff(np.clip(edges, found.start, found.end))
        slices[_PREFETCHES].append(found)
        sums[_PREFETCHES] += overlap * found.busy
        gaps = overlap * spare
        sums["hbm"] += found.size_bytes * gaps / gaps.sum()
    for start, job in jobs:
        rate = (job.traffic["hbm_read"] + job.traffic["hbm_write"]) / max(job.cycles, 1)
        sums["hbm"] += rate * np.diff(np.clip(edges, start, start + job.cycles))
    for x in (x for x in collectives if x.start < x.end):
        sums["hbm"] += x.hbm_bytes / (x.end - x.start) * np.diff(np.clip(edges, x.start, x.end))

    tracks = [track for track in sums if isinstance(track, Track)]
    tracks.sort(key=lambda t: (len(t.group), t.group, t.kind == "communication"))
    busy = {track: np.clip(sums[track] / np.diff(edges), 0, 1) for track in tracks}
    in_flight = np.maximum(sums["in_flight"], 0) / np.diff(edges)
    ordered = {track: slices[track] for track in tracks}
    timeline = Timeline(edges, busy, ordered, stages, np.maximum(sums["hbm"], 0), in_flight)
    return with_tracks(timeline, exchanges)


def _prefetch_slices(prefetches: Sequence[Prefetch]) -> Iterator[Slice]:
    """One behind each kernel, which is busy in that kernel's pauses."""
    for (start, end), group in groupby(prefetches, key=lambda x: (x.start, x.end)):
        readers, _, _, sizes, cycles = zip(*group, strict=True)
        name = f"for {', '.join(dict.fromkeys(readers))}"
        yield Slice(start, end, name, busy=sum(cycles) / (end - start), size_bytes=sum(sizes))


def _is_hbm(key: Track | str) -> bool:
    return isinstance(key, Track) and key.name.startswith("HBM")


def _sparsecore_slices(
    jobs: Jobs, budget: int, stages: list[Stage], cycles: int, collectives: Sequence[CollectiveRun]
) -> Iterator[tuple[Track, Slice]]:
    """Each tile's work, and the TensorCores' waits for it."""
    for start, record in jobs:
        for core, tile, first, end, phase in sorted(record.intervals(max(budget, 1))):
            track = Track(f"SparseCore {core}", f"Tile {tile}", "memory")
            yield track, Slice(start + first, start + end, phase)
    updates = {start + record.cycles for start, record in jobs if "update" in record.phase_cycles}
    track = Track("Core 0", "SparseCore waits", "communication")
    for start, end in lookup_waits([(x.start, x.end) for x in stages], collectives, cycles):
        yield track, Slice(start, end, f"wait for {'an update' if end in updates else 'a lookup'}")


def lookup_waits(
    kernels: Sequence[tuple[int, int]], collectives: Sequence[CollectiveRun], cycles: int
) -> Iterator[tuple[int, int]]:
    """The spans in which the TensorCores neither run a kernel nor wait for a collective."""
    stalls = [(x.end - x.stall_cycles, x.end) for x in collectives if x.stall_cycles]
    spans = [(0, 0), *sorted([*kernels, *stalls]), (cycles, cycles)]
    return ((end, start) for (_, end), (start, _) in pairwise(spans) if end < start)


class _EventReader:
    """Adds one kernel's log to the bins as it streams by, and keeps its start for the slices."""

    def __init__(
        self, replay: Replay, record: Record, start: int, edges: Ints, sums: Bins, budget: int
    ) -> None:
        self.replay, self.record, self.start, self.sums = replay, record, start, sums
        self.program, self.edges = replay.program, edges - start
        self.activity, self.queues = Activity(self.program), queue_tracks(replay)
        self.signalled = np.array([isinstance(op, ops.Wait) for op in self.program.symbols.ops])
        self.is_remote = np.array(list(map(is_between_chips, self.program.symbols.ops)))
        self.last_done: dict[int, int] = defaultdict(int)  # by pipe

        # Basic blocks are sliced finely only if half of the budget then covers the whole kernel.
        runs = record.basic_block_runs.sum(axis=0)
        coarsest = int(runs @ np.count_nonzero(self.activity.totals, axis=1))
        most = int(np.clip(budget // max(2 * coarsest, 1), 1, _MAX_BURSTS))
        self.bursts = [self.activity.bursts(block, most) for block in range(len(runs))]
        self.costs = np.array(list(map(len, self.bursts)))
        self.costs[self.program.cfg.loop_headers[0]] += 1  # for the grid step
        self.budget, self.until = budget - 2 * len(replay.spans), record.cycles
        self.kept: list[tuple[int, ...]] = []

    def read(self, slices: dict[Track, list[Slice]]) -> Stage:
        for core in range(len(self.replay.spans)):
            for track in (self._steps(core), *self._units(core), self._stalls(core, False)):
                self.sums[track] += 0  # a unit that does nothing still has its track
        batch = bytearray()  # in lockstep, batches are too small to be worth a pass each

        def sink(events: Events) -> None:
            batch.extend(events.tobytes())
            if len(batch) >= _BATCH_EVENTS * Event.dtype.itemsize:
                self._add(Event.view(np.frombuffer(bytes(batch), np.uint8)))
                batch.clear()

        self.replay.play(sink)
        self._add(Event.view(np.frombuffer(bytes(batch), np.uint8)))
        for track, found in self._slices():
            if found.start < self.until:
                end = self.start + min(found.end, self.until)
                slices[track].append(found._replace(start=self.start + found.start, end=end))
        vmem, start = self.program.symbols.vmem, self.start
        buffers = tuple((name, what, tiles * TILE_BYTES) for name, what, tiles in vmem.buffers)
        name, end = self.program.kernel.name, start + self.record.cycles
        return Stage(name, start, start + self.until, end, buffers)

    def _steps(self, core: int) -> Track:
        return Track(f"Core {core}", "Grid steps", "step")

    def _units(self, core: int) -> list[Track]:
        return [Track(f"Core {core}", *unit) for unit in self.activity.units.items()]

    def _stalls(self, core: int, signalled: bool) -> Track:
        kind = ("Signal waits", "communication") if signalled else ("Stalls", "idle")
        return Track(f"Core {core}", *kind)

    def _add(self, events: Events) -> None:
        kinds, heads = events["kind"], events["start"].copy()
        for core in range(len(self.replay.spans)):
            mine = events["core"] == core
            self._add_basic_blocks(core, events[mine & (kinds == BASIC_BLOCK)])
            stalls = events[mine & (kinds == STALL)]
            for signalled in np.unique(self.signalled[stalls["what"]]):
                some = stalls[self.signalled[stalls["what"]] == signalled]
                self._add_intervals(self._stalls(core, signalled), some["start"], some["end"], 1)

        is_queued = kinds == DMA
        is_queued[is_queued] = ~self.is_remote[events["what"][is_queued]]
        self._add_remote(events[(kinds == DMA) & ~is_queued & (events["bytes"] > 0)])
        for pipe in np.unique(events["pipe"][is_queued]).tolist():
            # A queue's DMAs finish in order, so each is at its head once the one before is done.
            places = np.flatnonzero(is_queued & (events["pipe"] == pipe))
            starts, ends, sizes = (events[field][places] for field in ("start", "end", "bytes"))
            heads[places] = head = np.maximum(starts, np.append(self.last_done[pipe], ends[:-1]))
            self.last_done[pipe] = ends[-1]
            self._add_intervals(self.queues[pipe], head, ends, 1)
            self._add_intervals("in_flight", starts, ends, sizes)
            if _is_hbm(self.queues[pipe]):
                head = np.minimum(head, ends - 1)
                self._add_intervals("hbm", head, ends, sizes / (ends - head))

        is_block = kinds == BASIC_BLOCK
        costs = np.where(is_block, self.costs[np.where(is_block, events["what"], 0)], 1)
        count = int(np.searchsorted(np.cumsum(costs), self.budget, "right"))
        self.budget -= int(costs.sum())
        self.until = int(events["start"][count:].min(initial=self.until))
        fields = (events[field][:count] for field in _KEPT)
        self.kept += zip(*(column.tolist() for column in (*fields, heads[:count])), strict=True)

    def _add_remote(self, dmas: Events) -> None:
        if not len(dmas):
            return
        starts, ends, sizes = (dmas[field] for field in ("start", "end", "bytes"))
        ends = np.maximum(ends, starts + 1)  # it may have come before this chip started
        in_hbm = np.array([_is_hbm(self.queues[pipe]) for pipe in dmas["pipe"].tolist()])
        self._add_intervals(BETWEEN_CHIPS, starts, ends, 1)
        self._add_intervals("in_flight", starts, ends, sizes)
        self._add_intervals("hbm", starts, ends, in_hbm * sizes / (ends - starts))

    def _add_basic_blocks(self, core: int, basic_blocks: Events) -> None:
        if not len(basic_blocks):
            return
        activity = self.activity
        starts, ends, what = (basic_blocks[field] for field in ("start", "end", "what"))
        self._add_intervals(self._steps(core), starts[:1], ends[-1:], 1)
        edges = np.clip(self.edges, starts[0], ends[-1])
        at = np.searchsorted(starts, edges, "right") - 1  # the basic block that each edge falls in
        length, offset = activity.lengths[what[at]], activity.offsets[what[at]]
        # A stall holds its basic block just before the last cycle.
        into = np.where(edges < ends[at], np.minimum(edges - starts[at], length - 1), length)
        through = np.cumsum(activity.totals[what], axis=0)[at]
        busy = through - (activity.before[offset + length] - activity.before[offset + into])
        for track, column in zip(self._units(core), np.diff(busy, axis=0).T, strict=True):
            self.sums[track] += column

    def _add_intervals(
        self, key: Track | str, starts: Ints, ends: Ints, weights: float | NDArray[np.number]
    ) -> None:
        """Add each interval's weight to the bins, once for each of its cycles."""
        times = np.concatenate([starts, ends])
        order, weights = np.argsort(times, kind="stable"), np.broadcast_to(weights, len(starts))
        levels = np.cumsum(np.concatenate([weights, -weights])[order], dtype=float)
        areas = np.append(0, np.cumsum(levels[:-1] * np.diff(times[order])))
        self.sums[key] += np.diff(np.interp(self.edges, times[order], areas))

    def _slices(self) -> Iterator[tuple[Track, Slice]]:
        kernel, body, spans = self.program.kernel, self.program.symbols.ops, self.replay.spans
        units = [self._units(core) for core in range(len(spans))]
        location, title, steps = cache(_location), cache(_title), defaultdict(list)

        @cache
        def indices(core: int, remaining: int) -> tuple[int, ...] | None:
            return spans[core].indices(kernel, spans[core].steps - remaining) if remaining else None

        for kind, core, start, end, what, remaining, pipe, size_bytes, head in self.kept:
            is_remote = kind == DMA and self.is_remote[what]  # its step may be another chip's
            step = None if is_remote else indices(core, remaining)
            if kind == BASIC_BLOCK:
                steps[core].append((step, start, end))
                length = int(self.activity.lengths[what])
                for unit, low, high, busy, op in self.bursts[what]:
                    # What is in a basic block's last cycle comes after its stall.
                    first = end - 1 if low == length - 1 else start + low
                    last = end if high == length else start + high
                    source = body[op].source or kernel.source
                    is_scalar = units[core][unit].name == "Scalar"
                    name, share = title(source, body[op].opcode, is_scalar), busy / (last - first)
                    yield units[core][unit], Slice(first, last, name, location(source), step, share)
            elif kind == STALL:
                name = f"wait for {body[what].windows[0].buffer.name}"
                track = self._stalls(core, bool(self.signalled[what]))
                yield track, Slice(start, end, name, location(body[what].source), step)
            elif size_bytes or not is_remote:
                name, line = copy_name(body[what], self.program.symbols), body[what].source
                dma = Slice(head, end, name, location(line), step, 1, size_bytes, head - start)
                yield BETWEEN_CHIPS if is_remote else self.queues[pipe], dma

        for core, basic_blocks in steps.items():
            for step, group in groupby(basic_blocks, key=lambda basic_block: basic_block[0]):
                run = list(group)
                name = "finish" if step is None else f"step {list(step)}" if step else "step"
                found = Slice(run[0][1], run[-1][2], name, location(kernel.source), step)
                yield self._steps(core), found


def _title(source: Source | None, op_name: str, is_scalar: bool) -> str:
    """Most scalar work is the pipeline's, which no line of the kernel describes."""
    text = "control" if is_scalar else line_text(source) or op_name
    return f"[{source.scope}] {text}" if source and source.scope else text


def _location(source: Source | None) -> str:
    return f"{source}: {line_text(source)}".removesuffix(": ") if source else ""


def line_text(source: Source | None) -> str:
    return linecache.getline(source.path, source.line).strip()[:_LONGEST_TEXT] if source else ""
