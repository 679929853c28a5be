"""The host's side of a run on a slice: an `Execution` for each chip, and the links between them.

An ordinary kernel involves no other chip, so chips run those in any order, each counting its own
cycles from the same start. They meet only in collectives and in kernels that span them. A
collective takes its links only when no chip can still reach another before it, so the order in
which the chips are simulated changes nothing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tpusim import host
from tpusim.errors import Error
from tpusim.ici.links import Links
from tpusim.numerics.formats import HostArray
from tpusim.runtime.compiled import Compiled
from tpusim.runtime.execution import Execution
from tpusim.runtime.offload import Watch
from tpusim.runtime.options import Options
from tpusim.runtime.slices.chip_inputs import ChipInputs
from tpusim.runtime.slices.collective_queue import CollectiveQueue
from tpusim.runtime.slices.deadlock import deadlock
from tpusim.runtime.slices.repeated_fusions import RepeatedFusions
from tpusim.runtime.slices.spanning_kernels import is_at_spanning_kernel, run_together

MAX_SLICE_LAUNCHES = 1 << 20


class SliceExecution:
    """To drive it from outside, `finish` kernels on its `executions`, and then call `advance`."""

    def __init__(
        self, compiled: Compiled, inputs: ChipInputs, options: Options, watch: Watch | None = None
    ) -> None:
        assert options.slice
        self.compiled, self.inputs, self.options = compiled, inputs, options
        self.args = inputs.whole
        self.links = Links(options.slice, inputs.mesh.sizes)
        self.collectives = CollectiveQueue(inputs, self.links, options.chip.clock_hz)
        self.executions: dict[int, Execution] = {}  # of each chip that is simulated
        for chip, args in inputs.args.items():
            with self._on(chip):
                self.executions[chip] = Execution(compiled, args, options, chip, watch)
            if chip == 0:
                needed = self.executions[0].host_bytes * len(inputs.args)
                host.require_memory(needed, "holding every chip's arrays")
            self.executions[chip].device.timings = self.executions[0].device.timings
        self._fusions = RepeatedFusions()
        self._announced = dict.fromkeys(self.executions, 0)  # of each chip's collectives
        self.advance()

    @property
    def done(self) -> bool:
        return all(execution.done for execution in self.executions.values())

    @property
    def cycle(self) -> int:
        """Of the chip that is furthest ahead, and so at the end, of the whole run."""
        return max(execution.device.cycle for execution in self.executions.values())

    @property
    def runnable(self) -> list[int]:
        """The chips that are at a kernel which needs no other chip.

        If there are none and the run is not done, every chip is at one kernel that spans them.
        """
        chips = self.executions.items()
        return [chip for chip, x in chips if x.is_at_kernel and not is_at_spanning_kernel(x)]

    def advance(self) -> None:
        """Take each chip to its next kernel, or to its end.

        One that is left waiting for a collective goes on later than the first `runnable` chip.
        """
        while True:
            for chip, execution in self.executions.items():
                self._resume(chip, execution)
            cycles = [self.executions[chip].device.cycle for chip in self.runnable]
            if not self.collectives.start_next(min(cycles, default=math.inf)):
                break
        places = {execution.op for execution in self.executions.values()}
        if not cycles and (len(places) > 1 or self.executions[0].awaited):
            raise deadlock(self.executions, self.collectives)

    def run_kernels(self, engine: str | None = None) -> None:
        """The next kernel of each `runnable` chip, or else the one that spans them all."""
        engine, chips = engine or self.options.engine, self.runnable
        for chip in chips:
            with self._on(chip):
                self._run_kernel(self.executions[chip], engine)
        if not chips:
            run_together(list(self.executions.values()), self.links, engine)
        self.advance()

    def run(self) -> Self:
        for execution in self.executions.values():
            execution._launches_once = True
        straight = sum(op in self.compiled._launches for op in self.compiled._lowered.region.ops)
        self._require_few(straight * len(self.executions))
        while not self.done:
            self.run_kernels()
            self._require_few(sum(len(x.device.kernels) for x in self.executions.values()))
        return self

    def output(self) -> object:
        """The whole arrays, as the program returns them, or None for timing alone."""
        partition = self.compiled._partition
        assert partition
        if self.executions[0].timing_only:
            return None
        columns = zip(*self._results(), strict=True)
        return self.compiled._rebuild(
            list(map(self.inputs.mesh.assemble, columns, partition.out_specs))
        )

    def chip_outputs(self) -> list[object] | None:
        """What the program returns on each chip."""
        if self.executions[0].timing_only:
            return None
        return list(map(self.compiled._rebuild, self._results()))

    def _run_kernel(self, execution: Execution, engine: str) -> None:
        if execution.timing_only and engine == "fast" and len(self.executions) > 1:
            self._fusions.run_kernel(execution)
        else:
            execution.run_kernel(engine)

    def _results(self) -> list[list[HostArray]]:
        found = {}
        for chip, execution in self.executions.items():
            with self._on(chip):
                found[chip] = execution.results()
        return [found[chip] for chip in self.inputs.stand_ins.tolist()]

    def _require_few(self, launches: int) -> None:
        if launches > MAX_SLICE_LAUNCHES:
            raise Error(
                f"the {len(self.executions):,} chips that differ launch over "
                f"{MAX_SLICE_LAUNCHES:,} kernels in all; if every loop ends, use a smaller slice"
            )

    def _resume(self, chip: int, execution: Execution) -> None:
        if execution.awaited and execution.awaited.end is not None:
            with self._on(chip):
                execution.resume()
        reached = execution.device.exchanges
        for exchange in reached[self._announced[chip] :]:
            self.collectives.arrive(chip, exchange)
        self._announced[chip] = len(reached)

    @contextmanager
    def _on(self, chip: int) -> Iterator[None]:
        """An error says which chip it is from, where chips differ."""
        try:
            yield
        except Error as error:
            if len(self.inputs.args) > 1 and f"chip {chip}" not in str(error):
                first, *rest = str(error).split("\n")
                error.args = ("\n".join([f"{first} (on chip {chip})", *rest]),)
            raise
