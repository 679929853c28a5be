"""A slice: its chips, which axes wrap around, and where each link leads.

Chips are numbered in row-major order. A link is one direction of a cable, and its number is
`chip * ports + port`, where port `2 * axis` leads up an axis and the next port leads down it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.numerics.integers import is_integer

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Topology = str | int | Sequence[int]

AXIS_NAMES = "xyz"
MAX_CHIPS = 2**16
LONGEST_AXIS = 256

_TOPOLOGY = re.compile(r"(\d{1,9}(?:\s*[x×,]\s*\d{1,9})*)([\s_-]*twisted)?")


@dataclass(frozen=True)
class Slice:
    """Chips wired as a grid, a torus or a twisted torus. Make one with `make_slice`."""

    chip: str
    shape: tuple[int, ...]
    wraps: tuple[bool, ...]
    twisted: bool
    cube_edge: int  # of the cubes that optical switches join; 0 if there are none
    link_bandwidth: float
    hop_seconds: float
    faults: tuple[tuple[int, float], ...] = ()  # links, and the share of bandwidth they have left
    launch_seconds: float = 0  # before a collective, or a kernel on several chips, uses a link

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def ports(self) -> int:
        return 2 * len(self.shape)

    @property
    def cubes(self) -> int:
        return self.chips // self.cube_edge**3 if self.cube_edge else 0

    @property
    def name(self) -> str:
        return "x".join(map(str, self.shape)) + "_twisted" * self.twisted

    def twist(self, axis: int) -> Ints:
        """How far along the other axes the wraparound link of `axis` lands."""
        shape, short = np.array(self.shape), min(self.shape)
        return np.where((shape > short) & (self.twisted and shape[axis] == short), short, 0)

    def places(self, chips: int | Ints) -> Ints:
        """The coordinates of chips, along a new last axis."""
        return np.stack(np.unravel_index(chips, self.shape), axis=-1)

    def moved(self, chips: int | Ints, moves: Ints) -> Ints:
        """The chips that lie `moves[..., axis]` hops away. A move past an open end is not seen."""
        places = self.places(chips) + moves
        if self.twisted:
            twists = np.array([self.twist(axis) for axis in range(len(self.shape))])
            places = places + places // self.shape @ twists
        return np.asarray(np.ravel_multi_index(tuple(places.T), self.shape, mode="wrap")).T

    def shortest_moves(self, sources: Ints, targets: Ints) -> Ints:
        """The hops along each axis of a shortest way from each source to its target."""
        shape, direct = np.array(self.shape), self.places(targets) - self.places(sources)
        twisted = [axis for axis in range(len(shape)) if self.twist(axis).any()]
        closed = [wraps and axis not in twisted for axis, wraps in enumerate(self.wraps)]
        back = (shape - 1) // 2  # a chip exactly opposite is reached going up
        ways = []
        for turns in product((0, 1, -1), repeat=len(twisted)):
            moves = direct.copy()
            for axis, turn in zip(twisted, turns, strict=True):
                moves[:, axis] += turn * shape[axis]
                moves -= turn * self.twist(axis)
            ways.append(np.where(closed, (moves + back) % shape - back, moves))
        best = np.abs(ways).sum(axis=2).argmin(axis=0)
        return np.asarray(np.array(ways)[best, np.arange(len(sources))])

    def neighbours(self) -> Ints:
        """The chip at the far end of each link, or -1 where an open end has no link."""
        chips, units = np.arange(self.chips), np.eye(len(self.shape), dtype=np.int64)
        places, table = self.places(chips), []
        for axis, sign in product(range(len(self.shape)), (1, -1)):
            exists = self.wraps[axis] | (places[:, axis] != (self.shape[axis] - 1) * (sign > 0))
            table.append(np.where(exists, self.moved(chips, sign * units[axis]), -1))
        return np.stack(table, axis=1).ravel()

    def switches(self) -> Ints:
        """The optical switch that each link passes through, or -1 for an electrical link.

        A switch serves one position on the two opposite faces of every cube.
        """
        table = np.full((self.chips, self.ports), -1)
        if edge := self.cube_edge:
            places = self.places(np.arange(self.chips)) % edge
            for port in range(self.ports):
                axis, down = divmod(port, 2)
                row, column = np.delete(places, axis, axis=1).T
                on_face = places[:, axis] == (0 if down else edge - 1)
                table[on_face, port] = ((axis * edge + row) * edge + column)[on_face]
        return table.ravel()

    def chip_name(self, chip: int) -> str:
        return ",".join(map(str, self.places(chip)))

    def link_name(self, link: int) -> str:
        """Such as `0,3,1+x`: the link that leaves chip (0, 3, 1) up the x axis."""
        chip, port = divmod(link, self.ports)
        return f"{self.chip_name(chip)}{'+-'[port % 2]}{AXIS_NAMES[port // 2]}"


def make_slice(chip: Chip, topology: Topology | None) -> Slice:
    """Wire up a healthy slice by the chip's own rules."""
    dimensions, edge = chip.ici_dimensions, chip.ici_wrap_chips
    if not dimensions:
        raise Error(f"{chip.name} has no interconnect; choose a chip that has one, such as v5e")
    shape, twisted = _parse(topology)
    name = "x".join(map(str, shape))
    if math.prod(shape[dimensions:]) > 1:
        raise Error(f"{name} has {len(shape)} axes, but {chip.name} has {dimensions}; give fewer")
    shape = (*shape, 1, 1)[:dimensions]
    if math.prod(shape) > chip.pod_chips:
        raise Error(
            f"{name} is {math.prod(shape):,} chips, but the largest {chip.name} pod has "
            f"{chip.pod_chips:,}; choose a smaller slice, or raise the chip's pod_chips"
        )
    if math.prod(shape) > MAX_CHIPS or max(shape) > LONGEST_AXIS:
        raise Error(f"{name} is too large; keep to {MAX_CHIPS:,} chips, {LONGEST_AXIS} on an axis")

    of_cubes = dimensions == 3 and edge > 1 and all(length % edge == 0 for length in shape)
    if twisted and not (of_cubes and set(shape) == {min(shape), 2 * min(shape)}):
        raise Error(
            f"{name} on {chip.name} cannot be twisted; that takes a 3D slice of whole cubes, "
            "shaped n x n x 2n or n x 2n x 2n, such as 4x4x8 on v4"
        )
    wraps = tuple(of_cubes if dimensions == 3 else length == edge > 1 for length in shape)
    wiring = shape, wraps, twisted, edge * of_cubes
    links = chip.ici_link_bandwidth, chip.ici_hop_seconds
    return Slice(chip.name, *wiring, *links, launch_seconds=chip.ici_launch_seconds)


