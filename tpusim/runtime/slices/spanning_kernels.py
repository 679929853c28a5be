"""The rendezvous at a kernel that reaches other chips: they run it together, on the links."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from tpusim.engines import fast
from tpusim.engines.diagnosis import InheritedGarbage
from tpusim.engines.kernel_launch import SliceLaunch
from tpusim.engines.kernel_record import Record
from tpusim.engines.slice_replay import joined
from tpusim.ici.links import Links
from tpusim.runtime.execution import Execution
from tpusim.runtime.garbage import share_causes

Runner = Callable[[SliceLaunch], list[Record]]


def is_at_spanning_kernel(execution: Execution) -> bool:
    return execution.is_at_kernel and execution._program().symbols.spans_chips


def run_together(executions: Sequence[Execution], links: Links, engine: str | Runner) -> None:
    """Every chip of the mesh, in its order, is at the same kernel."""
    try:
        _run_on(engine, executions, links)
    except InheritedGarbage:
        if not sum(execution.take_zeros() for execution in executions):
            raise
        _run_on(engine, executions, links)


def pass_device_barrier(executions: Sequence[Execution]) -> None:
    """The chips wait for the last of them, unless the kernel keeps them in step by itself."""
    if not executions[0]._program().kernel.skips_device_barrier:
        last = max(execution.device.cycle for execution in executions)
        for execution in executions:
            execution.device.cycle = last


def launch_together(
    executions: Sequence[Execution], links: Links, *, zeros_for_shapes: bool = False
) -> SliceLaunch:
    pass_device_barrier(executions)
    launches = [execution.launch(zeros_for_shapes=zeros_for_shapes) for execution in executions]
    share_causes([execution._garbage for execution in executions])
    return SliceLaunch.of(launches, links)


def finish_together(executions: Sequence[Execution], launch: SliceLaunch, run: Runner) -> None:
    """`run` takes the launch to its end, which is when the links change."""
    links_before, own = deepcopy(launch.links), []
    for execution, chip, record in zip(executions, launch.chips, run(launch), strict=True):
        execution.retire(record)
        own.append(replace(execution.device.kernels[-1].replay, spans=chip.spans))
    replays = joined(own, [chip.start for chip in launch.chips], links_before)
    for kernels, replay in zip((x.device.kernels for x in executions), replays, strict=True):
        kernels[-1] = kernels[-1]._replace(replay=replay)
    for execution in executions:  # only now, since waiting for the SparseCores replays the kernel
        execution.resume()


def _run_on(engine: str | Runner, executions: Sequence[Execution], links: Links) -> None:
    if engine == "stepped":
        from tpusim.engines import stepped

        # Timing alone raises if control flow would depend on the zeros that stand in.
        if not (computes := executions[0]._computes()):
            fast.run_on_slice(launch_together(executions, deepcopy(links)))
        launch = launch_together(executions, links, zeros_for_shapes=True)
        finish_together(executions, launch, partial(stepped.run_on_slice, prints=computes))
    else:
        runner = fast.run_on_slice if isinstance(engine, str) else engine
        finish_together(executions, launch_together(executions, links), runner)
