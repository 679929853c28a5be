"""`pod.collective`: one collective on a slice, with its report."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tpusim import chips
from tpusim.ici.collectives import Simulated, simulate
from tpusim.ici.link_faults import Link, SlowLinks, with_faults
from tpusim.ici.logical_mesh import named_factors
from tpusim.ici.topology import Topology, make_slice
from tpusim.report import pod

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Collective(Simulated):
    """A simulated collective: how long it took, and what it put on the links."""

    def plot(self) -> "Figure":
        """The steps of each stream in time, and how busy the links of each axis were."""
        from tpusim.report.pod_plots import plot_collective  # matplotlib is slow to import

        busy = self._busy_seconds.reshape(self.link_bytes.shape) / (self.seconds or 1)
        return plot_collective(self.to_dict(), self._outcome.spans, busy)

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
    healthy = make_slice(chips.chip(chip), topology)
    slice_ = with_faults(healthy, dead_links, slow_links, dead_switches)
    done = simulate(op, nbytes, slice_, named_factors(slice_, axes), pairs)
    return Collective(done._request, done._nbytes)
