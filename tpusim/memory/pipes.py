"""The pipes that DMAs travel, and the one rule by which DMAs share them.

A DMA may begin some latency after it is started; the latencies of several overlap. A write to HBM
is also held back while it is gathered, and its bytes cost more than a read's.

A DMA's tiles are striped round-robin over the pipe's channels. Each of its *runs*, the groups of
tiles that are contiguous in HBM, costs extra, which those channels share evenly. A channel serves
one DMA at a time, in the order they were started (the lower core first, within a cycle), for a
whole number of cycles. A DMA is done when all its channels have served it and every earlier DMA on
its pipe is done.

A link between chips is two pipes of one channel. One is for DMAs, and the other for signals, which
on a real link would slip between a DMA's packets.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.jit import inlined
from tpusim.structs import Struct, StructArray

MAX_CHANNELS = 64
MAX_PREFETCHED_ARRAYS = 63
_CREDITS_PER_BYTE = 4096  # a rate is counted in fractions of a byte, so that it stays an integer

HBM_ROUTE, CMEM_READ_ROUTE, CMEM_WRITE_ROUTE, LOCAL_ROUTE = range(4)
DMA_LANE, SIGNAL_LANE = range(2)  # of a link
LANES_A_LINK = 2


class Pipe(Struct):
    latency_cycles: int
    channels: int
    credits_per_cycle: int
    run_bytes: int
    write_latency_cycles: int
    write_hold: float
    write_cost: float
    busy_cycles: int  # summed over the channels
    moved_bytes: int  # counted on links alone
    last_done: int
    prefetched_bytes: int  # that have crossed it ahead of the kernel, and wait on the chip
    prefetched_arrays: int  # a bit for each of the kernel's arrays that they may belong to
    prefetched_route: int  # from where they wait
    free: Annotated[NDArray[np.int64], (MAX_CHANNELS,)]  # each channel's first free cycle


class Leg(Struct):
    """A transfer's load on one pipe. A copy between chips has a leg at each end and on each link.

    Its tiles and runs are a quotient and a remainder by the channels that it uses.
    """

    pipe: int
    begins: int  # the first cycle after its latency
    bytes: int
    first_channel: int
    channels: int
    tiles_each: int
    tiles_over: int
    runs_each: int
    runs_over: int
    tile_cost_bytes: int
    cycles: int  # summed over the channels
    due: int


def make_pipes(chip: Chip, cores: int) -> tuple[StructArray[Pipe], NDArray[np.int64]]:
    """Idle pipes, and which of them each core takes on each route."""
    devices = 1 if chip.cores_share_hbm else chip.cores
    pipes = Pipe.zeros(2 + 2 * cores)  # CMEM's two, then each core's local one, then HBM's
    local, hbm = pipes[: 2 + cores], pipes[2 + cores :]
    local["channels"] = local["write_cost"] = 1
    local_latency = round(chip.local_dma_latency_seconds * chip.clock_hz)
    local["latency_cycles"] = local["write_latency_cycles"] = local_latency
    hbm["channels"], hbm["run_bytes"] = chip.hbm_channels, chip.hbm_run_bytes
    hbm["latency_cycles"] = round(chip.dma_latency_seconds * chip.clock_hz)
    write_seconds = chip.dma_latency_seconds + chip.dma_write_delay_seconds
    hbm["write_latency_cycles"] = round(write_seconds * chip.clock_hz)
    hbm["write_cost"], hbm["write_hold"] = chip.hbm_write_cost, chip.dma_write_hold

    bandwidths = [chip.cmem_read_bandwidth, chip.cmem_write_bandwidth]
    bandwidths += [chip.vmem_bandwidth] * cores
    bandwidths += [chip.hbm_bandwidth * chip.hbm_efficiency / devices] * cores
    credits = np.array(bandwidths) / chip.clock_hz / pipes["channels"] * _CREDITS_PER_BYTE
    pipes["credits_per_cycle"] = np.rint(credits).clip(1, 1 << 50)
    routes = [(2 + cores + core % devices, 0, 1, 2 + core) for core in range(cores)]
    return pipes, np.array(routes, np.int64)


def make_links(chip: Chip, bandwidth: float, free: NDArray[np.int64]) -> StructArray[Pipe]:
    """The pipes of each link in turn. Its lane for DMAs is busy until its cycle in `free`."""
    links = Pipe.zeros(LANES_A_LINK * len(free))
    for_dmas = links[DMA_LANE::LANES_A_LINK]
    links["channels"], for_dmas["last_done"], for_dmas["free"][:, 0] = 1, free, free
    links["credits_per_cycle"] = max(round(bandwidth / chip.clock_hz * _CREDITS_PER_BYTE), 1)
    return links


@inlined
def share_bytes(pipe: Pipe, leg: Leg, turn: int) -> int:
    """A DMA's load on the channel that is `turn` places after its first one."""
    tiles = leg.tiles_each + (turn < leg.tiles_over)
    runs = leg.runs_each * pipe.channels + leg.runs_over
    return tiles * leg.tile_cost_bytes + runs * pipe.run_bytes // leg.channels


@inlined
def cycles_to_move(pipe: Pipe, size_bytes: int) -> int:
    return (size_bytes * _CREDITS_PER_BYTE + pipe.credits_per_cycle - 1) // pipe.credits_per_cycle


@inlined
def write_latency(pipe: Pipe, leg: Leg) -> int:
    """A write is gathered before it is queued, so a short one is held back less."""
    held = int(pipe.write_hold * cycles_to_move(pipe, share_bytes(pipe, leg, 0)))
    return min(pipe.latency_cycles + held, pipe.write_latency_cycles)
