"""The host's walk through a compiled graph, from one kernel to the next.

It takes branches, goes round loops and checks expectations, none of which costs the chip a cycle;
all arithmetic, on a flag too, is in kernels. It starts collectives and the SparseCores' jobs, and
waits for them where their results are read.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat

from tpusim import host
from tpusim.compiler.graph.live_ranges import peak
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.kernel_launch import Arrays
from tpusim.errors import Error
from tpusim.ir import Op, Region, Shape, Value, ops
from tpusim.ir.evaluator import check_expectation, evaluate_op
from tpusim.ir.graph import last_reads
from tpusim.ir.source_locations import located
from tpusim.numerics.formats import HostArray
from tpusim.runtime.compiled import Argument, Compiled
from tpusim.runtime.device import Device
from tpusim.runtime.exchanges import Exchange
from tpusim.runtime.garbage import GarbageTracker
from tpusim.runtime.index_checks import check_indices
from tpusim.runtime.launch_arrays import zeros
from tpusim.runtime.offload import Future, Offload, Watch
from tpusim.runtime.options import Options
from tpusim.runtime.preparation import prepare
from tpusim.sparsecore import Lookup
from tpusim.sparsecore.graph_op import bags_of

MAX_LAUNCHES = 1 << 18  # and iterations of loops, so that one that never ends is stopped


class GraphWalk:
    """It stops at each op that launches a kernel, and at each collective that it must wait for."""

    def __init__(
        self,
        compiled: Compiled,
        args: Sequence[Argument],
        options: Options,
        chip_index: int | None = None,
        watch: Watch | None = None,
    ) -> None:
        """On a slice, `args` are one chip's, and `chip_index` is its place in the mesh."""
        self.compiled, self.args, self.options = compiled, args, options
        self.device = Device(options, compiled._lowered.prefetches, chip_index)
        self.timing_only = any(isinstance(arg, Shape) for arg in args) or compiled._lacks_weights
        self.watch = watch  # as each kernel, lookup or update finishes
        self.host_bytes = 0
        if not self.timing_only:
            ranges = {place.live for place in compiled._lowered.plan.places.values()}
            sizes = (x.value.type.size * x.value.type.format.itemsize for x in ranges)
            self.host_bytes = peak(ranges, sizes)[0]
            host.require_memory(self.host_bytes, "holding the inputs and results")
        self._garbage = GarbageTracker()
        self._ops = self._main([None if isinstance(x, Shape) else x for x in args])
        self._launch_count = 0
        self._launches_once = False  # unlike the debugger, which goes back to a kernel's start
        self.awaited: Exchange | None = None  # a collective whose end is not known yet
        self.op = next(self._ops, None)  # that launches the next kernel, or is awaited

    @property
    def done(self) -> bool:
        return self.op is None

    @property
    def is_at_kernel(self) -> bool:
        return not (self.done or self.awaited)

    def resume(self) -> None:
        """The `awaited` collective has been run: go on to the next kernel."""
        self.op = next(self._ops, None)

    def _read(self, values: Sequence[Value]) -> list[HostArray | None]:
        return list(map(self.device.read, values))

    def _main(self, arguments: Arrays) -> Iterator[Op]:
        region = self.compiled._lowered.region
        self.device.memory.update(zip(region.parameters, arguments, strict=True))
        yield from self._walk(region)
        yield from self._await(region.results)
        for exchange in self.device.exchanges:
            yield from self._await_exchange(exchange)
        for job in self.device.sparsecores.jobs[-1:]:
            self._await_job(job)

    def _await_job(self, job: Offload) -> None:
        end = self.device.sparsecores.finish(job, self.watch, keeps_values=not self._launches_once)
        self.device.cycle = max(self.device.cycle, end)

    def _await(self, values: Sequence[Value]) -> Iterator[Op]:
        """Wait for those that the SparseCores or the other chips are making."""
        memory = self.device.memory
        for value in values:
            if isinstance(future := memory[value], Exchange):
                yield from self._await_exchange(future)
                memory[value] = future.array
                self._garbage.receive(value, future.garbage)
            elif isinstance(future, Future):
                self._await_job(future.offload)
                memory[value] = future.array

    def _await_exchange(self, exchange: Exchange) -> Iterator[Op]:
        if exchange.end is None:
            self.awaited = exchange
            yield exchange.op
            self.awaited = None
        self.device.wait_for_exchange(exchange)

    def _send(self, op: ops.Collective) -> None:
        """It keeps a copy, since the other chips may come for it after this one has moved on."""
        (value,), array = op.operands, self.device.read(op.operands[0])
        is_needed = not self.timing_only or op.result in self.compiled._control_dependent
        sent = array.copy() if array is not None and is_needed else None
        self.device.memory[op.result] = self.device.send(op, sent, self._garbage.of(value))

    def _assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        memory = self.device.memory
        memory.update(zip(targets, [memory[x] for x in sources], strict=True))
        self._garbage.assign(targets, sources)

    def _bags(self, op: ops.Lookup) -> Lookup:
        self._garbage.require_clean(op.operands[1:3], "the ids of this lookup", op)
        try:
            return bags_of(op, self._read(op.operands))
        except Error as error:
            raise located(error, op.source) from None

    def _offload(self, op: ops.BagOp) -> Iterator[Op]:
        """The SparseCores take their jobs in order, so this need not wait for an earlier one."""
        device, memory = self.device, self.device.memory
        yield from self._await([x for x in op.operands if not isinstance(memory[x], Future)])
        self._garbage.require_clean(op.operands[1:3], f"the ids of this {op.opcode}", op)
        self._garbage.warn_of_use(op.operands, op)
        operands = [
            x if isinstance(x := memory[y], Future) else device.read(y) for y in op.operands
        ]
        futures = device.sparsecores.issue(op, operands, device.cycle)
        memory.update(zip(op.results, futures, strict=True))

    def _walk(self, region: Region) -> Iterator[Op]:
        """Gives each op that launches a kernel, or is awaited, and goes on once that has run."""
        device, memory, dying = self.device, self.device.memory, last_reads(region)
        device.prefetcher.stop()
        for op in region.ops:
            is_offloaded = isinstance(op, ops.BagOp) and op not in self.compiled._launches
            if not (is_offloaded or isinstance(op, ops.Loop)):  # which may take a future
                yield from self._await(op.operands)
            if op in self.compiled._launches:
                self._count_launch(op)
                if isinstance(op, ops.Fusion):
                    check_indices(op, device.read)
                device.prepare(op)
                yield op
            elif isinstance(op, ops.BagOp):
                yield from self._offload(op)
            elif isinstance(op, ops.Collective):
                self._send(op)
            elif isinstance(op, ops.Cond):
                side = op.regions[0 if self._flag(op.operands[0], op) else 1]
                yield from self._walk(side)
                self._assign(op.results, side.results)
            elif isinstance(op, ops.Loop):
                yield from self._loop(op)
            else:
                self._evaluate(op)
            for value in dying[op]:
                del memory[value]
            self._garbage.assign(dying[op], repeat(None))
        device.prefetcher.stop()

    @cached_property
    def _prepared(self) -> dict[int, HostArray | None]:
        preparation = self.compiled._lowered.preparation
        return dict(enumerate(prepare(preparation, self.args))) if preparation else {}

    def _evaluate(self, op: Op) -> None:
        """An op that needs no kernel: an expectation, a constant, a preloaded array or a view."""
        operands = [x for x in self._read(op.operands) if x is not None]
        if len(operands) < len(op.operands):
            self.device.memory.update(dict.fromkeys(op.results))
        elif isinstance(op, ops.Prepared):
            is_needed = not self.timing_only or op.result in self.compiled._control_dependent
            self.device.memory[op.result] = self._prepared.get(op.number) if is_needed else None
        elif isinstance(op, ops.Weight):
            self.device.memory[op.result] = op.array
        elif isinstance(op, ops.Empty) and self.timing_only:
            is_needed = op.result in self.compiled._control_dependent
            self.device.memory[op.result] = zeros(op.type) if is_needed else None
        elif isinstance(op, ops.Empty):
            self.device.memory[op.result] = zeros(op.type)
            if not op.filled:
                self._garbage.add_empty(op)
        elif isinstance(op, ops.Expect):
            self._garbage.warn_of_use(op.operands, op)
            check_expectation(op, *operands)
        elif isinstance(op, ops.Relayout):
            self.device.memory[op.result] = evaluate_op(op, operands)
            self._garbage.relayout(op)
        else:
            self.device.memory[op.result] = evaluate_op(op, operands)
            self._garbage.assign(op.results, op.operands)

    def _loop(self, op: Op) -> Iterator[Op]:
        (body,), (flag, *values) = op.regions, op.operands
        yield from self._await([flag])
        while self._flag(flag, op):
            self._count_launch(op)
            self._assign(body.parameters, values)
            yield from self._walk(body)
            flag, *values = body.results
            yield from self._await([flag])
        self._assign(op.results, values)

    def _flag(self, flag: Value, op: Op) -> bool:
        if (array := self.device.read(flag)) is None:
            problem = f"this {op.opcode} depends on an input that is only a shape; pass its values"
            raise located(NeedsValues(problem), op.source)
        self._garbage.require_clean([flag], f"the condition of this {op.opcode}", op)
        return bool(array)

    def _count_launch(self, op: Op) -> None:
        self._launch_count += 1
        if self._launch_count > MAX_LAUNCHES:
            problem = f"the program has launched {MAX_LAUNCHES:,} kernels; does a loop never end?"
            raise located(Error(problem), op.source)
