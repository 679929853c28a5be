"""The value pass: runs the table over the grid, with threads on its independent parts."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from queue import SimpleQueue
from threading import Event
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.compiler.vliw.grid_spans import subdivide
from tpusim.compiler.vliw.program import Program
from tpusim.compiler.vliw.symbols import Symbols
from tpusim.engines import faults, print_output
from tpusim.engines.diagnosis import raise_fault
from tpusim.engines.fast.arena import AddressSpace
from tpusim.engines.fast.interpreter import AT_EACH_BLOCK, IN_LOCKSTEP, Cursor, Request, interpret
from tpusim.engines.fast.op_table import DEFERRED, Table, build_table
from tpusim.engines.hbm import write_time
from tpusim.engines.kernel_launch import (
    AnyLaunch,
    KernelLaunch,
    addresses_of,
    cores_of,
    on_its_chip,
)
from tpusim.engines.shared_state import NEVER, Control
from tpusim.errors import Error
from tpusim.ir import Buffer, Space
from tpusim.ir.ops import Print
from tpusim.memory.poison import POISON_WORD, UNWRITTEN
from tpusim.mxu.unit import Poison
from tpusim.numerics.words import Words

_SPANS_A_THREAD = 4  # evens out threads that run at different speeds
# Threads are limited so that their arenas take no more than this for each element of the arrays.
_BUDGET_BYTES_AN_ELEMENT, _LEAST_BUDGET_BYTES = 7, 1 << 26
# In a grid that one thread runs, a dot of about a millisecond is worth sharing among them.
_LEAST_SHARED_MACS, _LEAST_ROWS_A_PART = 1 << 26, 64

_MAX_KEPT_BYTES = 1 << 25
_spare_storage: deque[NDArray[np.uint8]] = deque(maxlen=4)
_tables: WeakKeyDictionary[Symbols, Table] = WeakKeyDictionary()


class Arena:
    """Memory for the buffers and blocks of some workers, of which a chip's share one CMEM."""

    def __init__(
        self, program: Program, workers: int = 1, storage: NDArray[np.uint8] | None = None
    ) -> None:
        self.table = table_of(program)
        self.is_visible = True  # to a print or the debugger, which show the words under poison
        size = workers * self.table.arena_words
        host.require_memory(5 * size, f"computing the blocks of {program.kernel.name}")
        if storage is None or len(storage) < 5 * size + 64:
            storage = np.empty(5 * size + 64, np.uint8)
        self.storage = storage
        aligned = self.storage[-self.storage.ctypes.data % 64 :]
        self.words, self.poison = aligned[: 4 * size].view(np.int32), aligned[4 * size : 5 * size]
        self.workspaces = np.empty((workers, self.table.workspace_words), np.int32)


@contextmanager
def _borrowed(program: Program) -> Iterator[Arena]:
    """Fresh pages are slow to touch, so a few modest arenas pass from one kernel to the next."""
    storage = None
    with suppress(IndexError):
        storage = _spare_storage.pop()
    arena = Arena(program, storage=storage)
    arena.is_visible = False
    yield arena
    if len(arena.storage) <= _MAX_KEPT_BYTES:
        _spare_storage.append(arena.storage)


