"""One collective on a slice: its transfers, simulated on the links."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.ici.logical_mesh import Factor, Factors, check_factors, factor_name
from tpusim.ici.network import Network, Outcome, run
from tpusim.ici.schedules import Lattice, Streams, permute
from tpusim.ici.topology import AXIS_NAMES, Floats, Slice
from tpusim.numerics.integers import is_integer

OPS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
MAX_BYTES = 2**60
LINKS_LISTED = 5

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Request:
    """All that a schedule depends on."""

    op: str
    slice: Slice
    factors: Factors
    pairs: Pairs
    use_symmetry: bool


class Simulated:
    """A simulated collective: how long it took, and what it put on the links."""

    def __init__(self, request: _Request, nbytes: float) -> None:
        self._request, self._nbytes = request, nbytes
        self._network, self._outcome = _simulated(request, nbytes)

    @property
    def seconds(self) -> float:
        """Until the last byte reaches the last chip."""
        return self._outcome.seconds

    @property
    def bound(self) -> str:
        """`"bandwidth"` if the busiest link works longer than the hops take, else `"latency"`."""
        return "bandwidth" if self._busy_seconds.max() > self._latency_seconds else "latency"

    @property
    def link_bytes(self) -> Floats:
        """What each link carried, indexed `[*the sender's coordinates, axis, 0 up or 1 down]`."""
        by_link = self._network.unfold(self._outcome.link_bytes)
        return by_link.reshape(*self._request.slice.shape, -1, 2)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON-ready data."""
        slice_, factors = self._request.slice, self._request.factors
        members = math.prod(factor.size for factor in factors)
        return {
            "format": 1,
            "op": self._request.op,
            "bytes": self._nbytes,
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
            "latency_seconds": self._latency_seconds,
            "bandwidth_seconds": float(self._busy_seconds.max()),
            "link_bytes": float(self.link_bytes.sum()),
            "links_used": int(np.count_nonzero(self.link_bytes)),
            "busiest_links": self._busiest_links(),
        }

    @cached_property
    def axis_loads(self) -> tuple[float, ...]:
        """For each axis, the share of the time that its busiest link works."""
        busy_seconds = self._outcome.link_bytes / self._network.bandwidths()
        busiest = busy_seconds.reshape(self._network.chips, -1, 2).max(axis=(0, 2))
        return tuple((busiest / (self.seconds or 1)).clip(max=1).tolist())

    @cached_property
    def _latency_seconds(self) -> float:
        return _simulated(self._request, 0)[1].seconds

    @cached_property
    def _busy_seconds(self) -> Floats:
        return self._network.unfold(self._outcome.link_bytes / self._network.bandwidths())

    def _busiest_links(self) -> list[dict[str, object]]:
        slice_, link_bytes = self._request.slice, self.link_bytes.ravel()
        switches, speeds = slice_.switches(), dict(slice_.faults)
        busy = self._busy_seconds / (self.seconds or 1)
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


def simulate(
    op: str,
    nbytes: float,
    slice_: Slice,
    factors: Iterable[Factor],
    pairs: Iterable[tuple[int, int]] | None = None,
    use_symmetry: bool = True,
) -> Simulated:
    """`collective`, over the groups that any factors of the axes make. Results are cached.

    Without `use_symmetry`, every chip is simulated even where symmetry makes that needless.
    """
    name, factors = str(op).lower().replace("-", "_"), tuple(factors)
    if name not in OPS:
        raise Error(f"there is no collective {op!r:.40}; {suggest(name, OPS)}")
    if isinstance(nbytes, bool) or not isinstance(nbytes, Real) or not 0 <= nbytes <= MAX_BYTES:
        raise Error(f"the array has {nbytes!r:.40} bytes; give a number from 0 to 2**60")
    if pairs is not None and name != "permute":
        raise Error(f"{name} takes no pairs; leave them out, or use permute")
    check_factors(slice_, factors)
    members = math.prod(factor.size for factor in factors)
    sends = _checked_pairs(pairs, members) if name == "permute" else ()
    size = int(nbytes) if nbytes == int(nbytes) else float(nbytes)
    return Simulated(_Request(name, slice_, factors, sends, use_symmetry), size)


def _checked_pairs(pairs: Iterable[tuple[int, int]] | None, members: int) -> Pairs:
    if pairs is None:
        return tuple((member, (member + 1) % members) for member in range(members))
    try:
        sends = tuple((source, target) for source, target in pairs)
    except (TypeError, ValueError):
        raise Error("pairs must be a list of (sender, receiver), such as [(0, 1)]") from None
    for role, column in zip(("sends", "receives"), zip(*sends, strict=True), strict=False):
        for member in column:
            if not (is_integer(member) and 0 <= member < members):
                raise Error(f"a group has no member {member!r:.40}; choose from 0 to {members - 1}")
        if len(set(column)) < len(column):
            raise Error(f"member {np.bincount(column).argmax()} {role} twice; remove one pair")
    return sends


@lru_cache(maxsize=16)
def _scheduled(request: _Request) -> tuple[Network, Streams]:
    if request.op == "permute":
        network = Network(request.slice, request.slice.shape)
        return network, permute(network, request.factors, request.pairs)
    lattice = Lattice(request.slice, request.factors, request.use_symmetry)
    return lattice.network, getattr(lattice, request.op)() if lattice.members > 1 else []


@lru_cache(maxsize=256)
def _simulated(request: _Request, nbytes: float) -> tuple[Network, Outcome]:
    network, streams = _scheduled(request)
    return network, run(network, streams, nbytes)
