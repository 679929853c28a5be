"""`debug`: the stepped machine, to move through a program in either direction and look inside."""

from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from tpusim import sparsecore
from tpusim.debugger import dma_state, snapshots
from tpusim.debugger.focus import Focus, focus_on
from tpusim.debugger.stepper import Stepper
from tpusim.engines import fast_forward
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.kernel_launch import cores_of
from tpusim.engines.shared_state import NEVER
from tpusim.engines.stepped.machine import Machine
from tpusim.errors import Error
from tpusim.ir import Space
from tpusim.mxu.probe import Registers, read_registers
from tpusim.numerics.integers import is_integer
from tpusim.runtime.compiled import compile_for, with_own_scopes
from tpusim.runtime.execution import Execution
from tpusim.runtime.offload import Offload
from tpusim.runtime.options import check_options
from tpusim.runtime.result import Result
from tpusim.runtime.run import result_of
from tpusim.runtime.warning_log import WarningLog
from tpusim.trace.arguments import Program, admit_arguments, flat_program

if TYPE_CHECKING:
    from tpusim.sparsecore.tile_stepper import Stepper as SparseStepper

# Roughly, in stepped cycles: what a hand-over costs, and how much faster the fast engine is.
_HAND_OVER_CYCLES, _FAST_CYCLES_A_STEP = 1000, 50


def debug(fn: Program, *args: object, **run_options: Any) -> "Debugger":
    """The stepped machine at cycle 0 of `fn(*args)`. The options are those of `run`."""
    fn, args = flat_program(fn, args)
    options, admitted = check_options(**run_options), admit_arguments(args)
    compiled = with_own_scopes(compile_for(fn, admitted, options))
    return Debugger(partial(focus_on, compiled, admitted, options))