class Worker:
    """Computes the values of one span, from VMEM that is all poison."""

    def __init__(
        self, launch: AnyLaunch, core: int, arena: Arena, pool: Executor | None = None
    ) -> None:
        """The threads of a `pool` share its large dots."""
        self.launch, self.core, self.arena, self.pool = launch, core, arena, pool
        program, table = launch.program, arena.table
        offset = core * table.arena_words % len(arena.words)
        chip, number = on_its_chip(launch, core)
        chip_offset = (core - number) * table.arena_words
        shared = [buffer.space is Space.CMEM for buffer in table.places]
        starts = table.buffer_starts + np.where([*shared, False], chip_offset, offset)
        memory = arena.words, arena.poison, arena.workspaces[core % len(arena.workspaces)]
        self._space = AddressSpace(*memory, starts, addresses_of(launch))
        for buffer in table.places:
            words, poison = self.memory(buffer)
            poison[:] = UNWRITTEN
            if arena.is_visible:
                words[:] = POISON_WORD
        self.blocks = table.blocks.copy()
        self.blocks["start"] += offset
        self.blocks["own"] += offset
        self.sregs = chip.program.sregs(chip.spans[number], chip.chip_index)
        self.cursor, self.fault = Cursor.zeros(1), faults.Fault.zeros(1)
        self.cursor["remaining_sreg"] = program.remaining_sreg
        self.cursor["core"], self.cursor["core_words"] = core, table.arena_words
        self.cursor["chip_cores"] = len(chip.spans)
        self.cursor["shared_macs"] = _LEAST_SHARED_MACS if pool else 0
        self.requests = Request.zeros(program.symbols.words[Space.SEMAPHORE] + 1)

    def memory(self, buffer: Buffer) -> tuple[Words, Poison]:
        """A buffer's words and their poison, flat."""
        place = self.arena.table.places[buffer]
        start = self._space.starts[self.launch.program.symbols.buffers[buffer]]
        place = slice(start, start + place.stop - place.start)
        return self.arena.words[place], self.arena.poison[place]

    def run(
        self, *, pausing: int = 0, basic_blocks: int = NEVER, stop: Event | None = None
    ) -> None:
        """To the end, past the next op that `pausing` names, or until `basic_blocks` have run."""
        table, cursor = self.arena.table, self.cursor
        cursor["pausing"], cursor["max_basic_blocks"] = pausing, basic_blocks
        state = self._space, self.blocks, self.sregs, self.requests, cursor, self.fault
        arguments = table.code, table.windows, table.strides, *state
        while not (stop and stop.is_set()):
            is_unfinished = interpret(*arguments)
            if self.pool and cursor["is_at_shared_dot"][0]:
                self._share_dot(self.pool)
            elif self.fault["kind"][0] == faults.POISONED_OUTPUT:
                self._note_poison(stop)
                if not is_unfinished:
                    return
            elif self.fault["kind"][0]:
                self.fault["core"] = self.core
                raise_fault(self.launch, self.fault[0])
            elif not is_unfinished:
                return

    def _share_dot(self, pool: Executor) -> None:
        """Each thread runs the next instruction on some of its rows, which changes no bit."""
        table, ins = self.arena.table, self.arena.table.code[self.cursor["pc"][0]]

        def multiply(rows: NDArray[np.int64]) -> None:
            blocks, cursor = self.blocks.copy(), self.cursor.copy()
            for block in (blocks[ins["a"]], blocks[ins["dst"]]):
                columns = block["size"] // self.blocks[ins["a"]]["rows"]
                block["start"] += rows[0] * columns
                block["rows"], block["size"] = len(rows), len(rows) * columns
            cursor["shared_macs"], cursor["pausing"] = 0, AT_EACH_BLOCK
            space = self._space._replace(workspace=np.empty_like(self._space.workspace))
            state = space, blocks, self.sregs, self.requests, cursor, self.fault
            interpret(table.code, table.windows, table.strides, *state)

        count = self.blocks[ins["a"]]["rows"]
        parts = min(host.thread_count() * _SPANS_A_THREAD, count // _LEAST_ROWS_A_PART)
        waiting = iter(np.array_split(np.arange(count), parts))  # for whichever thread is free

        def work() -> None:
            for rows in waiting:
                multiply(rows)

        others = [pool.submit(work) for _ in range(min(host.thread_count(), parts) - 1)]
        work()
        for job in others:
            job.result()
        self.blocks[ins["dst"]]["poisoned"] = self.cursor["is_at_shared_dot"] = 0
        self.cursor["pc"] += 1

    def _note_poison(self, stop: Event | None) -> None:
        """A DMA has taken poison to HBM. For a thread, that may be what an earlier span left."""
        fault = self.fault[0]
        chip, core = on_its_chip(self.launch, int(fault["home"]))
        fault["kind"], target = 0, self.arena.table.windows["base"][fault["window"] + 1]
        if stop:
            stop.set()
        elif chip.shadows and (shadow := chip.shadows.of_arrays[target]):
            time = write_time(core, fault["remaining"], fault["source"])
            shadow.header[fault["detail"]] = max(shadow.header[fault["detail"]], time)

    def catch_up(self) -> None:
        """Past the next op at which the timing pass pauses in lockstep."""
        self.run(pausing=IN_LOCKSTEP)

    def defers(self, first_window: int) -> bool:
        return bool(self.arena.table.windows["flags"][first_window + 1] & DEFERRED)

    def show(self, op: Print) -> None:
        print_output.show(
            op, lambda b: self.memory(b)[0].view(b.type.format.wide.dtype).reshape(b.type.shape)
        )


def table_of(program: Program) -> Table:
    if program.symbols not in _tables:
        _tables[program.symbols] = build_table(program)
    return _tables[program.symbols]


def make_workers(
    launch: AnyLaunch, pool: Executor | None = None, *, is_visible: bool = True
) -> list[Worker]:
    """One for each core."""
    arena = Arena(launch.program, cores := len(cores_of(launch)))
    arena.is_visible = is_visible
    return [Worker(launch, core, arena, pool) for core in range(cores)]


def dot_helpers() -> AbstractContextManager[Executor | None]:
    """Threads that start only if there is a dot to share."""
    helpers = host.thread_count() - 1
    return ThreadPoolExecutor(helpers) if helpers else nullcontext()


def run_values(launch: KernelLaunch, timed: Control) -> None:
    """For a kernel whose cores need nothing from one another, and whose timing has been run."""
    program, spans, table = launch.program, launch.spans, table_of(launch.program)
    elements = sum(x.size for x in launch.arrays if x is not None)
    budget = max(_BUDGET_BYTES_AN_ELEMENT * elements, _LEAST_BUDGET_BYTES)
    threads = min(host.thread_count(), budget // (5 * (table.arena_words - table.idle_words)))
    if threads > 1 and not program.symbols.cells:
        each = -(-threads * _SPANS_A_THREAD // len(spans))
        parts = [part for span in spans for part in subdivide(program.kernel, span, each)]
        blocks = int(np.count_nonzero(timed.visits.any(axis=0)))
        threads = min(threads, len(parts))
        if threads > 1 and _in_threads(launch._replace(spans=parts), threads, blocks):
            return
    with _borrowed(program) as arena, dot_helpers() as pool:
        for core in range(len(spans)):
            Worker(launch, core, arena, pool).run()


def _in_threads(launch: KernelLaunch, threads: int, blocks: int) -> bool:
    """Whether the spans proved independent, as `parallel` promises.

    One that needs what an earlier span left in VMEM meets poison, and stops them all if it uses
    that. One that shares an output block with another writes it back a second time, so that there
    are more write-backs than `blocks`.
    """
    program, stop = launch.program, Event()
    waiting: SimpleQueue[int | None] = SimpleQueue()
    for number in [*range(len(launch.spans)), *[None] * threads]:
        waiting.put(number)

    def work(arena: Arena) -> int:
        written = 0
        try:
            while (number := waiting.get()) is not None and not stop.is_set():
                worker = Worker(launch, number, arena)
                worker.run(stop=stop)
                written += int(worker.cursor["written_blocks"][0])
        except Error:
            stop.set()
        return written

    # Arenas come back in the order that they left, so this thread's is still in its core's caches.
    with ExitStack() as stack:
        own, *arenas = (stack.enter_context(_borrowed(program)) for _ in range(threads))
        pool = stack.enter_context(ThreadPoolExecutor(threads - 1))
        stack.callback(stop.set)
        others = [pool.submit(work, arena) for arena in arenas]
        written = work(own) + sum(job.result() for job in others)
        return written == blocks and not stop.is_set()