def slice_of(chip: Chip, topology: Topology | None) -> Slice:
    """The same, but a single number of chips means the most compact slice of that many."""
    if isinstance(topology, str) and re.fullmatch(r"\s*\d{1,9}\s*", topology):
        topology = int(topology)
    if is_integer(topology) and topology > 0 and chip.ici_dimensions:
        topology = compact_shape(chip, int(topology))
    return make_slice(chip, topology)


def _parse(topology: Any) -> tuple[tuple[int, ...], bool]:
    lengths, twisted = [topology], False
    if isinstance(topology, str):
        if match := _TOPOLOGY.fullmatch(topology.strip().lower()):
            lengths, twisted = [int(each) for each in re.findall(r"\d+", match[1])], bool(match[2])
    elif isinstance(topology, Sequence) or np.ndim(topology) == 1:
        lengths = list(topology)
    if not lengths or not all(is_integer(length) and length > 0 for length in lengths):
        given = "missing" if topology is None else repr(topology)
        raise Error(
            f"the topology is {given:.60}; give the chips on each axis, at least 1, "
            "such as 8x16, 4x4x4 or 4x4x8_twisted"
        )
    return tuple(map(int, lengths)), twisted


def compact_shape(chip: Chip, chips: int) -> tuple[int, ...]:
    """The slice of so many chips that is nearest to a square or a cube."""
    sides = [side for side in range(1, LONGEST_AXIS + 1) if chips % side == 0]
    shapes = combinations_with_replacement(sides, chip.ici_dimensions)
    return min(
        (shape for shape in shapes if math.prod(shape) == chips),
        key=lambda shape: (any(side % chip.ici_wrap_chips for side in shape), sum(shape)),
        default=(chips,),
    )
