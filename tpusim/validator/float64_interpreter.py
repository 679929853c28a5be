"""Interprets a program in float64, kernels included, under one of the `arithmetic_models`.

It has no timing, and does not check for misuse. The machine has run the program already, so it has
no races, and a DMA can take effect at the moment that it starts.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from tpusim.compiler.vliw.grid_spans import Span, core_spans, with_grid_sizes
from tpusim.core.isa import CORES_PER_CHIP_ID
from tpusim.ir import Buffer, Kernel, Op, Operand, Region, Space, Value, Window, ops
from tpusim.ir.evaluator import evaluate_in_float64
from tpusim.ir.graph import last_reads
from tpusim.ir.memory_effects import spans_chips, written_buffers
from tpusim.numerics.formats import HostArray
from tpusim.spmd.partitioner import Partition
from tpusim.validator.buffer_views import read_view, write_view
from tpusim.validator.float64_slice import Arithmetic as Arithmetic
from tpusim.validator.float64_slice import Chips, Coroutine
from tpusim.validator.floats import floats_widened, widened

Semaphore = tuple[Buffer, int, *tuple[int, ...]]  # its array, its core and its index

_WAITING = ops.Wait | ops.DmaWait | ops.KernelCall | ops.Collective


@dataclass
class Float64Interpreter:
    """A program and its arguments. On a slice, the region is one chip's, and they are whole."""

    region: Region
    args: Sequence[HostArray]
    cores: int
    max_iterations: int  # a loop that only rounding ends would otherwise never end
    empty: Mapping[int, HostArray] = field(default_factory=dict)  # results that the graph omits
    partition: Partition | None = None
    was_cut_off: bool = False

    def run(
        self, arithmetic: Arithmetic = evaluate_in_float64, args: Sequence[ArrayLike] | None = None
    ) -> list[HostArray]:
        given = [floats_widened(np.asarray(x)) for x in (self.args if args is None else args)]
        results = self.results(arithmetic, given)
        for place, array in self.empty.items():
            results.insert(place, array)
        return list(map(widened, results))

    def results(self, arithmetic: Arithmetic, args: Sequence[HostArray]) -> list[HostArray]:
        """As `arithmetic` leaves them, from arguments that are not widened either."""
        with np.errstate(all="ignore"):
            if not self.partition:
                return list(_run_to_end(_Core(self, arithmetic).run(self.region, args)))
            chips = Chips(self.partition, arithmetic)
            return chips.run(
                lambda chip, own: _Core(self, arithmetic, chips, chip).run(self.region, own), args
            )


