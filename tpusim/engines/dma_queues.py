"""The chip's DMA queues, which outlive each kernel, and how a DMA takes its place in them."""

from collections.abc import Iterable

from tpusim.chips import Chip
from tpusim.engines.shared_state import Control, Pending
from tpusim.ir import Space
from tpusim.jit import inlined
from tpusim.memory.pipes import (
    CMEM_READ_ROUTE,
    HBM_ROUTE,
    LOCAL_ROUTE,
    MAX_PREFETCHED_ARRAYS,
    Pipe,
    cycles_to_move,
    make_pipes,
    share_bytes,
)
from tpusim.structs import StructArray

_PREFETCH_FIELDS = ("prefetched_bytes", "prefetched_arrays", "prefetched_route")


class DmaQueues:
    """Both engines update `pipes` in place.

    A kernel may be attempted more than once, by the fast engine or the debugger. So its updates are
    rolled back before each attempt, and committed when it retires.
    """

    def __init__(self, chip: Chip, cores: int) -> None:
        self.chip = chip
        self.pipes, self.routes = make_pipes(chip, cores)
        self._committed = self.pipes.copy()
        self._hbm = sorted(set(self.routes[:, HBM_ROUTE].tolist()))

    @property
    def prefetched_bytes(self) -> int:
        return int(self.pipes["prefetched_bytes"].sum())

    def offer(self, size_bytes: int, arrays: Iterable[int], space: Space) -> None:
        """The next kernel finds the first bytes that it reads of these arrays in `space`."""
        bits = sum(1 << number for number in arrays if number < MAX_PREFETCHED_ARRAYS)
        route = CMEM_READ_ROUTE if space is Space.CMEM else LOCAL_ROUTE
        values = size_bytes // len(self._hbm), bits, route
        for field, value in zip(_PREFETCH_FIELDS, values, strict=True):
            self.pipes[field][self._hbm] = self._committed[field][self._hbm] = value

    def commit(self) -> None:
        self.pipes["busy_cycles"] = 0  # each kernel counts its own
        self._committed[:] = self.pipes

    def roll_back(self) -> None:
        self.pipes[:] = self._committed

    def are_idle(self, cycle: int) -> bool:
        return bool(self.pipes["last_done"].max() <= cycle)

    def backlog(self, cycle: int, cores: int) -> "DmaQueues | None":
        """The first cores' committed queues, with `cycle` as cycle 0; or None if they are idle."""
        pipes = self._committed
        if pipes["last_done"].max() <= cycle and not pipes["prefetched_bytes"].any():
            return None
        rest, used = DmaQueues(self.chip, cores), pipes[self.routes[:cores]]
        for field in ("free", "last_done"):
            rest.pipes[field][rest.routes] = used[field] - cycle
        for field in _PREFETCH_FIELDS:
            rest.pipes[field][rest.routes] = used[field]
        rest.commit()
        return rest


@inlined
def reserve_pipes(pipes: StructArray[Pipe], entry: Pending, control: Control) -> None:
    """Queue the legs of what has just been issued, by the rule of `memory.pipes`, and set when
    each of them and the whole are due."""
    entry.due = entry.earliest
    for number in range(control.decoded[0].leg_count):
        leg = control.legs[number]
        pipe = pipes[leg.pipe]
        due, begins, channel = pipe.last_done, leg.begins, leg.first_channel
        cycles = leg.cycles = 0
        for stripe in range(leg.channels):
            if stripe == 0 or stripe == leg.tiles_over or stripe == leg.runs_over:
                cycles = cycles_to_move(pipe, share_bytes(pipe, leg, stripe))
            pipe.free[channel] = free = max(pipe.free[channel], begins) + cycles
            leg.cycles += cycles
            due, channel = max(due, free), channel + 1 if channel + 1 < pipe.channels else 0
        pipe.busy_cycles += leg.cycles
        leg.due = pipe.last_done = due
        entry.due = max(entry.due, due)
