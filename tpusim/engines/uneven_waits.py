"""Keeps running the `lang` kernels that take each wait to be for one whole copy, of any size."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tpusim.compiler.vliw.program import Program
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.fast import run_in_lockstep
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.kernel_launch import KernelLaunch, lacks_arrays
from tpusim.errors import Error
from tpusim.ir import Buffer, Op, ops
from tpusim.ir.source_locations import collected_warnings, warn_portability


def with_working_waits(launch: KernelLaunch) -> KernelLaunch:
    """The launch as it is, unless it faults and would not if its semaphores counted copies."""
    program = launch.program
    if program.symbols.spans_chips or not (wait := _uneven_wait(program)) or _runs(launch):
        return launch
    lenient = launch._replace(program=replace(program, symbols=program.symbols.counting_copies()))
    if not _runs(lenient):
        return launch
    warn_portability(
        f"{program.kernel.name} runs only if each wait on {wait.windows[0].buffer.name} takes one "
        "whole copy, but a TPU's DMA semaphores count bytes; wait with a copy of the same size as "
        "the one that was started",
        wait.source,
    )
    return lenient


def _uneven_wait(program: Program) -> Op | None:
    """A wait that may count copies, and whose size is not that of every copy on its semaphores."""
    sizes: defaultdict[Buffer, set[int | None]] = defaultdict(set)
    waits = [op for op in program.symbols.ops if isinstance(op, ops.DmaWait) and op.or_one_copy]
    for op in program.symbols.ops if waits else ():
        if isinstance(op, ops.DmaStart):
            sizes[op.windows[-1].buffer].add(op.unit_bytes)
    return next((op for op in waits if sizes[op.windows[0].buffer] - {op.unit_bytes}), None)


def _runs(launch: KernelLaunch) -> bool:
    try:
        with collected_warnings():
            try:
                Timing(launch).finish()
            except NeedsValues:
                _run_on_copies(launch)
    except Error:
        return False
    return True


def _run_on_copies(launch: KernelLaunch) -> None:
    from tpusim.engines.fast.value_pass import make_workers

    if lacks_arrays(launch):
        return  # the run itself will ask for values
    copies = {id(array): np.array(array) for array in launch.arrays}  # aliases stay aliases
    trial = KernelLaunch(*launch[:2], [copies[id(x)] for x in launch.arrays], launch.queues)
    run_in_lockstep(timing := Timing(trial, lockstep=True), make_workers(trial), prints=False)
    timing.finish()
