"""Runs a program in float64, kernels included, with an arithmetic of the caller's choice.

There is no timing here, and no check for misuse: the machine has run the program already, so it
has no races, and a copy may as well happen at the moment that it starts.
"""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpusim.compiler.vliw.grid_spans import Span, core_spans
from tpusim.ir import ops
from tpusim.ir.graph import Buffer, Kernel, Op, Operand, Region, Space, Value, Window
from tpusim.validator.error_bounds import Array, floats_widened, widened

Arithmetic = Callable[[Op, Sequence[Array]], Array]
# Gives control to the other cores while it waits for one of them.
Turns = Generator[None, None, list[Array]]


@dataclass
class Shadow:
    """A program and its arguments. A loop that only rounding ends would go on for ever here."""

    region: Region
    args: Sequence[Any]
    cores: int
    most_turns: int
    empty: Mapping[int, Array] = field(default_factory=dict)  # results that are not in the graph
    was_cut_off: bool = False

    def run(self, arithmetic: Arithmetic, args: Sequence[Any] | None = None) -> list[Array]:
        given = [floats_widened(np.asarray(x)) for x in (self.args if args is None else args)]
        with np.errstate(all="ignore"):
            results = list(_finished(_Core(self, arithmetic).run(self.region, given)))
        for place, array in self.empty.items():
            results.insert(place, array)
        return list(map(widened, results))


@dataclass
class _Core:
    shadow: Shadow
    arithmetic: Arithmetic
    number: int = 0
    memory: dict[Buffer, Array] = field(default_factory=dict)
    semaphores: Counter[Any] = field(default_factory=Counter)  # of all the cores
    known: dict[Value, Array] = field(default_factory=dict)
    _dying: dict[Region, dict[Op, list[Value]]] = field(default_factory=dict)

    def run(self, region: Region, arguments: Sequence[Any]) -> Turns:
        known, dying = self.known, self._last_reads(region)
        known.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            if isinstance(op, ops.Constant) and op.result in known:
                continue
            operands = [known[value] for value in op.operands]
            if op.regions or isinstance(op, ops.Wait):
                results = yield from self._control(op, operands)
            else:
                results = self._results(op, operands)
            known.update(zip(op.results, results, strict=True))
            for value in dying.get(op, ()):
                del known[value]
        return [known[value] for value in region.results]

    def _last_reads(self, region: Region) -> dict[Op, list[Value]]:
        if region not in self._dying:
            last_reader = {value: op for op in region.ops for value in op.reads}
            dying = self._dying[region] = {}
            for value in {x for op in region.ops for x in op.results} - {*region.results}:
                if value in last_reader and not value.is_scalar:
                    dying.setdefault(last_reader[value], []).append(value)
        return self._dying[region]

    def _control(self, op: Op, operands: list[Array]) -> Turns:
        match op:
            case ops.Cond():
                return (yield from self.run(op.regions[0 if operands[0] else 1], []))
            case ops.Loop():
                for _ in range(self.shadow.most_turns):
                    if not operands[0]:
                        break
                    operands = yield from self.run(op.regions[0], operands[1:])
                self.shadow.was_cut_off |= bool(operands[0])
                return operands[1:]
            case ops.Wait():
                semaphore = self._semaphore(op.windows[0], self.number)
                for _ in range(self.shadow.most_turns):
                    if self.semaphores[semaphore] >= operands[0]:
                        break
                    yield
                self.semaphores[semaphore] -= int(operands[0])
                return []
        return (yield from self.run(op.regions[0], operands))

    def _results(self, op: Op, operands: list[Array]) -> list[Array]:
        match op:
            case ops.KernelCall():
                return self._kernel(op.kernel, operands)
            case ops.Load():
                part = self._part(op.windows[0]).reshape(op.result.type.shape)
                return [part if op.windows[0].buffer.role == "input" else part.copy()]
            case ops.Store():
                part = self._part(op.windows[0])
                part[...] = np.reshape(operands[0], part.shape)
            case ops.DmaStart() if operands[0]:
                source, target = map(self._part, op.windows[:2])
                target[...] = source.reshape(target.shape)
            case ops.Signal():
                core = int(operands[1]) if len(operands) > 1 else self.number
                self.semaphores[self._semaphore(op.windows[0], core)] += int(operands[0])
            case _ if op.results:
                return [self.arithmetic(op, operands)]
        return []

    def _part(self, window: Window) -> Array:
        if window.buffer not in self.memory:
            self.memory[window.buffer] = _unwritten(window.buffer)
        return self.memory[window.buffer][_box(self._starts(window), window.sizes)]

    def _starts(self, window: Window) -> list[int]:
        return [int(self.known[start]) for start in window.starts]

    def _semaphore(self, window: Window, core: int) -> tuple[Any, ...]:
        return window.buffer, core, *self._starts(window)

    def _kernel(self, kernel: Kernel, inputs: list[Array]) -> list[Array]:
        arrays = [x.reshape(o.array.type.shape) for x, o in zip(inputs, kernel.inputs, strict=True)]
        arrays += [_unwritten(output.array) for output in kernel.outputs]
        for source, target in kernel.aliases:
            arrays[len(inputs) + target][...] = arrays[source]
            if not kernel.inputs[source].depth:
                arrays[source] = arrays[len(inputs) + target]
        shared = {x: _unwritten(x) for x in kernel.scratch if x.space in (Space.CMEM, Space.HBM)}
        first = _Core(self.shadow, self.arithmetic)
        running = [
            replace(first, number=number, memory=dict(shared), known={})._steps(kernel, s, arrays)
            for number, s in enumerate(core_spans(kernel, self.shadow.cores))
        ]
        while running:
            running = [core for core in running if next(core, "done") is None]
        return arrays[len(inputs) :]

    def _steps(self, kernel: Kernel, span: Span, arrays: list[Array]) -> Iterator[None]:
        places: dict[Operand, list[int]] = {}
        for step in range(span.steps):
            indices, overhanging = list(map(np.int32, span.indices(kernel, step))), []
            for operand, array in zip(kernel.operands, arrays, strict=True):
                sizes = operand.block_sizes
                units = [1] * len(sizes) if operand.by_element else sizes
                blocks = _finished(self.run(operand.index_map, indices))
                starts = [int(block) * unit for block, unit in zip(blocks, units, strict=True)]
                inside = array[_box(starts, sizes)]
                is_new, places[operand] = places.get(operand) != starts, starts
                if inside.shape == sizes:  # only axes of length 1 are dropped, so this is a view
                    self.memory[operand.block] = inside.reshape(operand.block.type.shape)
                    continue
                if is_new:
                    self.memory[operand.block] = _unwritten(operand.block)
                block = self.memory[operand.block].reshape(sizes)
                block = block[_box([max(-start, 0) for start in starts], inside.shape)]
                if is_new:
                    block[...] = inside
                if operand.array.role == "output":
                    overhanging.append((inside, block))
            yield from self.run(kernel.body, indices)
            for inside, block in overhanging:
                inside[...] = block


def _box(starts: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(max(at, 0), max(at + n, 0)) for at, n in zip(starts, sizes, strict=True))


def _unwritten(buffer: Buffer) -> Array:
    kind = buffer.type
    return (
        np.full(kind.shape, math.nan) if kind.format.is_float else np.zeros(kind.shape, kind.dtype)
    )


def _finished(turns: Turns) -> list[Array]:
    """The results of a region that waits for no other core."""
    try:
        while True:
            next(turns)
    except StopIteration as stop:
        results: list[Array] = stop.value
        return results
