"""The blocks of hosts: which are down, which group of the job holds each, and who gets a spare."""

from collections import Counter, deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from tpusim.fleet.faults.scenario import Scenario

UNOWNED = -1


class Pool:
    def __init__(self, scenario: Scenario) -> None:
        s = scenario
        self._block_hosts = s.block_chips // s.chips_per_host
        self._group_blocks = size = s.chips // s.groups // s.block_chips
        self._slice_blocks = s.slice_chips // s.block_chips
        self._isolate_after = s.isolate_after
        # Fixed wiring leaves over the spares that make no whole slice.
        self._blocks = self._healthy = s.all_chips // s.block_chips
        self._open_faults = [0] * self._blocks
        self._owners = [n // size if n < size * s.groups else UNOWNED for n in range(self._blocks)]
        self._held = [set(range(group * size, (group + 1) * size)) for group in range(s.groups)]
        self.waiting = deque[int]()  # groups that lack blocks, the longest waiting first

        self._faults = Counter[int]()  # by host
        self._offences = [0] * self._blocks  # the faults of its worst isolated host
        # A spare that fails stays in the heap, and is known by its stale ticket.
        self._spares: list[tuple[int, int, int]] = []
        self._tickets: dict[int, int] = {}
        self._serial = count()
        for block in range(size * s.groups, self._blocks):
            self._stand_by(block)

    @property
    def healthy_slices(self) -> int:
        return self._healthy // self._slice_blocks

    def owner(self, host: int) -> int:
        block = host // self._block_hosts
        return self._owners[block] if block < self._blocks else UNOWNED

    def fail(self, host: int) -> None:
        if (block := host // self._block_hosts) >= self._blocks:
            return
        if self._isolate_after:
            self._faults[host] += 1
            if self._faults[host] >= self._isolate_after:
                self._offences[block] = max(self._offences[block], self._faults[host])
        self._healthy -= not self._open_faults[block]
        self._open_faults[block] += 1
        group, self._owners[block] = self._owners[block], UNOWNED
        if group == UNOWNED:
            self._tickets.pop(block, None)
            return
        if len(self._held[group]) == self._group_blocks:
            self.waiting.append(group)
        self._held[group].remove(block)

    def repair(self, host: int) -> None:
        if (block := host // self._block_hosts) >= self._blocks:
            return
        self._open_faults[block] -= 1
        if not self._open_faults[block]:
            self._healthy += 1
            self._stand_by(block)

    def refill(self) -> Iterator[int]:
        """Hand out spares, and yield the groups that this makes whole."""
        while self.waiting:
            group = self.waiting[0]
            while len(self._held[group]) < self._group_blocks:
                if (block := self._take()) is None:
                    return
                self._held[group].add(block)
                self._owners[block] = group
            yield self.waiting.popleft()

    def _stand_by(self, block: int) -> None:
        self._tickets[block] = ticket = next(self._serial)
        heappush(self._spares, (self._offences[block], ticket, block))

    def _take(self) -> int | None:
        """The spare that has stood by longest, offenders last; or a block of a group behind."""
        while self._spares:
            _, ticket, block = heappop(self._spares)
            if self._tickets.get(block) == ticket:
                return block
        for group in reversed(self.waiting):
            if group != self.waiting[0] and self._held[group]:
                return self._held[group].pop()
        return None
