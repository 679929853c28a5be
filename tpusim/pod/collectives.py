"""`pod.collective`: one collective on a slice, with its report."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpusim import chips
from tpusim.chips.measured_errors import statement
from tpusim.ici.collectives import Simulated, simulate
from tpusim.ici.link_faults import Link, SlowLinks, with_faults
from tpusim.ici.logical_mesh import factor_name, named_factors
from tpusim.ici.topology import AXIS_NAMES, Floats, Topology, make_slice
from tpusim.report import pod

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LINKS_LISTED = 5


class Collective:
    """A simulated collective: how long it took, and what it put on the links."""

    def __init__(self, simulated: Simulated, chip: chips.Chip) -> None:
        self._done, self._slice, self._chip = simulated, simulated.request.slice, chip

    @property
    def seconds(self) -> float:
        """Until the last byte reaches the last chip, the launch included."""
        return self._done.seconds

    @property
    def bound(self) -> str:
        """`"bandwidth"` if the busiest link works longer than the launch and the hops take."""
        is_longer = self._done.link_busy_seconds.max() > self._done.latency_seconds
        return "bandwidth" if is_longer else "latency"

    @property
    def link_bytes(self) -> Floats:
        """What each link carried, indexed `[*the sender's coordinates, axis, 0 up or 1 down]`."""
        return self._done.link_bytes.reshape(*self._slice.shape, -1, 2)

    @property
    def axis_loads(self) -> tuple[float, ...]:
        """For each axis, the share of the time that its busiest link works."""
        return self._done.axis_loads

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON-ready data."""
        done, slice_, factors = self._done, self._slice, self._done.request.factors
        members = math.prod(factor.size for factor in factors)
        return {
            "format": 1,
            "op": done.request.op,
            "bytes": done.nbytes,
            "chip": slice_.chip,
            "topology": slice_.name,
            "chips": slice_.chips,
            "wrapped_axes": [AXIS_NAMES[axis] for axis in np.flatnonzero(slice_.wraps)],
            "cubes": slice_.cubes,
            "axes": [factor_name(slice_, factor) for factor in factors],
            "groups": slice_.chips // members,
            "group_chips": members,
            "dead_cables": sum(speed == 0 for _, speed in slice_.faults) // 2,
            "slow_cables": sum(0 < speed < 1 for _, speed in slice_.faults) // 2,
            "seconds": self.seconds,
            "bound": self.bound,
            "launch_seconds": slice_.launch_seconds if done.spans else 0.0,
            "latency_seconds": done.latency_seconds,
            "bandwidth_seconds": float(done.link_busy_seconds.max()),
            "link_bytes": float(done.link_bytes.sum()),
            "links_used": int(np.count_nonzero(done.link_bytes)),
            "busiest_links": self._busiest_links(),
            "accuracy": statement(self._chip, "collectives", self._chip.cores, on_pod=True),
        }

    def plot(self) -> "Figure":
        """The steps of each stream in time, and how busy the links of each axis were."""
        from tpusim.report.pod_plots import plot_collective  # matplotlib is slow to import

        busy = self._utilizations().reshape(self.link_bytes.shape)
        return plot_collective(self.to_dict(), self._done.spans, busy)

    def _utilizations(self) -> Floats:
        return self._done.link_busy_seconds / (self.seconds or 1)

    def _busiest_links(self) -> list[dict[str, object]]:
        slice_, link_bytes, busy = self._slice, self._done.link_bytes, self._utilizations()
        switches, speeds = slice_.switches(), dict(slice_.faults)
        return [
            {
                "link": slice_.link_name(link),
                "bytes": float(link_bytes[link]),
                "utilization": min(float(busy[link]), 1.0),
                "speed": speeds.get(link, 1.0),
                "switch": int(switches[link]) if switches[link] >= 0 else None,
            }
            for link in np.argsort(-busy.round(9), kind="stable")[:LINKS_LISTED].tolist()
            if link_bytes[link]
        ]

    def __repr__(self) -> str:
        return pod.collective_text(self.to_dict())

    def _headline(self) -> dict[str, object]:
        return {"seconds": self.seconds, "bound": self.bound}


def collective(
    op: str,
    nbytes: float,
    chip: chips.ChipLike = "v5e",
    topology: Topology | None = None,
    axes: int | str | Sequence[int | str] | None = None,
    *,
    pairs: Iterable[tuple[int, int]] | None = None,
    dead_links: Iterable[Link] = (),
    slow_links: SlowLinks | None = None,
    dead_switches: Iterable[int] = (),
) -> Collective:
    """Simulate a collective as transfers on the links of a slice, such as `topology="4x4x8"`.

    The chips that differ only along `axes` (all, by default) form a group, and all groups run at
    once. `"x:4"` groups four neighbours along x, and `"x:4:2"` four chips that are two apart.
    `nbytes` is the whole array of one group. A permute sends each member's shard to the next, or
    follows `pairs` of members. `slow_links` maps a link, such as `"0,3+x"`, to the share of its
    bandwidth that is left.
    """
    machine = chips.chip(chip)
    slice_ = with_faults(make_slice(machine, topology), dead_links, slow_links, dead_switches)
    return Collective(simulate(op, nbytes, slice_, named_factors(slice_, axes), pairs), machine)
