"""Counts overflows, underflows and NaNs where they arise, by pausing the value pass at each op.

A value that is only passed on counts for nothing, and neither does poison.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.core import isa
from tpusim.engines.fast import finish_in_lockstep
from tpusim.engines.fast.interpreter import AT_EACH_BLOCK
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.fast.value_pass import Arena, Worker
from tpusim.engines.kernel_launch import AnyLaunch, KernelLaunch, cores_of
from tpusim.engines.kernel_record import Record
from tpusim.engines.shared_state import NEVER, WORD
from tpusim.ir import Op, Value, ops
from tpusim.numerics import anomalies
from tpusim.numerics.anomalies import Masks
from tpusim.numerics.formats import HostArray


@dataclass(frozen=True)
class Place:
    """An op of a kernel; or, with no `kernel`, an input or its cast."""

    op: str
    kernel: str | None = None
    source: str | None = None  # file and line
    grid_step: tuple[int, ...] = ()


@dataclass(frozen=True)
class Tally:
    count: int = 0
    first: Place | None = None

    def to_dict(self) -> dict[str, Any]:
        first = self.first and {**vars(self.first), "grid_step": list(self.first.grid_step)}
        return {"count": self.count, "first": first}


class AnomalyCounter:
    def __init__(self, counts_wraps: bool = True) -> None:
        self.counts_wraps = counts_wraps  # of arithmetic on integers
        self.tallies = dict.fromkeys(anomalies.KINDS, Tally())

    def add_inputs(self, args: Sequence[HostArray], originals: Sequence[ArrayLike]) -> None:
        """`args` are what the machine is given, and `originals` the same before any cast."""
        for number, (arg, original) in enumerate(zip(args, originals, strict=True), 1):
            self.add(anomalies.held(original), Place(f"input {number}, as it was given"))
            fmt, masks = anomalies.of_cast(original, arg)
            self.add(masks, Place(f"the cast of input {number} to {fmt}"))

    def run(self, launch: KernelLaunch) -> Record:
        """Run a kernel as the fast engine would, but on one thread and with no prints."""
        return self.run_on_slice(launch)[0]

    def run_on_slice(self, launch: AnyLaunch) -> list[Record]:
        cores = len(cores_of(launch))
        timing, arena = Timing(launch, lockstep=True), Arena(launch.program, cores)
        workers: list[Worker] = [_CountingWorker(self, launch, n, arena) for n in range(cores)]
        with np.errstate(all="ignore"):
            return finish_in_lockstep(timing, workers, prints=False)

    def add(self, masks: Masks, place: Place) -> None:
        for kind, mask in masks.items():
            if count := int(np.count_nonzero(mask)):
                tally = self.tallies[kind]
                self.tallies[kind] = Tally(tally.count + count, tally.first or place)


class _CountingWorker(Worker):
    def __init__(self, counter: AnomalyCounter, launch: AnyLaunch, core: int, arena: Arena) -> None:
        super().__init__(launch, core, arena)
        chip, self.span = cores_of(launch)[core]
        self.counter, self.program = counter, chip.program
        self.low_terms, self.merges = _low_terms(self.program.symbols.ops)

    def run(
        self, *, pausing: int = 0, basic_blocks: int = NEVER, stop: Event | None = None
    ) -> None:
        code, body = self.arena.table.code, self.program.symbols.ops
        opcodes, sources, pc = code["op"], code["source"], self.cursor["pc"]
        while pc[0] < len(code):
            super().run(pausing=pausing | AT_EACH_BLOCK, basic_blocks=basic_blocks, stop=stop)
            if opcodes[pc[0] - 1] <= isa.STORE:
                return
            op = body[sources[pc[0] - 1]]
            if isinstance(op, ops.Alu | ops.Dot | ops.Reduce) and op not in self.low_terms:
                self._inspect(op)

    def _inspect(self, op: Op) -> None:
        result, operands = self._values(op.result), list(map(self._values, op.operands))
        if not self.counter.counts_wraps and all(x.dtype.kind != "f" for x in (result, *operands)):
            return
        if isinstance(op, ops.Dot):
            name, masks = "dot", anomalies.of_dot(result, *operands)
        elif op in self.merges:
            name, masks = "dot", anomalies.of_elementwise("dot", result, operands[2:])
        elif isinstance(op, ops.Reduce):
            name = op.scalar_function
            masks = anomalies.of_reduction(name, result, operands[0], op.axis)
            name = "sum" if name == "add" else f"reduction by {name}"
        else:
            name = op.scalar_function
            masks = anomalies.of_elementwise(name, result, operands)
            name = name.replace("to_", "cast to ")
        if not masks:
            return
        block = self.blocks[self.arena.table.numbers[op.result]]
        if block["poisoned"]:
            clean = self.arena.poison[block["start"] :][: result.size] == 0
            masks = {kind: mask.ravel() & clean for kind, mask in masks.items()}
        span, kernel = self.span, self.program.kernel
        step = span.steps - int(self.sregs[self.program.remaining_sreg, WORD])
        place = Place(name, kernel.name, str(op.source), span.indices(kernel, step))
        self.counter.add(masks, place)

    def _values(self, value: Value) -> HostArray:
        start, kind = self.blocks["start"][self.arena.table.numbers[value]], value.type
        words = self.arena.words[start : start + kind.size]
        return words.view(kind.format.wide.dtype).reshape(kind.shape)


def _low_terms(body: Sequence[Op]) -> tuple[set[Op], set[Op]]:
    """The ops on the low terms of f32 dots, and the selects that take or discard their sums."""
    producers = {result: op for op in body for result in op.results}
    dots = [op for op in body if isinstance(op, ops.MxuPass)]
    low: set[Op] = {op for op in dots if not op.useful}
    turned = {op.result: op.operands[0] for op in body if isinstance(op, ops.WeightTranspose)}
    terms = {turned.get(x, x) for op in low for x in op.operands}
    terms -= {turned.get(x, x) for op in dots if op not in low for x in op.operands}
    merges: set[Op] = set()
    for op in body:
        if any(producers.get(x) in low for x in op.operands):
            (merges if op.scalar_function == "select" else low).add(op)
    for term in terms:  # the cast of a remainder
        low |= {producers[term], producers[producers[term].operands[0]]}
    return low, merges
