"""One chip's run of a compiled graph: it launches each kernel on a `Device`, for either engine."""

from functools import cached_property
from itertools import repeat
from typing import Self

import numpy as np

from tpusim.compiler.vliw.carried_state import warn_of_carried_state
from tpusim.compiler.vliw.program import Program
from tpusim.engines import fast
from tpusim.engines.diagnosis import InheritedGarbage
from tpusim.engines.kernel_launch import Arrays, KernelLaunch, with_aliases
from tpusim.engines.kernel_record import Record
from tpusim.engines.shadows import Shadows
from tpusim.ir import Op, Shape, Value, ops
from tpusim.numerics.formats import HostArray
from tpusim.runtime.garbage import GAPS_ARE_ERRORS, report_gaps
from tpusim.runtime.graph_walk import GraphWalk
from tpusim.runtime.launch_arrays import overwritable, reshaped, with_stand_ins, zeros
from tpusim.runtime.offload import RetiredKernel


class Execution(GraphWalk):
    _launch: KernelLaunch | None = None  # the last

    @cached_property
    def _donated(self) -> list[HostArray]:
        given = dict(zip(self.compiled._lowered.region.parameters, self.args, strict=True))
        donated = map(given.__getitem__, self.compiled._lowered.donated)
        return [x for x in donated if not isinstance(x, Shape)]

    def launch(self, *, zeros_for_shapes: bool = False) -> KernelLaunch:
        """The next kernel, for an engine to run. Outside `run`, it gets new outputs each time."""
        assert self.op
        program, inputs, computes = self._program(), self._inputs(), self._computes()
        kernel, allocates = program.kernel, computes or zeros_for_shapes
        in_place = computes and kernel.aliases and self._may_overwrite()
        reused = overwritable(program, inputs, self._donated) if in_place else {}
        outputs = [
            reused[at] if at in reused else zeros(out.array.type) if allocates else None
            for at, out in enumerate(kernel.outputs)
        ]
        if zeros_for_shapes:
            pairs = zip(inputs, kernel.inputs, strict=True)
            inputs = [zeros(operand.array.type) if x is None else x for x, operand in pairs]
        for value, array in zip(self.op.results, outputs, strict=False):
            self.device.memory[value] = reshaped(array if computes else None, value.type)
        launch = self.device.launch(program, with_aliases(kernel, inputs, outputs))
        if computes:
            shadows = self._garbage.shadows_for(launch, self._operands())
        else:
            shadows = Shadows([None] * len(launch.arrays))
        self._launch = launch._replace(shadows=shadows)
        return self._launch

    def _may_overwrite(self) -> bool:
        """Garbage may have a kernel run again, and a watcher or a lookup may hold an old array."""
        is_held = self.watch or self.device.sparsecores.jobs
        return self._launches_once and not is_held and self._garbage.are_clean(self._operands())

    def finish(self, record: Record) -> None:
        """The kernel last launched has run: go on to the next."""
        self.retire(record)
        self.resume()

    def retire(self, record: Record) -> None:
        assert self.op
        self._find_garbage(self.op)
        if self.watch:
            self.watch(self.op, self._read(self.op.operands), self._read(self.op.results))
        self.device.retire(self.op, self._inputs(), record)

    def repeat(self, earlier: RetiredKernel, results: Arrays) -> None:
        """The next kernel would only do what it has done before, on this chip or another."""
        self.device.memory.update(zip(earlier.op.results, results, strict=True))
        self._garbage.assign(earlier.op.results, repeat(None))
        self.device.keep(earlier.op, earlier.replay, earlier.record)
        self.op = next(self._ops, None)

    def _find_garbage(self, op: Op) -> None:
        launch, results = self._launch, self.compiled._lowered.region.results
        assert launch
        if isinstance(op, ops.KernelCall):
            warn_of_carried_state(launch.program.kernel)
            if self.timing_only or GAPS_ARE_ERRORS.get():
                report_gaps(launch, op, results)
        if self._computes():
            self._garbage.retire(launch, op, self._operands())
        else:
            self._garbage.assign(op.results, repeat(None))
        if not self.timing_only:  # so that the debugger stops in the kernel at fault
            self._garbage.raise_bugs(results, among=op.results)
        self._launch = None

    def run_kernel(self, engine: str | None = None) -> None:
        try:
            self._run_on(engine or self.options.engine)
        except InheritedGarbage:
            if not self.take_zeros():
                raise
            self._run_on(engine or self.options.engine)

    def take_zeros(self) -> bool:
        """Whether the next kernel may now run, with uninitialised memory read as zeros."""
        assert self.op
        return self._garbage.take_zeros(self._operands(), "an address or a branch", self.op)

    def _run_on(self, engine: str) -> None:
        computes = self._computes()
        if engine == "fast":
            return self.finish((fast.run if computes else self.device.time)(self.launch()))
        from tpusim.engines import stepped

        if not computes:  # this raises if control flow would depend on the zeros that stand in
            self.device.time(self.launch())
        return self.finish(stepped.run(self.launch(zeros_for_shapes=True), prints=computes))

    def run(self) -> Self:
        self._launches_once = True
        while not self.done:
            self.run_kernel()
        return self

    def output(self) -> object:
        """As the program returns it, or None for timing alone."""
        return None if self.timing_only else self.compiled._rebuild(self.results())

    def results(self) -> list[HostArray]:
        fresh, arrays = {value for op in self.compiled._launches for value in op.results}, []
        for value in self.compiled._lowered.region.results:
            array = self.device.read(value)
            assert array is not None
            arrays.append(array if value in fresh else array.copy())
            fresh.discard(value)  # each output owns its memory, even if two are equal
        self._garbage.report(self.compiled._lowered.region.results, arrays)
        return arrays

    def _program(self) -> Program:
        assert self.op
        return self.compiled._programs[self.op]

    def _operands(self) -> list[Value]:
        """One for each input of the next kernel."""
        assert self.op
        return [self.op.operands[place] for place in self.compiled._launches[self.op].operands]

    def _inputs(self) -> Arrays:
        assert self.op
        given = self._read(self._operands())
        if isinstance(self.op, ops.Lookup):  # the host checks the ids, as for the SparseCores
            bags = self._bags(self.op)
            given[1:3] = bags.ids.astype(np.int32), bags.offsets.astype(np.int32)
        launch = self.compiled._launches[self.op]
        return with_stand_ins(launch, given, is_fusion=isinstance(self.op, ops.Fusion))

    def _computes(self) -> bool:
        """Whether the next kernel gives values. When timing alone, only those that control the
        program are needed."""
        assert self.op
        if not self.timing_only:
            return True
        controls = not self.compiled._control_dependent.isdisjoint(self.op.results)
        is_wanted = controls or isinstance(self.op, ops.KernelCall)
        return is_wanted and all(x is not None for x in self._read(self.op.operands))
