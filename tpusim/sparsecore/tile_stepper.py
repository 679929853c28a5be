"""Drives the stepped machine, and gives a debugger views of its tiles and channels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.host import require_memory
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore import stepped_machine as stepped
from tpusim.sparsecore import tasks
from tpusim.sparsecore.checks import checked_count
from tpusim.sparsecore.fast_values import blank_output
from tpusim.sparsecore.hbm_contention import busy_intervals
from tpusim.sparsecore.job import Job
from tpusim.sparsecore.job_record import Outcome, make_record
from tpusim.sparsecore.planner import make_plan
from tpusim.sparsecore.tasks import FETCH, FLUSH, GRANULE_BYTES, NOTHING, Counters, array_of

_SLOT_CYCLES_AT_ONCE = 1 << 25  # between returns to Python, where Ctrl-C can interrupt


@dataclass(frozen=True, eq=False)
class Request:
    """A fetch or a flush in flight."""

    op: str  # of its task
    array: str  # ids, table, output, gradients, accumulator or spmem; "none" for an empty bag
    table: int
    row: int  # in SPMEM, the granule, counted through all the cores
    channel: int | None  # counted through all the pipes
    state: str  # travelling, queued or arrived
    cycles_left: int  # of travel, or of the channel's time
    values: NDArray[np.float32] | None  # while the tile holds the row


@dataclass(frozen=True, eq=False)
class Tile:
    tasks_done: int  # in this phase
    tasks: int
    fetches: tuple[Request, ...]  # oldest first, which is the next through the SIMD unit
    simd_cycles_left: int  # 0 between tasks
    flushes: tuple[Request, ...]
    sum: NDArray[np.float32] | None  # the running sum, as wide as the widest table


class Stepper:
    """A job on the stepped machine, at cycle 0. `load` is as for `run`."""

    def __init__(self, job: Job, chip: Chip, load: ArrayLike | None) -> None:
        self.job, self.chip = job, chip
        self._plan = make_plan(job, self.chip)
        self.hardware = self._plan.schedule.hardware
        self._load = busy_intervals(load, self.chip, self.hardware.pipes)
        self._restart()

    @property
    def cycle(self) -> int:
        return int(self._machine.control["cycle"][0])

    @property
    def done(self) -> bool:
        return self._phase == len(self._plan.schedule.phases)

    @property
    def phase(self) -> str | None:
        """sort, gather, combine, spread or update; None at the end."""
        return None if self.done else self._plan.schedule.phases[self._phase]

    @property
    def queue_lengths(self) -> NDArray[np.int64]:
        """[pipe, channel]: the requests that each channel is serving or has waiting."""
        lengths: NDArray[np.int64] = self._machine.channels["tail"] - self._machine.channels["head"]
        return lengths.reshape(self.hardware.pipes, -1)

    def step(self, cycles: int = 1) -> None:
        """Go on by that many cycles, or to the end."""
        end = self.cycle + checked_count(cycles, "cycles", 0)
        at_once = max(_SLOT_CYCLES_AT_ONCE // self._machine.slots.size, 1)
        while self.cycle < end and not self.done:
            stepped.tick(self._machine, min(end - self.cycle, at_once))

    def seek(self, cycle: int) -> None:
        """Go to a cycle. Going back steps again from the start."""
        if checked_count(cycle, "cycle", 0) < self.cycle:
            self._restart()
        self.step(cycle - self.cycle)

    def finish(self) -> Outcome:
        """Step to the end."""
        self.step(1 << 62)
        counters = Counters(self.cycle, self._machine.state_cycles, self._machine.served_cycles)
        record = make_record(self.job, self.chip, self._plan, self._load, counters)
        return Outcome(tuple(self._outputs) if self.job.has_values else None, record)

    def tile(self, core: int, tile: int) -> Tile:
        cores, tiles, depth = self.hardware[:3]
        if checked_count(core, "core", 0) >= cores or checked_count(tile, "tile", 0) >= tiles:
            raise Error(
                f"there is no tile {tile} of SparseCore {core}; "
                f"choose a core from 0 to {cores - 1} and a tile from 0 to {tiles - 1}"
            )
        machine, number = self._machine, core * tiles + tile
        state = machine.tiles[number]
        fetches, flushes = (
            tuple(
                self._request(number, side, request)
                for request in (oldest + np.arange(depth)) % depth
                if machine.slots["state"][number, side, request] != stepped.FREE
            )
            for side, oldest in ((FETCH, state["worked"]), (FLUSH, state["flushed"]))
        )
        count = 0 if self.done else int(np.diff(machine.edges[self._phase])[number])
        total = machine.sums[number].copy() if self.job.has_values else None
        left = int(state["simd_cycles_left"])
        return Tile(int(state["worked"]), count, fetches, left, flushes, total)

    @property
    def _phase(self) -> int:
        return int(self._machine.control["phase"][0])

    def _request(self, number: int, side: int, request: int) -> Request:
        machine = self._machine
        slot = machine.slots[number, side, request]
        state, index, cycles_left = int(slot["state"]), slot["task"], int(slot["cycles_left"])
        task = machine.tasks[index]
        array, channel = int(task["array"][side]), int(task["channel"][side])
        table, role = tasks.role_of(array or int(task["array"][FLUSH]))
        width = machine.arrays["width"][array] if self.job.has_values else 0
        is_held = width and (side == FLUSH or state == stepped.ARRIVED)
        row = machine.words[number, side, request, :width].view(np.float32)
        return Request(
            op=tasks.OPS[task["op"]],
            array="none" if array == NOTHING else tasks.ROLES[role],
            table=table,
            row=int(task["row"][side]),
            channel=None if channel < 0 else channel,
            state=stepped.SLOT_STATES[state],
            cycles_left=cycles_left,
            values=row.copy() if is_held else None,
        )

    def _restart(self) -> None:
        schedule, hardware = self._plan.schedule, self.hardware
        self._outputs: list[HostArray] = []
        self._memory = self._fill_memory() if self.job.has_values else {}
        addresses = np.zeros(len(schedule.arrays), np.int64)
        for array, data in self._memory.items():
            addresses[array] = data.ctypes.data
        width = int(schedule.arrays["width"].max()) if self._memory else 0
        slots = stepped.Slot.zeros((hardware.cores * hardware.tiles, 2, hardware.requests))
        require_memory(4 * slots.size * width, "the rows in flight")
        channels = stepped.Channel.zeros(hardware.pipes * hardware.channels)
        channels["interval"] = np.repeat(self._load.firsts, hardware.channels)
        self._machine = stepped.Machine(
            hardware,
            schedule.tasks,
            schedule.edges,
            schedule.arrays,
            addresses,
            self._load.intervals,
            stepped.Control.zeros(1),
            stepped.TileState.zeros(len(slots)),
            slots,
            np.zeros((*slots.shape, width), np.int32),
            np.zeros((len(slots), width), np.float32),
            channels,
            np.zeros((len(channels), slots.size, 3), np.int16),
            *tasks.zero_counters(schedule),
        )

    def _fill_memory(self) -> dict[int, HostArray]:
        """The data of each array, with the hot rows already in every SPMEM."""
        shape = self.hardware.cores, self._plan.spmem_granules * GRANULE_BYTES
        require_memory(shape[0] * shape[1], "SPMEM")
        spmem, memory = np.zeros(shape, np.uint8), dict[int, HostArray]()
        for table, lookup in enumerate(self.job.lookups):
            if self.job.updates:
                update = self.job.updates[table]
                roles = dict(zip((tasks.TABLE, tasks.ACCUMULATOR), update.state(), strict=False))
                self._outputs += roles.values()
                roles[tasks.GRADIENTS] = np.asarray(update.gradients)
            else:
                self._outputs.append(blank_output(lookup))
                roles = {tasks.TABLE: np.asarray(lookup.table), tasks.OUTPUT: self._outputs[-1]}
            roles[tasks.SPMEM] = spmem
            memory |= {array_of(table, role): data for role, data in roles.items()}
        for table, row, granule in self._plan.hot_rows.tolist():
            data = memory[array_of(table, tasks.TABLE)][row].view(np.uint8)
            spmem[:, granule * GRANULE_BYTES :][:, : len(data)] = data
        return memory
