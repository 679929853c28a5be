"""What a `Result` keeps of a run on a slice: each chip's own result, and the links' work."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from tpusim.ici.collectives import Simulated
from tpusim.ici.topology import Floats, Ints, Slice

IDLE = -1  # the stand-in of a chip that took no part


class _ChipResult(Protocol):
    @property
    def cycles(self) -> int: ...


Own = TypeVar("Own", bound=_ChipResult)


class Round(NamedTuple):
    """A collective, in all the groups that reached it together."""

    name: str
    source: str
    start: int
    end: int
    simulated: Simulated


@dataclass(frozen=True, eq=False)
class SliceRecord(Generic[Own]):
    slice: Slice
    mesh: dict[str, int]
    stand_ins: Ints  # for each chip, in the mesh's order, the one that was simulated in its place
    results: Mapping[int, Own]  # of those
    rounds: tuple[Round, ...]
    kernel_bytes: Ints | int  # that each link carried for kernels
    clock_hz: float

    @cached_property
    def last_chip(self) -> int:
        return max(self.results, key=lambda chip: self.results[chip].cycles)

    @property
    def cycles(self) -> int:
        return self.results[self.last_chip].cycles

    @property
    def chip_cycles(self) -> tuple[int, ...]:
        return tuple(0 if x == IDLE else self.results[x].cycles for x in self.stand_ins.tolist())

    def counted(self) -> Iterator[tuple[Own, int]]:
        """Each simulated chip's result, and the number of chips that it stands for."""
        counts = Counter(self.stand_ins.tolist())
        return ((result, counts[chip]) for chip, result in self.results.items())

    @cached_property
    def link_bytes(self) -> Floats:
        total = np.zeros(self.slice.chips * self.slice.ports) + self.kernel_bytes
        for simulated, count in Counter(x.simulated for x in self.rounds).items():
            total += count * simulated.link_bytes
        return total

    @cached_property
    def link_utilizations(self) -> Floats:
        capacity = self.slice.link_bandwidth * self.cycles / self.clock_hz
        return np.minimum(self.link_bytes / capacity, 1)

    def links(self) -> list[dict[str, Any]]:
        """Those that carried something."""
        used = np.flatnonzero(self.link_bytes)
        columns = (x.tolist() for x in (used, self.link_bytes[used], self.link_utilizations[used]))
        return [
            {"link": self.slice.link_name(link), "bytes": round(carried), "utilization": share}
            for link, carried, share in zip(*columns, strict=True)
        ]
