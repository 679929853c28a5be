"""The state that both engines keep during a kernel: scalar registers, SMEM and semaphores.

The cores of a kernel that spans chips are numbered chip by chip.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.faults import MAX_CORES, Fault
from tpusim.jit import inlined
from tpusim.memory.pipes import Leg, Pipe
from tpusim.memory.windows import ORIGIN_LENGTH, Window
from tpusim.structs import Struct, StructArray

NEVER = 2**62
MAX_PENDING = 1024  # DMAs or signals on one semaphore that have not been waited for

Scalars = NDArray[np.int32]  # scalar registers or SMEM
WORD, POISON = range(2)  # their last axis
TAKEN, ADDED = range(2)  # the ends of a semaphore's ring

TRAFFIC = ("hbm_read", "hbm_write", "cmem_read", "cmem_write")


class Pending(Struct):
    """A DMA or a signal, from when it is issued until it has been waited for."""

    window: int  # a DMA's source, which its target follows; -1 for a signal
    source: int  # the op
    sender: int  # the core that issued it
    receiver: int  # the core that it names, though a fence waits in its sender's ring
    remaining: int  # grid steps in the core's span
    started: int
    due: int  # when it will be done
    done: int  # the same, but NEVER until the stepped engine has finished serving it
    amount: int  # that has not been taken yet
    earliest: int  # when it may be done, as its hops and the legs served so far allow
    legs_left: int  # that the stepped engine has not served
    origins: Annotated[NDArray[np.int64], (2, ORIGIN_LENGTH)]
    clock: Annotated[NDArray[np.int32], (MAX_CORES,)]  # its sender's vector clock


class Decoded(Struct):
    """The operands of the last control instruction."""

    semaphore: int
    place: int  # in that semaphore's ring, of the DMA or signal that it issued
    owner: int  # the core whose ring that is
    leg_count: int  # of the DMA or signal, in `Control.legs`
    shortfall: int  # what a wait lacks even once all that is pending has arrived
    origins: Annotated[NDArray[np.int64], (3, ORIGIN_LENGTH)]  # of its windows


class Control(NamedTuple):
    pipes: StructArray[Pipe]  # each chip's, and then the links
    routes: NDArray[np.int64]  # [core, route]: a pipe
    paths: NDArray[np.int64]  # [chip, chip, hop]: a link's first pipe, or -1 past the last hop
    hop_cycles: int
    links_open: NDArray[np.int64]  # [chip]: the first cycle in which its DMAs may use a link
    signal_cycles: int
    chip_cores: int  # on each chip
    windows: StructArray[Window]
    sregs: Scalars  # [core, register]
    smem: Scalars  # [core, address]
    pending: StructArray[Pending]  # [core, semaphore, place in its ring]
    ends: NDArray[np.int64]  # [core, semaphore, end]
    clocks: NDArray[np.int32]  # [core, core]: each core's vector clock
    barriers: NDArray[np.int64]  # [core]: the cycle in which it last passed one
    reused: NDArray[np.int64]  # [op]: whether that DMA's source was written before its wait
    history: NDArray[np.int32]  # [chip, cell, its core, read or write, its clock or its access]
    visits: NDArray[np.int32]  # [core, output block]: 1 + the steps left when it wrote that, or 0
    traffic: NDArray[np.int64]  # [chip, kind]
    stalls: NDArray[np.int64]  # [core, op]: cycles
    runs: NDArray[np.int64]  # [core, basic block]
    legs: StructArray[Leg]
    decoded: StructArray[Decoded]  # one record
    fault: StructArray[Fault]  # one record


@inlined
def chip_of(core: int, control: Control) -> int:
    """Dividing is slow, and this is on the timing pass's hot path."""
    return 0 if core < control.chip_cores else core // control.chip_cores


def one_chip(control: Control, chip: int) -> Control:
    """A view in which the marks of what was written and the counters are one chip's."""
    if len(control.traffic) == 1:
        return control
    cores = slice(chip * control.chip_cores, (chip + 1) * control.chip_cores)
    return control._replace(
        history=control.history[chip : chip + 1],
        visits=control.visits[cores],
        traffic=control.traffic[chip : chip + 1],
        stalls=control.stalls[cores],
        runs=control.runs[cores],
    )


def pending_dmas(control: Control) -> list[tuple[int, Pending]]:
    """The DMAs not yet waited for, with their cores, oldest first."""
    found = [
        (int(core), control.pending[core, semaphore, place % MAX_PENDING])
        for core, semaphore in np.argwhere(control.ends[..., TAKEN] < control.ends[..., ADDED])
        for place in range(*control.ends[core, semaphore])
    ]
    dmas = [(core, entry) for core, entry in found if entry["window"] >= 0]
    return sorted(dmas, key=lambda item: (item[1]["started"], item[0]))
