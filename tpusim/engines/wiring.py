"""The pipes that a kernel's cores reach: one chip's, or those of a slice's chips and its links."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.dma_queues import DmaQueues
from tpusim.ici.links import Links
from tpusim.ici.network import Network, route
from tpusim.ici.topology import Slice
from tpusim.memory.pipes import DMA_LANE, LANES_A_LINK, Pipe, make_links
from tpusim.structs import StructArray

_NO_PATHS, _NO_CYCLES = np.zeros((1, 1, 0), np.int64), np.zeros(1, np.int64)


class Wiring(NamedTuple):
    """The first fields of a `Control`."""

    pipes: StructArray[Pipe]
    routes: NDArray[np.int64]
    paths: NDArray[np.int64]
    hop_cycles: int
    links_open: NDArray[np.int64]


def wire_chip(queues: DmaQueues, cores: int) -> Wiring:
    """An engine updates the chip's own pipes."""
    return Wiring(queues.pipes, queues.routes[:cores], _NO_PATHS, 0, _NO_CYCLES)


def wire_slice(links: Links, chips: Sequence[tuple[DmaQueues, int]], cores: int) -> Wiring:
    """`chips` has each one's queues and first cycle. An engine updates copies, for `keep`."""
    (queues, starts), slice_ = zip(*chips, strict=True), links.slice
    chip, each = queues[0].chip, len(queues[0].pipes)
    cables = make_links(chip, slice_.link_bandwidth, links.free)
    paths = _paths(slice_, tuple(links.chips.tolist()))
    return Wiring(
        Pipe.view(np.concatenate([*(x.pipes for x in queues), cables])),
        np.concatenate([x.routes[:cores] + number * each for number, x in enumerate(queues)]),
        np.where(paths < 0, paths, LANES_A_LINK * paths + len(queues) * each),
        round(slice_.hop_seconds * chip.clock_hz),
        np.array(starts, np.int64) + round(slice_.launch_seconds * chip.clock_hz),
    )


def keep(pipes: StructArray[Pipe], links: Links, queues: Sequence[DmaQueues]) -> None:
    """Leave the chips' queues and the links as a finished kernel has left its copies of them."""
    each = len(queues[0].pipes)
    for number, own in enumerate(queues):
        own.pipes[:] = pipes[number * each : (number + 1) * each]
    cables = pipes[len(queues) * each + DMA_LANE :: LANES_A_LINK]
    links.free[:] = cables["free"][:, 0]
    links.kernel_bytes += cables["moved_bytes"]


@lru_cache(maxsize=16)
def _paths(slice_: Slice, chips: tuple[int, ...]) -> NDArray[np.int64]:
    """The links from each device to each other, as `[sender, receiver, hop]`, and then -1s."""
    sources, targets = np.repeat(chips, len(chips)), np.tile(chips, len(chips))
    moves, network = slice_.shortest_moves(sources, targets), Network(slice_, slice_.shape)
    routes = route(network, sources, moves, np.zeros_like(sources))
    paths = np.full((len(sources), routes.hops.max()), -1)
    hops = np.arange(len(routes.leg_links)) - routes.first_legs[routes.leg_routes]
    paths[routes.leg_routes, hops] = routes.leg_links
    return paths.reshape(len(chips), len(chips), -1)
