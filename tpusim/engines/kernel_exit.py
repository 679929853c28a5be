"""What a kernel leaves undone, which is known only once every core has finished."""

import numpy as np

from tpusim.engines import faults
from tpusim.engines.diagnosis import raise_fault
from tpusim.engines.faults import Fault
from tpusim.engines.kernel_launch import AnyLaunch
from tpusim.engines.ordering_faults import core_name
from tpusim.engines.shared_state import ADDED, MAX_PENDING, TAKEN, Control, one_chip, pending_dmas
from tpusim.ir.source_locations import warn_portability


def check_finish(launch: AnyLaunch, control: Control) -> None:
    for number, chip in enumerate(launch.chips):
        if chip.shadows:
            chip.shadows.finished = one_chip(control, number)
    for number in control.reused.nonzero()[0].tolist():
        op = launch.program.symbols.ops[number]
        warn_portability(
            f"in {launch.program.kernel.name}, {op.windows[0].buffer.name} is written before the "
            "wait for this copy from it. Here the copy had ended by the last barrier, but a TPU "
            "does not promise that; wait for it first",
            op.source,
        )
    if not control.ends.any():  # an empty ring starts again from 0
        return
    for core, dma in pending_dmas(control):
        fault = Fault.zeros(1)[0]
        fault["kind"], fault["core"], fault["home"] = faults.NEVER_AWAITED, dma["sender"], core
        fault["source"], fault["remaining"] = dma["source"], dma["remaining"]
        fault["window"] = dma["window"] + 1
        raise_fault(launch, fault)
    _warn_of_signals_left(launch, control)


def _warn_of_signals_left(launch: AnyLaunch, control: Control) -> None:
    program, ends = launch.program, control.ends
    for core, semaphore in np.argwhere(ends[..., TAKEN] < ends[..., ADDED]):
        places = np.arange(*ends[core, semaphore]) % MAX_PENDING
        left = control.pending[core, ...][semaphore, ...][places]
        if len(signals := left[(left["window"] < 0) & (left["amount"] > 0)]):
            op = program.symbols.ops[signals["source"][0]]
            on_core = f" on {name}" if (name := core_name(launch, int(core))) else ""
            warn_portability(
                f"{program.kernel.name} ends with the semaphore {op.windows[0].buffer.name} at "
                f"{signals['amount'].sum()}{on_core}, and a TPU needs it to be zero; wait for all "
                "that is signalled",
                op.source,
            )
