"""Transfers on links: their routes, and the event loop in which they contend.

A stream is a list of steps, and a step is a transfer on each of some routes. A chip starts its
transfers of a step once those of the stream's earlier steps have reached it. Streams run side by
side, and queue for the links that they share. None starts before the slice's launch time is up.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.ici.link_faults import detours
from tpusim.ici.topology import Floats, Ints, Slice


@dataclass(frozen=True)
class Network:
    """A slice on which all traffic repeats every `period` chips, so one tile stands for all.

    What leaves the tile on one side enters it on the other. With the slice's own shape as the
    period, every chip and link is simulated.
    """

    slice: Slice
    period: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.period)

    def tile(self) -> Ints:
        """The slice's numbers for the tile's chips."""
        places = np.unravel_index(np.arange(self.chips), self.period)
        return np.asarray(np.ravel_multi_index(places, self.slice.shape))

    def representative(self, chips: Ints) -> Ints:
        """The chip of the tile that stands for each of the slice's."""
        places = np.unravel_index(chips, self.slice.shape)
        return np.asarray(np.ravel_multi_index(places, self.period, mode="wrap"))

    def unfold(self, by_link: Floats) -> Floats:
        """A figure for each link of the slice, from one for each link of the tile."""
        representatives = self.representative(np.arange(self.slice.chips))
        return by_link.reshape(self.chips, -1)[representatives].ravel()

    def bandwidths(self) -> Floats:
        bandwidths = np.full(self.chips * self.slice.ports, self.slice.link_bandwidth)
        for link, speed in self.slice.faults:
            bandwidths[link] *= speed or 1  # no route uses a dead link
        return bandwidths


class Routes(NamedTuple):
    """Ways from chip to chip. A leg is one link of a route; legs are sorted by route."""

    sources: Ints
    targets: Ints
    hops: Ints
    kinds: Ints  # each route's index into a step's sizes
    first_legs: Ints
    leg_routes: Ints
    leg_links: Ints
    leg_shares: Floats  # below 1 where a detour divides


class Step(NamedTuple):
    routes: Routes
    sizes: Floats  # of each kind of transfer, as a share of the array; 0 for none


class Outcome(NamedTuple):
    seconds: float
    link_bytes: Floats  # for each link of the tile
    link_ends: Floats  # when each of them has sent its last byte; 0 for one that is not used
    spans: list[list[tuple[float, float]]]  # each stream's steps, from first start to last landing


def route(network: Network, sources: Ints, moves: Ints, kinds: Ints) -> Routes:
    """Make each source's `moves[route, axis]`, an axis at a time, going round dead links."""
    slice_, at = network.slice, sources.copy()
    legs = []
    for axis, unit in enumerate(np.eye(len(slice_.shape), dtype=np.int64)):
        for hop in range(np.abs(moves[:, axis]).max()):
            going = np.flatnonzero(np.abs(moves[:, axis]) > hop)
            signs = np.sign(moves[going, axis])
            senders = network.representative(at[going])
            legs.append((going, senders * slice_.ports + 2 * axis + (signs < 0)))
            at[going] = slice_.moved(at[going], signs[:, None] * unit)
    owners, links = (np.concatenate(column) for column in zip(*legs, strict=True))

    ways_round, hops = detours(slice_), np.abs(moves).sum(axis=1)
    dead = np.isin(links, list(ways_round))
    parts = [(owners[~dead], links[~dead], np.ones(np.count_nonzero(~dead)))]
    for owner, link in zip(owners[dead], links[dead], strict=True):
        shares, length = ways_round[link]
        hops[owner] += length - 1
        detour = np.array([*shares]), np.array([*shares.values()])
        parts.append((np.full(len(shares), owner), *detour))
    owners, links, leg_shares = (np.concatenate(column) for column in zip(*parts, strict=True))

    order = np.argsort(owners, kind="stable")
    first_legs = np.searchsorted(owners[order], np.arange(len(sources)))
    ends = network.representative(sources), network.representative(at)
    return Routes(*ends, hops, kinds, first_legs, owners[order], links[order], leg_shares[order])


def run(network: Network, streams: Sequence[Sequence[Step]], nbytes: float) -> Outcome:
    """Simulate the streams. The one whose last step landed first takes the next turn."""
    bandwidths = network.bandwidths()
    free, link_bytes = np.zeros_like(bandwidths), np.zeros_like(bandwidths)
    clocks = np.full((len(streams), network.chips), float(network.slice.launch_seconds))
    spans: list[list[tuple[float, float]]] = [[] for _ in streams]
    turns = [(0.0, index) for index in range(len(streams))]
    while turns:
        _, index = heapq.heappop(turns)
        if len(spans[index]) == len(streams[index]):
            continue
        routes, sizes = streams[index][len(spans[index])]
        sizes, clock = sizes[routes.kinds], clocks[index]
        sent = sizes > 0

        # A link takes a step's transfers together, once it is free and they are all ready.
        ready = clock[routes.sources] * sent
        np.maximum.at(free, routes.leg_links, ready[routes.leg_routes])
        starts = np.maximum.reduceat(free[routes.leg_links], routes.first_legs)
        leg_bytes = (sizes * nbytes)[routes.leg_routes] * routes.leg_shares
        load = np.bincount(routes.leg_links, leg_bytes, len(free))
        link_bytes += load
        free += load / bandwidths

        # Data cuts through the chips on its way, so hop time and wire time overlap.
        drained = np.maximum.reduceat(free[routes.leg_links], routes.first_legs)
        landings = np.maximum(drained, starts + routes.hops * network.slice.hop_seconds) * sent
        np.maximum.at(clock, routes.targets, landings)

        landed = float(landings.max())
        spans[index].append((float(starts[sent].min()), landed))
        # Rounded, so that the order of a sum cannot break a tie.
        heapq.heappush(turns, (float(f"{landed:.9e}"), index))
    return Outcome(float(clocks.max(initial=0)), link_bytes, free, spans)
