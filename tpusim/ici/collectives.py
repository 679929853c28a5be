"""One collective on a slice: its transfers, simulated on the links."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.ici import logical_mesh
from tpusim.ici.logical_mesh import Factor, Factors, check_factors, factors_of, merged
from tpusim.ici.network import Network, Outcome, run
from tpusim.ici.schedules import Lattice, Streams, permute, scattered
from tpusim.ici.topology import Floats, Ints, Slice
from tpusim.numerics.integers import is_integer

OPS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
MAX_BYTES = 2**60
_RING_PASSES = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}

Pairs = tuple[tuple[int, int], ...]
Groups = tuple[tuple[int, ...], ...]  # of chips


class Request(NamedTuple):
    """All that a schedule depends on."""

    op: str
    slice: Slice
    factors: Factors = ()
    groups: Groups = ()  # in the place of factors
    pairs: Pairs = ()
    use_symmetry: bool = True
    is_wound: bool = False  # one ring through the factors, in the place of a stream for each


@dataclass(frozen=True, eq=False)
class Simulated:
    """A simulated collective. Times count from its start, and arrays go by the links' numbers."""

    request: Request
    nbytes: float
    _network: Network = field(repr=False)
    _outcome: Outcome = field(repr=False)

    @property
    def seconds(self) -> float:
        """Until the last byte reaches the last chip, the launch included."""
        return self._outcome.seconds

    @property
    def latency_seconds(self) -> float:
        """The launch and the hops: how long it takes with no bytes."""
        return _simulated(self.request, 0).seconds

    @property
    def spans(self) -> list[list[tuple[float, float]]]:
        """Each stream's steps, from the first start to the last landing."""
        return self._outcome.spans

    @property
    def link_bytes(self) -> Floats:
        return self._network.unfold(self._outcome.link_bytes)

    @property
    def link_busy_seconds(self) -> Floats:
        return self._network.unfold(self._outcome.link_bytes / self._network.bandwidths())

    @property
    def link_end_seconds(self) -> Floats:
        """When each link has sent its last byte, or 0 if it is not used."""
        return self._network.unfold(self._outcome.link_ends)

    @cached_property
    def axis_loads(self) -> tuple[float, ...]:
        """For each axis, the share of the time that its busiest link works."""
        busy_seconds = self._outcome.link_bytes / self._network.bandwidths()
        busiest = busy_seconds.reshape(self._network.chips, -1, 2).max(axis=(0, 2))
        return tuple((busiest / (self.seconds or 1)).clip(max=1).tolist())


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
    (name, size), factors = _checked(op, nbytes, pairs), tuple(factors)
    check_factors(slice_, factors)
    members = math.prod(factor.size for factor in factors)
    sends = _checked_pairs(pairs, members) if name == "permute" else ()
    return _fastest(Request(name, slice_, factors, (), sends, use_symmetry), size)


def among(
    op: str,
    nbytes: float,
    slice_: Slice,
    groups: Sequence[Sequence[int]] | Ints,
    pairs: Iterable[Sequence[int]] | None = None,
) -> Simulated:
    """The same, in groups of any chips, each listed in the order of its members.

    Groups that factors make get the schedule of `simulate`, whatever their members' order. In a
    permute, a member may send to several.
    """
    name, size = _checked(op, nbytes, pairs)
    listed = tuple(map(tuple, groups.tolist() if isinstance(groups, np.ndarray) else groups))
    factors = _lattice(slice_, listed)
    if name == "permute":
        sends = _checked_pairs(pairs, len(listed[0]), may_fan_out=True)
        return _simulated(Request(name, slice_, groups=listed, pairs=sends), size)
    if factors is None:
        return _simulated(Request(name, slice_, groups=listed), size)
    return _fastest(Request(name, slice_, factors), size)


def _checked(op: str, nbytes: float, pairs: object) -> tuple[str, float]:
    name = str(op).lower().replace("-", "_")
    if name not in OPS:
        raise Error(f"there is no collective {op!r:.40}; {suggest(name, OPS)}")
    if isinstance(nbytes, bool) or not isinstance(nbytes, Real) or not 0 <= nbytes <= MAX_BYTES:
        raise Error(f"the array has {nbytes!r:.40} bytes; give a number from 0 to 2**60")
    if pairs is not None and name != "permute":
        raise Error(f"{name} takes no pairs; leave them out, or use permute")
    return name, int(nbytes) if nbytes == int(nbytes) else float(nbytes)


def _checked_pairs(
    pairs: Iterable[Sequence[int]] | None, members: int, may_fan_out: bool = False
) -> Pairs:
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
        if len(set(column)) < len(column) and not (may_fan_out and role == "sends"):
            raise Error(f"member {np.bincount(column).argmax()} {role} twice; remove one pair")
    return sends


@lru_cache(maxsize=64)
def _lattice(slice_: Slice, groups: Groups) -> Factors | None:
    chips = [chip for group in groups for chip in group]
    if not chips or len({len(group) for group in groups}) > 1:
        raise Error("a collective's groups are empty or differ in size; make them all one size")
    if len(set(chips).intersection(range(slice_.chips))) < len(chips):
        raise Error(f"the groups must name chips from 0 to {slice_.chips - 1}, each at most once")
    return factors_of(slice_, np.array(groups))


def _fastest(request: Request, nbytes: float) -> Simulated:
    """On a grid with no wraparound, a winding ring is tried if its bytes leave it a chance."""
    done, slice_, factors = _simulated(request, nbytes), request.slice, merged(request.factors)
    wraps = (slice_.wraps[x.axis] and x.span == slice_.shape[x.axis] for x in factors)
    if request.op not in _RING_PASSES or len(factors) < 2 or any(wraps):
        return done
    sent = _RING_PASSES[request.op] * nbytes * (1 - 1 / math.prod(x.size for x in factors))
    if done.seconds <= slice_.launch_seconds + sent / (2 * slice_.link_bandwidth):
        return done
    return min(done, _simulated(request._replace(is_wound=True), nbytes), key=lambda x: x.seconds)


@lru_cache(maxsize=16)
def _scheduled(request: Request) -> tuple[Network, Streams]:
    op, slice_, factors, groups, pairs, use_symmetry, is_wound = request
    if not groups and op != "permute":
        lattice = Lattice(slice_, factors, use_symmetry)
        if is_wound:
            return lattice.network, lattice.wound(op)
        return lattice.network, getattr(lattice, op)() if lattice.members > 1 else []
    network = Network(slice_, slice_.shape)
    members = np.array(groups) if groups else logical_mesh.groups(slice_, factors)
    if op == "permute":
        return network, permute(network, members, pairs)
    return network, scattered(network, op, members) if members.shape[1] > 1 else []


@lru_cache(maxsize=256)
def _simulated(request: Request, nbytes: float) -> Simulated:
    network, streams = _scheduled(request)
    return Simulated(request, nbytes, network, run(network, streams, nbytes))
