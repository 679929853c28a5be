"""The chip that the debugger shows, kernel by kernel. On a slice, the others keep up unseen."""

from collections.abc import Sequence
from contextlib import redirect_stdout

from tpusim.engines.kernel_launch import AnyLaunch, SliceLaunch
from tpusim.engines.stepped.machine import Machine
from tpusim.runtime.compiled import Argument, Compiled
from tpusim.runtime.execution import Execution
from tpusim.runtime.options import Options
from tpusim.runtime.slices import spanning_kernels
from tpusim.runtime.slices.chip_inputs import sharded_inputs
from tpusim.runtime.slices.slice_execution import SliceExecution


class Focus:
    """A lone chip."""

    def __init__(self, own: Execution) -> None:
        self.own = own
        self.whole: Execution | SliceExecution = own

    @property
    def cycle(self) -> int:
        """In which the next kernel starts, or the program ends."""
        return self.own.device.cycle

    @property
    def idle_reason(self) -> str:
        """Why the chip runs no kernel until then."""
        return self.own.device.sparsecores.wait_text(self.cycle)

    def launch(self) -> AnyLaunch:
        return self.own.launch(zeros_for_shapes=True)

    def finish(self, machine: Machine) -> None:
        self.own.finish(machine.records()[0])

    def run_fast(self) -> None:
        self.own.run_kernel("fast")


class _SliceFocus(Focus):
    def __init__(self, whole: SliceExecution, chip: int) -> None:
        super().__init__(whole.executions[chip])
        self.whole = self._slice = whole
        self._chip, self._all = chip, list(whole.executions.values())
        self._catch_up()

    @property
    def cycle(self) -> int:
        return self._slice.cycle if self.own.done else super().cycle

    @property
    def idle_reason(self) -> str:
        device = self.own.device
        for op in (x.op for x in device.exchanges if x.stall_cycles and x.end == self.cycle):
            return f"waiting for the {op.opcode} at {op.source}, which ends in cycle {self.cycle:,}"
        if any(job.end == self.cycle for job in device.sparsecores.jobs):
            return super().idle_reason
        awaited = "finish" if self.own.done else "reach this kernel"
        return f"waiting for the other chips to {awaited}, until cycle {self.cycle:,}"

    def launch(self) -> AnyLaunch:
        if self._chip in self._slice.runnable:
            return super().launch()
        return spanning_kernels.launch_together(self._all, self._slice.links, zeros_for_shapes=True)

    def finish(self, machine: Machine) -> None:
        if isinstance(machine.launch, SliceLaunch):
            spanning_kernels.finish_together(self._all, machine.launch, lambda _: machine.records())
        else:
            super().finish(machine)
        self._catch_up()

    def run_fast(self) -> None:
        if self._chip in self._slice.runnable:
            super().run_fast()
        else:
            self._slice.run_kernels("fast")
        self._catch_up()

    def _catch_up(self) -> None:
        """Run the other chips until this one can start a kernel, or all have finished."""
        self._slice.advance()
        with redirect_stdout(None):
            while self._slice.runnable and self._chip not in self._slice.runnable:
                self._slice.run_kernels("fast")
        if spanning_kernels.is_at_spanning_kernel(self.own):
            spanning_kernels.pass_device_barrier(self._all)


def focus_on(compiled: Compiled, args: Sequence[Argument], options: Options, chip: int) -> Focus:
    """At the program's start."""
    if compiled._partition is None:
        return Focus(Execution(compiled, args, options))
    inputs = sharded_inputs(compiled, args, every_chip=True)
    return _SliceFocus(SliceExecution(compiled, inputs, options), chip)
