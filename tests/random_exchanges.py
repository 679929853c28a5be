"""Random kernels in which chips pass blocks to one another, each with what NumPy expects."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import tpusim
from tests.strategies import chips
from tpusim import Shape, pod
from tpusim import lang as tl

DMA, REGULAR = tl.SemaphoreType.DMA, tl.SemaphoreType.REGULAR
SPACES = {"VMEM": tl.VMEM, "HBM": tl.HBM, "CMEM": tl.CMEM}
ROWS = 24


class Round(NamedTuple):
    shifts: list[int]  # a copy goes this many chips on for each, all at once
    source: str
    target: str
    rows: int
    lag: int  # nanoseconds for each place in the ring, so that the chips drift apart
    crosses_cores: bool


class Exchange(NamedTuple):
    chip: tpusim.Chip
    topology: tuple[int, int]
    cores: int
    columns: int
    own_barrier: bool
    rounds: list[Round]

    @property
    def chips(self):
        return math.prod(self.topology)

    def expected(self, x):
        held = x.reshape(self.chips, self.cores, ROWS, self.columns).copy()
        for each in self.rounds:
            sent = held[:, :, : each.rows].copy()
            for shift in each.shifts:
                held[:, :, : each.rows] += np.roll(sent, (shift, each.crosses_cores), (0, 1))
        return held.reshape(x.shape)

    def __call__(self, x):
        return pod.per_chip(self.on_shard, ["ring"], ["ring"], mesh={"ring": self.chips})(x)

    def on_shard(self, x):
        block, scratch = (ROWS, self.columns), [tl.VMEM((ROWS, self.columns), np.int32)]
        for each in self.rounds:
            count = len(each.shifts)
            scratch += [SPACES[each.source]((self.cores, *block), np.int32)]
            scratch += [SPACES[each.target]((self.cores, count, *block), np.int32), DMA, DMA]
        spec = tl.BlockSpec(block, lambda core: (core, 0))
        return tl.kernel(
            self.body,
            Shape(x.shape, np.int32),
            grid=self.cores,
            in_specs=[spec],
            out_specs=spec,
            scratch_shapes=scratch,
            dimension_semantics=["parallel"],
        )(x)

    def body(self, x_ref, out_ref, staged, *scratch):
        me, core = tl.axis_index("ring"), tl.program_id(0)
        if self.own_barrier:
            for other in range(self.chips):
                tl.semaphore_signal(tl.get_barrier_semaphore(), device_id=other)
            tl.semaphore_wait(tl.get_barrier_semaphore(), self.chips)
        out_ref[...] = x_ref[...]
        for number, each in enumerate(self.rounds):
            source, targets, sent, received = scratch[4 * number : 4 * number + 4]
            peer = (core + each.crosses_cores) % self.cores
            tl.delay(each.lag * ((me + number) % self.chips))
            tl.sync_copy(out_ref, source.at[core])
            copies = [
                tl.make_async_remote_copy(
                    source.at[core, : each.rows],
                    targets.at[peer, at, : each.rows],
                    sent,
                    received,
                    (me + shift) % self.chips,
                    core_index=peer if each.crosses_cores else None,
                )
                for at, shift in enumerate(each.shifts)
            ]
            for copy in copies:
                copy.start()
            for copy in copies:
                copy.wait_send()
            tl.sync_copy(x_ref, source.at[core])  # which must not change what was sent
            for copy in copies:
                copy.wait_recv()
            for at in range(len(copies)):
                tl.sync_copy(targets.at[core, at, : each.rows], staged.at[: each.rows])
                out_ref[: each.rows] += staged[: each.rows]


@st.composite
def exchanges(draw, topologies=((2, 1), (3, 1), (2, 2), (1, 4), (2, 3))):
    links = {
        "ici_link_bandwidth": st.sampled_from([1e10, 4.5e10, 1e12]),
        "ici_hop_seconds": st.sampled_from([0, 2e-8, 2e-7]),
        "ici_launch_seconds": st.sampled_from([0, 3e-7]),
        "ici_wrap_chips": st.sampled_from([3, 4, 16]),
    }
    chip = tpusim.chip(draw(chips(sizes=(8,))), **draw(st.fixed_dictionaries(links)))
    topology, spaces = draw(st.sampled_from(topologies)), st.sampled_from(list(SPACES))
    shifts = st.lists(st.integers(0, math.prod(topology) - 1), min_size=1, max_size=3)
    rows, lags = st.sampled_from([8, 16, 24]), st.sampled_from([0, 7, 150])
    rounds = st.lists(st.builds(Round, shifts, spaces, spaces, rows, lags), min_size=1, max_size=3)
    cores, columns = draw(st.integers(1, chip.cores)), draw(st.sampled_from([128, 384]))
    return Exchange(chip, topology, cores, columns, draw(st.booleans()), draw(rounds))