class Debugger:
    """At `cycle`, the cycles before it have run and `bundle` is about to issue.

    A move stops at the program's end. One that meets a fault of the kernel stops in the cycle of
    the fault, and raises it. The views show one core, which `chip` and `core` choose.
    """

    def __init__(self, start: Callable[[int], Focus]) -> None:
        self._start, self._focus, self._chip, self._core = start, start(0), 0, 0
        self._log = WarningLog(self._execution.options.strict, self._execution.compiled._findings)
        self._result: Result | None = None
        self._offloads: list[Offload] | None = None
        self._waiting_at: int | None = None  # the cycle, while the chip waits between kernels
        if self._execution.timing_only:  # shapes are stepped as zeros, which must control nothing
            try:
                self._result = self.result
            except NeedsValues:
                raise
            except Error:
                pass  # the machine will get there
        self._hand_over(0)
        self._waiting_at = 0 if self._focus.cycle else None

    def step(self, n: int = 1) -> Self:
        """Run `n` cycles, one clock at a time. `debug_print` prints."""
        with self._log.recording():
            self._run_to(self.cycle + _count(n, "the number of cycles"), seeks=False)
        return self

    def seek(self, cycle: int) -> Self:
        """Go to a cycle, forwards or backwards, by the quickest way. Nothing is printed."""
        cycle = _count(cycle, "a cycle")
        if cycle < self.cycle:
            ends = [kernel.end for kernel in self._execution.device.kernels]
            if ends and cycle < ends[-1]:  # the arrays of earlier kernels are gone
                self._focus = self._run_fast(sum(end <= cycle for end in ends))
            self._hand_over(0)
        with self._log.recording():
            self._run_to(cycle, seeks=True)
        return self

    def seek_step(self, *indices: int, kernel: int | None = None) -> Self:
        """Go to where a grid step begins, and show the core that runs it.

        `kernel` counts the program's kernels from 0, and is the current one by default.
        """
        kernel = self.kernel if kernel is None else _count(kernel, "a kernel's number")
        indices = tuple(_count(index, "a grid index") for index in indices)
        focus = self._run_fast(kernel)
        if focus.own.done:
            count = len(focus.own.device.kernels)
            raise Error(f"there is no kernel {kernel}; the program has {count}, counted from 0")
        launch = focus.launch()
        cycle, core = fast_forward.cycle_of_step(launch, indices, self._chip % len(launch.chips))
        self.seek(cycle).core = core
        return self

    def run_until(self, predicate: Callable[[Self], object]) -> Self:
        """Step until `predicate(self)` holds, which may be at once, or to the end."""
        if not callable(predicate):
            raise Error(f"run_until takes a function of the debugger, not {predicate!r}")
        while not self.done and not predicate(self):
            self.step()
        return self

    @property
    def cycle(self) -> int:
        """Counted from the start of the program."""
        if self._waiting_at is not None:
            return self._waiting_at
        return self._focus.cycle if self._execution.done else self._machine.cycle

    @property
    def done(self) -> bool:
        return self._execution.done and self._waiting_at is None

    @property
    def kernel(self) -> int:
        """Which of the program's kernels is running, from 0."""
        return len(self._execution.device.kernels) - self._execution.done

    @property
    def chip(self) -> int:
        """On a slice, in the mesh's row-major order. Choosing another keeps the cycle."""
        return self._chip

    @chip.setter
    def chip(self, number: int) -> None:
        slice_, cycle = self._execution.options.slice, self.cycle
        if _count(number, "a chip's number") >= (chips := slice_.chips if slice_ else 1):
            raise Error(f"there is no chip {number}; this run has {chips}, counted from 0")
        if number != self._chip:
            self._chip, self._offloads = int(number), None
            self._focus = self._run_fast(0)
            self._hand_over(0)
            with self._log.recording():
                self._run_to(cycle, seeks=True)

    @property
    def core(self) -> int:
        return self._core

    @core.setter
    def core(self, number: int) -> None:
        if _count(number, "a core's number") >= (cores := self._execution.options.cores):
            raise Error(f"there is no core {number}; this run has {cores}, counted from 0")
        self._core = int(number)

    @property
    def grid_step(self) -> tuple[int, ...] | None:
        """None before the core's first step and after its last."""
        if self._is_idle:
            return None
        chip, span = cores_of(self._machine.launch)[self._shown]
        program = chip.program
        remaining = int(self._stepper.sregs[self._shown, program.remaining_sreg])
        basic_block = self._machine.cores["basic_block"][self._shown]
        if remaining <= 0 or basic_block < program.cfg.loop_headers[0]:
            return None
        return span.indices(program.kernel, span.steps - remaining)

    @property
    def bundle(self) -> tuple[snapshots.Instruction, ...]:
        """What issues in this cycle. It is empty while the core only lets latencies pass."""
        return () if self._is_idle else snapshots.bundle(self._machine, self._shown)

    @property
    def stall(self) -> str | None:
        """Why the bundle cannot issue in this cycle, if it cannot."""
        if self._waiting_at is not None:
            return self._focus.idle_reason
        wait = None if self._is_idle else dma_state.stalled_on(self._machine, self._shown)
        return wait and dma_state.stall_text(self._machine, wait)

    @property
    def dmas(self) -> tuple[dma_state.Dma, ...]:
        """The core's DMAs in flight, oldest first: those to it, and those to other chips."""
        own = () if self._is_idle else dma_state.of_core(self._machine, self._shown)
        return tuple(dma_state.describe(self._machine, dma) for dma in own)

    @property
    def mxu(self) -> tuple[Registers, ...]:
        """The registers of every PE, for each of the core's MXUs."""
        count = 0 if self._is_idle else self._machine.program.chip.mxus
        units = range(self._shown * count, (self._shown + 1) * count)
        return tuple(read_registers(self._machine.mxus.mesh, unit) for unit in units)

    @property
    def vregs(self) -> dict[int, snapshots.Vreg]:
        """The vregs that the current basic block has written, by number."""
        return {} if self._is_idle else snapshots.vregs(self._machine, self._shown)

    @property
    def vmem(self) -> snapshots.Memory:
        return self._memory(Space.VMEM)

    @property
    def smem(self) -> snapshots.Memory:
        return self._memory(Space.SMEM)

    @property
    def cmem(self) -> snapshots.Memory:
        return self._memory(Space.CMEM)

    @property
    def sparsecore(self) -> "SparseStepper | None":
        """The SparseCores in this cycle, if they have a job. It counts from the job's start."""
        if self._offloads is None:
            self._offloads = self._run_fast(NEVER).own.device.sparsecores.jobs
        for job in (job for job in self._offloads if job.start <= self.cycle < job.end):
            stepper = sparsecore.debug(job.job, self._execution.options.chip, load=job.load)
            stepper.seek(self.cycle - job.start)
            return stepper
        return None

    @property
    def result(self) -> Result:
        """What `run` gives. Before the end, the fast engine finds it and the debugger stays put."""
        if self._result is None:
            finished = self._focus if self.done else self._run_fast(NEVER)
            self._result = result_of(finished.whole, self._log)
        return self._result

    def __repr__(self) -> str:
        return f"<Debugger at cycle {self.cycle}{', done' if self.done else ''}>"

    @property
    def _machine(self) -> Machine:
        return self._stepper.machine

    @property
    def _execution(self) -> Execution:
        return self._focus.own

    @property
    def _cores(self) -> range:
        """The machine's numbers for this chip's cores. It holds other chips' in some kernels."""
        count = self._machine.control.chip_cores
        first = self._chip * count % len(self._machine.cores)
        return range(first, first + count)

    @property
    def _shown(self) -> int:
        return self._cores[min(self._core, len(self._cores) - 1)]

    @property
    def _is_idle(self) -> bool:
        """Whether this kernel has no work for the core shown."""
        return self._core >= len(self._cores) or self._waiting_at is not None

    def _memory(self, space: Space) -> snapshots.Memory:
        idle = self._is_idle and space is not Space.CMEM
        buffers = [] if idle else snapshots.buffers_in(self._machine, space)
        readers = {b.name: partial(self._read, b.name, space) for b in buffers}
        return snapshots.Memory(space, readers)

    def _read(self, name: str, space: Space) -> snapshots.Contents:
        for buffer in snapshots.buffers_in(self._machine, space):
            if buffer.name == name and (space is Space.CMEM or not self._is_idle):
                return snapshots.read_buffer(self._stepper, self._shown, buffer)
        raise Error(f"the debugger has moved on, and {name} is no longer in {space.name}")

    def _run_fast(self, kernels: int) -> Focus:
        """Another execution, with its first kernels run in silence."""
        with redirect_stdout(None), self._log.recording():
            focus = self._start(self._chip)
            while not focus.own.done and len(focus.own.device.kernels) < kernels:
                focus.run_fast()
        return focus

    def _hand_over(self, cycle: int) -> None:
        """Take a new machine for the execution's next kernel, not past `cycle`."""
        if not self._execution.done:
            self._stepper = Stepper(fast_forward.machine_before(self._focus.launch, cycle))

    def _run_to(self, cycle: int, *, seeks: bool) -> None:
        while True:
            self._waiting_at = cycle if cycle < self._focus.cycle else None
            if self._execution.done or self._waiting_at is not None:
                return
            kernel = self.kernel
            try:
                if seeks and self._is_far(cycle):
                    self._hand_over(cycle)
                self._machine.prints = not seeks and not self._execution.timing_only
                self._stepper.run_to(cycle)
                if not self._machine.has_finished(self._cores):
                    return
                if not self._machine.done:  # but other chips have not, and this one goes on
                    self._stepper.run_to(NEVER)
                self._focus.finish(self._machine)
            except (Error, KeyboardInterrupt) as error:
                # This cycle is half run, so make the machine again as it was before it.
                before = self._machine.cycle - self._machine.done
                if self._execution.options.slice:  # some chips may have gone on
                    self._focus = self._run_fast(kernel)
                self._hand_over(min(before, cycle))
                self._stepper.run_to(min(before, cycle))
                if before >= cycle and isinstance(error, Error):  # another chip's, yet to come
                    return
                raise
            self._hand_over(0)

    def _is_far(self, cycle: int) -> bool:
        """Whether the fast engine, which starts from the kernel's first cycle, would be quicker."""
        elapsed = cycle - self._machine.launch.start
        fast_cycles = elapsed // _FAST_CYCLES_A_STEP + _HAND_OVER_CYCLES
        return cycle - self.cycle > fast_cycles + self._stepper.longest_basic_block_cycles // 2


def _count(number: object, what: str) -> int:
    if not is_integer(number) or number < 0:
        raise Error(f"{what} must be a whole number, 0 or more, not {number!r}")
    return min(int(number), NEVER // 2)