@dataclass
class _Core:
    program: Float64Interpreter
    arithmetic: Arithmetic
    chips: Chips | None = None
    chip: int = 0
    number: int = 0  # among the cores of all the chips that the kernel spans
    chip_cores: int = 1
    memories: list[dict[Buffer, HostArray]] = field(default_factory=list)  # of all the cores
    semaphores: Counter[Semaphore] = field(default_factory=Counter)  # of all the cores
    values: dict[Value, HostArray] = field(default_factory=dict)
    written: Collection[Buffer] = ()  # by the kernel's body
    _last_reads: dict[Region, dict[Op, list[Value]]] = field(default_factory=dict)

    @property
    def memory(self) -> dict[Buffer, HostArray]:
        return self.memories[self.number]

    def run(self, region: Region, arguments: Sequence[HostArray]) -> Coroutine:
        if region not in self._last_reads:  # scalars stay, so that a constant is computed once
            self._last_reads[region] = {
                op: [x for x in dying if not x.is_scalar]
                for op, dying in last_reads(region).items()
            }
        values, dead = self.values, self._last_reads[region]
        values.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            if isinstance(op, ops.Constant) and op.result in values:
                continue
            operands = [values[value] for value in op.operands]
            if op.regions or isinstance(op, _WAITING):
                results = yield from self._control(op, operands)
            else:
                results = self._results(op, operands)
            values.update(zip(op.results, results, strict=True))
            for value in dead.get(op, ()):
                del values[value]
        return [values[value] for value in region.results]

    def _control(self, op: Op, operands: list[HostArray]) -> Coroutine:
        match op:
            case ops.KernelCall():
                return (yield from self._kernel(op, operands))
            case ops.Collective():
                assert self.chips
                return (yield from self.chips.exchange(op, self.chip, operands[0]))
            case ops.Cond():
                return (yield from self.run(op.regions[0 if operands[0] else 1], []))
            case ops.Loop():
                for _ in range(self.program.max_iterations):
                    if not operands[0]:
                        break
                    operands = yield from self.run(op.regions[0], operands[1:])
                self.program.was_cut_off |= bool(operands[0])
                return operands[1:]
            case ops.Wait() | ops.DmaWait():
                semaphore, amount = self._semaphore(op.windows[0], self.number), int(operands[0])
                amount *= (op.unit_bytes or 0) if isinstance(op, ops.DmaWait) else 1
                for _ in range(self.program.max_iterations if len(self.memories) > 1 else 0):
                    if self.semaphores[semaphore] >= amount:
                        break
                    yield
                self.semaphores[semaphore] -= amount
                return []
        return (yield from self.run(op.regions[0], operands))

    def _results(self, op: Op, operands: list[HostArray]) -> list[HostArray]:
        match op:
            case ops.ChipIndex():
                return [np.array(self.chip, np.int32)]
            case ops.Load() if op.windows[0].buffer.is_semaphore:
                held = self.semaphores[self._semaphore(op.windows[0], self.number)]
                return [np.array(held, np.int32)]
            case ops.Load():
                found, buffer = self._read(op.windows[0]), op.windows[0].buffer
                is_fixed = buffer.role == "input" and buffer not in self.written
                return [(found if is_fixed else found.copy()).reshape(op.result.type.shape)]
            case ops.Store():
                self._write(op.windows[0], operands[0], self.number)
            case ops.DmaStart() if operands[-1]:
                core = self._peer(int(operands[0]), op.across) if op.is_remote else self.number
                if not op.fence:
                    self._write(op.windows[1], self._read(op.windows[0]), core)
                semaphore = self._semaphore(op.windows[2], core)
                self.semaphores[semaphore] += int(operands[-1]) * (op.unit_bytes or 0)
            case ops.Signal():
                core = self._peer(int(operands[1]), op.across) if len(operands) > 1 else self.number
                amount = 1 if op.timer else int(operands[0])
                self.semaphores[self._semaphore(op.windows[0], core)] += amount
            case ops.TableUpdate():
                return [self.arithmetic(part, operands) for part in op.by_result()]
            case _ if op.results:
                return [self.arithmetic(op, operands)]
        return []

    def _peer(self, named: int, across: bool | None) -> int:
        chip, core = divmod(self.number, self.chip_cores)
        if not across:
            return chip * self.chip_cores + named
        chip, other = divmod(named, CORES_PER_CHIP_ID)
        return chip * self.chip_cores + (other - 1 if other else core)

    def _memory(self, buffer: Buffer, core: int) -> HostArray:
        memory = self.memories[core]
        if buffer not in memory:
            memory[buffer] = _uninitialized(buffer)
        return memory[buffer]

    def _box(self, window: Window) -> tuple[slice, ...]:
        lengths = {axis: int(self.values[length]) for axis, length in window.lengths}
        sizes = [lengths.get(axis, size) for axis, size in enumerate(window.sizes)]
        return _slices(self._starts(window), sizes)

    def _read(self, window: Window) -> HostArray:
        memory = self._memory(window.buffer, self.number)
        if window.view:
            return read_view(memory, window, self._box(window))
        return memory[self._box(window)]

    def _write(self, window: Window, values: HostArray, core: int) -> None:
        memory, box = self._memory(window.buffer, core), self._box(window)
        if window.view:
            write_view(memory, window, box, values)
        else:
            memory[box] = np.reshape(values, memory[box].shape)

    def _starts(self, window: Window) -> list[int]:
        return [int(self.values[start]) for start in window.starts]

    def _semaphore(self, window: Window, core: int) -> Semaphore:
        return window.buffer, core, *self._starts(window)

    def _kernel(self, call: ops.KernelCall, inputs: list[HostArray]) -> Coroutine:
        kernel = with_grid_sizes(call.kernel, inputs)
        chips = self.chips if spans_chips(kernel) else None
        inputs = list(map(np.array, inputs)) if chips else inputs  # which others may write
        arrays = [x.reshape(o.array.type.shape) for x, o in zip(inputs, kernel.inputs, strict=True)]
        arrays += [_uninitialized(output.array) for output in kernel.outputs]
        for source, target in kernel.aliases:
            arrays[len(inputs) + target][...] = arrays[source]
            if not kernel.inputs[source].depth:
                arrays[source] = arrays[len(inputs) + target]
        shared = {
            x: _uninitialized(x) for x in kernel.scratch if x.space in (Space.CMEM, Space.HBM)
        }
        spans, written = core_spans(kernel, self.program.cores), written_buffers(kernel.body)
        count, first = (chips.mesh.chips, self.chip * len(spans)) if chips else (1, 0)
        memories = [dict[Buffer, HostArray]() for _ in range(count * len(spans))]
        semaphores, started, ended = Counter[Semaphore](), set[int](), set[int]()
        if chips:
            common = memories, semaphores, started, ended
            memories, semaphores, started, ended = chips.shared(call, self.chip, count, common)
        core = replace(self, chip_cores=len(spans), memories=memories, semaphores=semaphores)
        running = []
        for number, span in enumerate(spans, first):
            memories[number].update(shared)
            own = replace(core, number=number, values={}, written=written)
            running.append(own._steps(kernel, span, arrays))
        for steps in running if chips else ():
            next(steps, None)  # no chip may send before every chip has its first blocks
        yield from self._meet(started, count)
        while running:
            running = [steps for steps in running if next(steps, "done") is None]
            if chips:
                chips.events += 1
                yield
        yield from self._meet(ended, count)
        return arrays[len(inputs) :]

    def _meet(self, present: set[int], chips: int) -> Iterator[None]:
        present.add(self.chip)
        while len(present) < chips:
            yield
        if self.chips:
            self.chips.events += 1

    def _steps(self, kernel: Kernel, span: Span, arrays: list[HostArray]) -> Iterator[None]:
        places: dict[Operand, list[int]] = {}
        for step in range(span.steps):
            indices, overhanging = [np.array(i, np.int32) for i in span.indices(kernel, step)], []
            for operand, array in zip(kernel.operands, arrays, strict=True):
                sizes = operand.block_sizes
                units = [1] * len(sizes) if operand.by_element else sizes
                blocks = _run_to_end(self.run(operand.index_map, indices))
                starts = [int(block) * unit for block, unit in zip(blocks, units, strict=True)]
                inside = array[_slices(starts, sizes)]
                is_new, places[operand] = places.get(operand) != starts, starts
                is_input = operand.array.role == "input" and operand.block is not operand.array
                # Only axes of length 1 are dropped, so a reshape gives a view.
                if inside.shape == sizes and not (is_input and operand.block in self.written):
                    self.memory[operand.block] = inside.reshape(operand.block.type.shape)
                    continue
                if is_new:
                    self.memory[operand.block] = _uninitialized(operand.block)
                block = self.memory[operand.block].reshape(sizes)
                block = block[_slices([max(-start, 0) for start in starts], inside.shape)]
                if is_new:
                    block[...] = inside
                if operand.array.role == "output":
                    overhanging.append((inside, block))
            if step == 0:
                yield
            yield from self.run(kernel.body, indices)
            for inside, block in overhanging:
                inside[...] = block


def _slices(starts: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(max(at, 0), max(at + n, 0)) for at, n in zip(starts, sizes, strict=True))


def _uninitialized(buffer: Buffer) -> HostArray:
    kind = buffer.type
    is_float = kind.format.is_float
    return np.full(kind.shape, math.nan) if is_float else np.zeros(kind.shape, kind.dtype)


def _run_to_end(coroutine: Coroutine) -> list[HostArray]:
    """The results of a region that waits for no other core."""
    try:
        while True:
            next(coroutine)
    except StopIteration as stop:
        results: list[HostArray] = stop.value
        return results
