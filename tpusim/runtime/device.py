"""The chip that a program runs on. Its clock, memories and queues outlive each kernel."""

from dataclasses import replace

from tpusim.compiler.graph.prefetch_plan import PrefetchPlan
from tpusim.compiler.vliw.grid_spans import Span, core_spans, with_grid_sizes
from tpusim.compiler.vliw.program import Program
from tpusim.engines import fast
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.dma_queues import DmaQueues
from tpusim.engines.in_place_updates import with_ordered_updates
from tpusim.engines.kernel_launch import Arrays, KernelLaunch
from tpusim.engines.kernel_record import Record
from tpusim.engines.replay import Replay, make_replay
from tpusim.engines.uneven_waits import with_working_waits
from tpusim.errors import Error
from tpusim.ir import Op, Space, Value, ops
from tpusim.ir.source_locations import located
from tpusim.numerics.formats import HostArray
from tpusim.runtime.exchanges import Exchange
from tpusim.runtime.garbage import Garbage
from tpusim.runtime.offload import Future, RetiredKernel, SparseCoreQueue
from tpusim.runtime.options import Options
from tpusim.runtime.prefetcher import Prefetcher

Stored = HostArray | Future | Exchange | None  # None where only the shape is known


class Device:
    def __init__(
        self, options: Options, prefetches: PrefetchPlan, index: int | None = None
    ) -> None:
        self.cores, self.index = options.cores, index  # in the mesh, on a slice
        self.cycle = 0  # at which the next kernel starts, or the program ends
        self.memory: dict[Value, Stored] = {}  # the live arrays, in HBM or on the chip
        self.dma_queues = DmaQueues(options.chip, options.cores)
        self.kernels: list[RetiredKernel] = []
        self.sparsecores = SparseCoreQueue(options, self.kernels)
        self.exchanges: list[Exchange] = []  # its part in each collective that it has reached
        self.prefetcher = Prefetcher(prefetches, options.chip, options.cores)
        self.offer: tuple[int, tuple[int, ...]] = 0, ()  # bytes prefetched, and of which inputs
        # By program's id and offer. The chips of a slice share one table.
        self.timings: dict[object, tuple[Program, Record]] = {}
        self._sized_programs: dict[tuple[int, tuple[int, ...]], Program] = {}  # by id and grid
        self._launched: tuple[Program, list[Span]]

    def read(self, value: Value) -> HostArray | None:
        array = self.memory[value]
        assert not isinstance(array, Future | Exchange)
        return array

    def prepare(self, op: Op) -> None:
        """Offer the kernel that `op` is about to launch what has been fetched ahead."""
        self.prefetcher.await_whole(op, self.cycle, self.dma_queues)
        plan, ready = self.prefetcher.plan, self.prefetcher.ready_bytes(op)
        inputs = plan.inputs[op] if ready else ()
        if ready or self.offer[1]:
            self.dma_queues.offer(ready, inputs, plan.space)
            self.offer = self.dma_queues.prefetched_bytes, inputs

    def launch(self, program: Program, arrays: Arrays) -> KernelLaunch:
        """A kernel that starts in this cycle, for either engine to run."""
        program = self._sized(program, arrays)
        spans = core_spans(program.kernel, self.cores)
        launch = KernelLaunch(program, spans, arrays, self.dma_queues, self.cycle, None, self.index)
        launch = with_ordered_updates(with_working_waits(launch))
        self._launched = launch.program, spans
        return launch

    def time(self, launch: KernelLaunch) -> Record:
        """Run a kernel for timing alone.

        One that reads no scalars, and finds and leaves the DMA queues idle, takes the same time
        whenever as much has been prefetched for it. It is simulated once.
        """
        key = id(launch.program), self.offer
        is_repeatable = self.dma_queues.are_idle(self.cycle)
        if is_repeatable and key in self.timings:
            return self.timings[key][1]
        record = fast.run(launch)
        is_repeatable &= self.dma_queues.are_idle(self.cycle + record.cycles)
        if is_repeatable and not _reads_scalars(launch.program):
            self.timings[key] = launch.program, record
        return record

    def retire(self, op: Op, inputs: Arrays, record: Record) -> None:
        """The kernel last launched has run: keep its use of the queues, and move to its end."""
        program, spans = self._launched
        backlog = self.dma_queues.backlog(self.cycle, len(spans))
        replay = make_replay(program, spans, inputs, backlog, self.index)
        self.keep(op, replay, self.prefetcher.with_whole(record))

    def keep(self, op: Op, replay: Replay, record: Record) -> None:
        self.kernels.append(RetiredKernel(op, self.cycle, replay, record))
        self.dma_queues.commit()
        self.cycle += record.cycles
        spent = self.offer[0] - record.unused_prefetch_bytes
        self.prefetcher.spend(spent, replay.program.kernel.name)
        if self.sparsecores.are_idle(self.kernels[-1].start):  # or they take the idle cycles
            self.prefetcher.save(self.kernels[-1])

    def _sized(self, program: Program, inputs: Arrays) -> Program:
        """The same code, for a kernel whose dynamic axes have the sizes that its inputs give."""
        kernel = program.kernel
        if not kernel.grid_inputs:
            return program
        try:
            if any(inputs[number] is None for _, number in kernel.grid_inputs):
                raise NeedsValues(
                    f"the grid of {kernel.name} depends on an input that is only a shape; "
                    "pass its values"
                )
            sized = replace(program, kernel=with_grid_sizes(kernel, inputs))
        except Error as error:
            raise located(error, kernel.source) from None
        return self._sized_programs.setdefault((id(program), sized.kernel.grid), sized)

    def send(
        self, op: ops.Collective, array: HostArray | None, garbage: Garbage | None
    ) -> Exchange:
        self.exchanges.append(Exchange(op, len(self.exchanges), self.cycle, array, garbage))
        return self.exchanges[-1]

    def wait_for_exchange(self, exchange: Exchange) -> None:
        assert exchange.end is not None
        exchange.stall_cycles += max(exchange.end - self.cycle, 0)
        self.cycle = max(self.cycle, exchange.end)


def _reads_scalars(program: Program) -> bool:
    symbols = program.symbols
    in_memory = any(buffer.space is Space.SMEM for buffer in symbols.buffers)
    return in_memory or symbols.reads_chip_index
