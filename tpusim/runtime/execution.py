"""A program part of the way through: its arrays in HBM, and the records of its kernels so far.

The host walks the graph. It takes branches, goes round loops and checks expectations, none of
which costs the chip a cycle; all arithmetic, on a flag too, is in kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpusim import host
from tpusim.compiler.graph.liveness import control_dependent_values, last_reads
from tpusim.compiler.graph.memory_plan import peak
from tpusim.compiler.vliw.grid_spans import Span, core_spans
from tpusim.compiler.vliw.program import Program
from tpusim.engines import fast
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.kernel_record import Record
from tpusim.engines.replay import make_replay, share_aliases
from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.evaluator import check_expectation, evaluate_op
from tpusim.ir.graph import Op, Region, Space, Value
from tpusim.ir.source_locations import cite
from tpusim.ir.types import Shape
from tpusim.runtime.compiled import Compiled
from tpusim.runtime.index_checks import check_indices
from tpusim.runtime.offload import Awaited, Offloads, Ran
from tpusim.runtime.options import Options
from tpusim.runtime.rerun import Rerun
from tpusim.runtime.result import Result, summarize
from tpusim.sparsecore import Lookup
from tpusim.sparsecore.graph_op import bags_of, options_of

MOST_LAUNCHES = 1 << 18  # and turns of a loop, so that one that never ends is stopped


class Execution:
    def __init__(self, compiled: Compiled, args: list[Any], options: Options) -> None:
        self.compiled, self.options, region = compiled, options, compiled._optimized
        self.kernels: list[Ran] = []
        self.offloads = Offloads(options, self.kernels)
        self.cycle = 0  # at which the next kernel starts, or the program ends
        self.timing_only = any(isinstance(arg, Shape) for arg in args)
        # Called as each kernel finishes, with its op and that op's operands and results.
        self.watch: Callable[[Op, list[Any], list[Any]], None] | None = None
        self._rerun = Rerun(compiled._fn, args, options)
        self._timed: dict[int, Record] = {}  # by the program's id
        self._steering = (
            control_dependent_values(region, compiled._launches) if self.timing_only else None
        )
        self._arrays: dict[Value, Any] = {}  # None where there is no data
        if not self.timing_only:
            lives = {place.life for place in compiled._plan.places.values()}
            sizes = (x.value.type.size * x.value.type.format.itemsize for x in lives)
            host.require_memory(peak(lives, sizes)[0], "holding the inputs and results")
        self._ops = self._main(region, [None if isinstance(x, Shape) else x for x in args])
        self._turns = 0
        self.op = next(self._ops, None)  # that launches the next kernel

    @property
    def done(self) -> bool:
        return self.op is None

    def launch(self, *, zeros_for_shapes: bool = False) -> tuple[Program, list[Span], list[Any]]:
        """What an engine needs for the next kernel. Each call makes its outputs afresh."""
        assert self.op
        program, arrays, computes = self._program(), self._inputs(), self._computes()
        kernel, inputs = program.kernel, len(arrays)
        arrays += [_zeros(out.array.type) if computes else None for out in kernel.outputs]
        if zeros_for_shapes:
            pairs = zip(arrays, kernel.operands, strict=True)
            arrays = [_zeros(operand.array.type) if x is None else x for x, operand in pairs]
        share_aliases(kernel.aliases, arrays, inputs)
        for value, array in zip(self.op.results, arrays[inputs:], strict=True):
            self._arrays[value] = array.reshape(value.type.shape) if computes else None
        return program, core_spans(kernel, self.options.cores), arrays

    def finish(self, record: Record) -> None:
        """The kernel last launched has run: go on to the next."""
        assert self.op
        if self.watch:
            operands = [self._arrays[x] for x in self.op.operands]
            self.watch(self.op, operands, [self._arrays[x] for x in self.op.results])
        program = self._program()
        spans = core_spans(program.kernel, self.options.cores)
        replay = make_replay(program, spans, self._inputs())
        self.kernels.append(Ran(self.op, self.cycle, replay, record))
        self.cycle += record.cycles
        self.op = next(self._ops, None)

    def run_kernel(self, engine: str | None = None) -> None:
        computes = self._computes()
        if (engine or self.options.engine) == "fast":
            return self.finish(fast.run(*self.launch()) if computes else self._timing())
        from tpusim.engines import stepped

        if not computes:  # the stepped machine always moves data: zeros must not steer it
            self._timing()
        return self.finish(stepped.run(*self.launch(zeros_for_shapes=True), prints=computes))

    def result(self) -> Result:
        results, output = self.compiled._optimized.results, None
        if not self.timing_only:
            made = {value for op in self.compiled._launches for value in op.results}
            arrays = []
            for value in results:  # each owns its memory, even if two are equal
                arrays.append(self._arrays[value] if value in made else self._arrays[value].copy())
                made.discard(value)
            output = self.compiled._rebuild(arrays)
        ran, offloads = self.kernels, self.offloads.all
        return summarize(output, self.compiled, self.options, ran, offloads, self._rerun)

    def _program(self) -> Program:
        assert self.op
        return self.compiled._programs[self.op]

    def _inputs(self) -> list[Any]:
        """Where a gather's or a scatter's indices are shapes, uniform ones stand in."""
        assert self.op
        kernel, places, lengths = self.compiled._launches[self.op]
        given = [self._arrays[self.op.operands[place]] for place in places]
        if isinstance(
            self.op, ops.Lookup
        ):  # the host checks the ids, as it does for the SparseCores
            bags = self._bags(self.op)
            given[1:3] = bags.ids.astype(np.int32), bags.offsets.astype(np.int32)
        for place, length in enumerate(lengths, -len(lengths)):
            if given[place] is None:
                count = kernel.inputs[place].array.type.size
                host.require_memory(4 * count, "drawing indices")
                given[place] = np.random.default_rng(0).integers(length, size=count, dtype=np.int32)
        pairs = zip(given, kernel.inputs, strict=True)
        return [x if x is None else x.reshape(operand.array.type.shape) for x, operand in pairs]

    def _computes(self) -> bool:
        """Whether the next kernel gives values. One that plans for another needs to."""
        assert self.op
        if self._steering is None:
            return True
        is_wanted = isinstance(self.op, ops.KernelCall) or not self._steering.isdisjoint(
            self.op.results
        )
        return is_wanted and all(self._arrays[value] is not None for value in self.op.operands)

    def _timing(self) -> Record:
        """A kernel that reads no scalars takes the same time whenever it runs."""
        program, spans, arrays = self.launch()
        reads_scalars = any(buffer.space is Space.SMEM for buffer in program.symbols.buffers)
        if reads_scalars or id(program) not in self._timed:
            self._timed[id(program)] = fast.run(program, spans, arrays)
        return self._timed[id(program)]

    def _main(self, region: Region, arguments: Sequence[Any]) -> Iterator[Op]:
        yield from self._walk(region, arguments)
        self._await(region.results)
        for offload in self.offloads.all[-1:]:
            self.cycle = max(self.cycle, self.offloads.finish(offload))

    def _await(self, values: Sequence[Value]) -> None:
        """The TensorCores wait for those that the SparseCores are making."""
        for value in values:
            if isinstance(awaited := self._arrays[value], Awaited):
                job = awaited.offload
                self.cycle = max(self.cycle, self.offloads.finish(job))
                outputs = job.outcome and job.outcome.outputs
                self._arrays[value] = outputs and outputs[awaited.number]
                if self.watch and outputs:
                    op, bags = job.ops[awaited.number], job.lookups[awaited.number]
                    operands = [bags.table, bags.ids, bags.offsets, bags.weights]
                    self.watch(op, operands[: len(op.operands)], [self._arrays[value]])

    def _bags(self, op: ops.Lookup) -> Lookup:
        try:
            return bags_of(op, [self._arrays[x] for x in op.operands])
        except Error as error:
            raise cite(error, op.source) from None

    def _walk(self, region: Region, arguments: Sequence[Any]) -> Iterator[Op]:
        """Gives each op that launches a kernel, and goes on once that has run."""
        arrays, dying = self._arrays, last_reads(region)
        arrays.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            self._await(
                op.operands if not isinstance(op, ops.Loop) else ()
            )  # a loop may carry one on
            if op in self.compiled._launches:
                self._count_turn(op)
                if isinstance(op, ops.Fusion):
                    check_indices(op, arrays)
                yield op
            elif isinstance(op, ops.Lookup):
                layout = options_of(op)
                assert layout
                arrays[op.result] = self.offloads.issue(op, self._bags(op), layout, self.cycle)
            elif isinstance(op, ops.Cond):
                side = op.regions[0 if self._flag(op.operands[0], op) else 1]
                yield from self._walk(side, ())
                arrays.update(zip(op.results, [arrays[x] for x in side.results], strict=True))
            elif isinstance(op, ops.Loop):
                yield from self._loop(op)
            elif any(arrays[x] is None for x in op.operands):
                arrays.update(dict.fromkeys(op.results))
            elif isinstance(op, ops.Expect):
                check_expectation(op, *(arrays[x] for x in op.operands))
            else:  # a constant, a literal or a view
                arrays[op.result] = evaluate_op(op, [arrays[x] for x in op.operands])
            for value in dying[op]:
                del arrays[value]

    def _loop(self, op: Op) -> Iterator[Op]:
        (body,), (flag, *values) = op.regions, op.operands
        while self._flag(flag, op):
            self._count_turn(op)
            yield from self._walk(body, [self._arrays[x] for x in values])
            flag, *values = body.results
        self._arrays.update(zip(op.results, [self._arrays[x] for x in values], strict=True))

    def _flag(self, flag: Value, op: Op) -> bool:
        if self._arrays[flag] is None:
            problem = f"this {op.opcode} depends on an input that is only a shape; pass its values"
            raise cite(NeedsValues(problem), op.source)
        return bool(self._arrays[flag])

    def _count_turn(self, op: Op) -> None:
        self._turns += 1
        if self._turns > MOST_LAUNCHES:
            problem = f"the program has launched {MOST_LAUNCHES:,} kernels; does a loop never end?"
            raise cite(Error(problem), op.source)


def _zeros(kind: Shape) -> Any:
    host.require_memory(kind.size * kind.format.itemsize, f"an array of {kind}")
    return np.zeros(kind.shape, kind.dtype)
