"""The algorithm of each collective: who sends how much to whom, step by step, without timing.

A group is a product of rings and lines. To gather or scatter, the array is cut into a stream for
each of them, and each stream visits them in another order, so that all axes' links work at once.
A corner of a grid has few links, so one ring that winds through the whole grid may be faster.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import permutations

import numpy as np

from tpusim.ici.logical_mesh import Factor, Factors, is_ring, merged, winding
from tpusim.ici.network import Network, Routes, Step, route
from tpusim.ici.topology import Floats, Ints, Slice

Streams = list[list[Step]]


class Lattice:
    """The groups that `factors` make, and the transfers between neighbours within them.

    A table of transfers is indexed `[step, factor, up or down, *the sender's position]`. All
    positions on a ring are alike, so only a line has more than one.
    """

    def __init__(self, slice_: Slice, factors: Factors, use_symmetry: bool = True) -> None:
        self.slice, self.factors = slice_, merged(factors)
        self.members = math.prod(factor.size for factor in self.factors)
        self.rings = [is_ring(slice_, factor, self.factors) for factor in self.factors]
        self.positions = [1 if ring else factor.size for factor, ring in self._sides()]
        self.moves = np.zeros((len(self.factors), len(slice_.shape)), np.int64)
        period = [1] * len(slice_.shape)
        for index, (factor, ring) in enumerate(self._sides()):
            self.moves[index, factor.axis] = factor.stride
            if not ring:
                period[factor.axis] = factor.span
        symmetric = use_symmetry and not slice_.faults
        self.network = Network(slice_, tuple(period) if symmetric else slice_.shape)

    def all_gather(self) -> Streams:
        routes = self._routes()
        return [[Step(routes, step.ravel()) for step in table] for table in self._broadcasts]

    def reduce_scatter(self) -> Streams:
        """An all-gather run backwards: partial sums flow up the trees that shards flow down."""
        routes = self._routes(backwards=True)
        return [[Step(routes, step.ravel()) for step in table[::-1]] for table in self._broadcasts]

    def all_reduce(self) -> Streams:
        halves = zip(self.reduce_scatter(), self.all_gather(), strict=True)
        return [scatter + gather for scatter, gather in halves]

    def all_to_all(self) -> Streams:
        """Every message sets off at once by a shortest way, making one factor's hops at a time.

        There are too many to list, so all that pass between two neighbours form one transfer, which
        takes as many hops as the longest way.
        """
        offsets, shares = self._ring_offsets()
        table, hops = self._table(1), np.abs(offsets @ self.moves).sum(axis=1).max()
        for index, (factor, ring) in enumerate(self._sides()):
            if ring:
                crossings = np.outer((1, -1), offsets[:, index]).clip(0) @ shares
                messages = crossings[None, :, None] * math.prod(self.positions)
            else:
                behind = np.arange(1, factor.size + 1)
                up = behind * (factor.size - behind) * self.members / factor.size
                messages = np.array([[up, up[::-1]]])
                hops += factor.span - factor.stride
            table[:, index] = self._along(index, messages) / self.members**2
        routes = self._routes()
        detoured = routes.hops - self.moves.sum(axis=1)[routes.kinds // table[0, 0].size]
        return [[Step(routes._replace(hops=hops + detoured), table.ravel())]]

    def wound(self, op: str) -> Streams:
        """One ring that winds through all of a group's lines."""
        chips = self.network.tile()
        positions = [factor.position(self.slice.places(chips)) for factor in self.factors]
        firsts = chips[~np.any(positions, axis=0), None]
        members = self.slice.moved(firsts, winding(self.slice, self.factors))
        return rings(self.network, op, members, single=False)

    @cached_property
    def _broadcasts(self) -> list[Floats]:
        """A table for each stream, whose shares of the array even out the load on the axes."""
        order = list(range(len(self.factors)))
        tables = [self._broadcast(order[first:] + order[:first]) for first in order]
        busiest = [table.sum(axis=0).reshape(len(self.factors), -1).max(axis=1) for table in tables]
        loads = np.array(busiest) @ self.moves  # `stride` groups share each link of a factor
        loads = loads[:, loads.any(axis=0)]
        shares = np.linalg.lstsq(loads.T, np.ones(loads.shape[1]))[0].clip(0)
        shares /= shares.sum() * self.members
        return [table * share for table, share in zip(tables, shares, strict=True) if share]

    def _broadcast(self, order: list[int]) -> Floats:
        """Every shard spreads along the first factor, from each chip there along the next, ..."""
        sends = []
        for index, length in zip(order, self._lengths(order), strict=True):
            sends.append(_ring(length, index == order[0]) if self.rings[index] else _line(length))
        table = self._table(sum(map(len, sends)))
        arrived = np.ones((1, *self.positions))  # the shards that each step brought to a chip
        for index, steps in zip(order, sends, strict=True):
            earlier, arrived = arrived, np.zeros((len(arrived) + len(steps), *self.positions))
            arrived[: len(earlier)] = earlier
            for delay, step in enumerate(self._along(index, steps)):
                sent = earlier[:, None] * step
                table[delay : delay + len(earlier), index] += sent
                received = np.roll(sent[:, 0], 1, index + 1) + np.roll(sent[:, 1], -1, index + 1)
                arrived[delay + 1 : delay + 1 + len(earlier)] += received
        return table

    def _lengths(self, order: list[int]) -> list[int]:
        """The chips on each factor. A twisted ring passes over some of a later factor's."""
        lengths, reached = [], np.zeros(1, np.int64)
        for index in order:
            length = self.factors[index].size
            if self.rings[index] and self.slice.twisted:
                way = np.outer(np.arange(2 * length + 1), self.moves[index])
                length = 1 + int(np.isin(self.slice.moved(0, way[1:]), reached).argmax())
                reached = self.slice.moved(reached[:, None], way[:length]).ravel()
            lengths.append(length)
        return lengths

    def _ring_offsets(self) -> tuple[Ints, Floats]:
        """Every shortest offset along the rings to a chip, and its share among those that tie."""
        reach = np.array([
            ring * (factor.size if self.slice.twist(factor.axis).any() else factor.size // 2)
            for factor, ring in self._sides()
        ])  # fmt: skip
        offsets = np.indices(2 * reach + 1).reshape(len(reach), -1).T - reach
        targets = self.slice.moved(0, offsets @ self.moves)
        hops = np.abs(offsets @ self.moves).sum(axis=1)
        least = np.full(self.slice.chips, hops.max())
        np.minimum.at(least, targets, hops)
        shortest = hops == least[targets]
        return offsets[shortest], 1 / np.bincount(targets[shortest])[targets[shortest]]

    def _routes(self, backwards: bool = False) -> Routes:
        """From each chip to its neighbours in its group, or from them back to it."""
        chips = self.network.tile()
        places = self.slice.places(chips)
        at = [factor.position(places) * (not ring) for factor, ring in self._sides()]
        shape = self._table(0).shape[1:]
        parts = []
        for index in range(len(self.factors)):
            for down, end in enumerate((self.positions[index] - 1, 0)):
                inside = self.rings[index] | (at[index] != end)
                moves = np.tile((1 - 2 * down) * self.moves[index], (inside.sum(), 1))
                kinds = np.asarray(np.ravel_multi_index((index, down, *at), shape))
                parts.append((chips[inside], moves, kinds[inside]))
        sources, moves, kinds = (np.concatenate(column) for column in zip(*parts, strict=True))
        if backwards:
            sources, moves = self.slice.moved(sources, moves), -moves
        return route(self.network, sources, moves, kinds)

    def _sides(self) -> "zip[tuple[Factor, bool]]":
        return zip(self.factors, self.rings, strict=True)

    def _table(self, steps: int) -> Floats:
        return np.zeros((steps, len(self.factors), 2, *self.positions))

    def _along(self, index: int, steps: Floats) -> Floats:
        """`[step, up or down, position]`, with its positions where a table has this factor's."""
        shape = [size if each == index else 1 for each, size in enumerate(self.positions)]
        return steps.reshape(len(steps), 2, *shape)


def permute(network: Network, members: Ints, pairs: Sequence[tuple[int, int]]) -> Streams:
    """In every group, the first member of each pair sends its shard straight to the second."""
    return _at_once(network, members, pairs, 1 / members.shape[1])


def scattered(network: Network, op: str, members: Ints) -> Streams:
    """Among groups that are no lattice, whose chips are `members[group]`."""
    count = members.shape[1]
    if op == "all_to_all":
        return _at_once(network, members, list(permutations(range(count), 2)), 1 / count**2)
    return rings(network, op, members, single=True)


def rings(network: Network, op: str, members: Ints, single: bool) -> Streams:
    """A gather, a scatter or both, each way round the members in their order."""
    count = members.shape[1]
    sources = np.tile(members.ravel(), 2)
    targets = np.concatenate([np.roll(members, turn, axis=1).ravel() for turn in (-1, 1)])
    kinds, sizes = np.repeat((0, 1), members.size), _ring(count, single)[..., 0] / count
    out = _shortest(network, sources, targets, kinds)
    back = _shortest(network, targets, sources, kinds)
    gather, scatter = [Step(out, x) for x in sizes], [Step(back, x) for x in sizes[::-1]]
    return [scatter * (op != "all_gather") + gather * (op != "reduce_scatter")]


def _at_once(
    network: Network, members: Ints, pairs: Sequence[tuple[int, ...]], share: float
) -> Streams:
    moving = [pair for pair in pairs if pair[0] != pair[1]]
    if not moving:
        return []
    sources, targets = (members[:, column].ravel() for column in np.array(moving).T)
    return [[Step(_shortest(network, sources, targets, np.zeros_like(sources)), np.array([share]))]]


def _shortest(network: Network, sources: Ints, targets: Ints, kinds: Ints) -> Routes:
    return route(network, sources, network.slice.shortest_moves(sources, targets), kinds)


def _ring(length: int, single: bool) -> Floats:
    """The blocks that a chip passes up and down a ring in each step of a broadcast.

    The block from the opposite chip comes half each way, unless it is a `single` part of a shard.
    """
    steps = np.ones((length // 2, 2, 1))
    if length % 2 == 0:
        steps[-1, :, 0] = (1, 0) if single else (0.5, 0.5)
    return steps


def _line(length: int) -> Floats:
    """Whether each chip of a line has anything to pass up or down it in each step."""
    position, step = np.arange(length), np.arange(length - 1)[:, None]
    up = (position >= step) & (position < length - 1)
    return np.stack([up, up[:, ::-1]], axis=1).astype(np.float64)
