"""Follows poison through HBM from kernel to kernel, and reports it only where it is used."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.engines import garbage_causes
from tpusim.engines.garbage_causes import Cause, Kind
from tpusim.engines.kernel_launch import KernelLaunch
from tpusim.engines.shadows import Shadow, Shadows
from tpusim.errors import Error
from tpusim.ir import Op, Operand, Shape, Value, ops
from tpusim.ir.source_locations import located, warn_portability
from tpusim.memory.poison import FIRST_INHERITED, FIRST_TAGGED, is_inherited
from tpusim.numerics.formats import BOOL, HostArray

# Set where a program's results go on to code that is not simulated, which may yet drop garbage.
RESULTS_ARE_INTERMEDIATE: ContextVar[bool] = ContextVar("results_are_intermediate", default=False)
# Set by a search for the fastest program, which one that skips blocks of its result would win.
GAPS_ARE_ERRORS: ContextVar[bool] = ContextVar("gaps_are_errors", default=False)


class Garbage(NamedTuple):
    """An array's shadow, and the cause of each code in it."""

    shadow: Shadow
    causes: dict[int, Cause]

    def recoded(self, code_of: Callable[[Cause], int]) -> "Garbage":
        """A copy with other codes."""
        table, shadow = np.zeros(256, np.uint8), Shadow(self.shadow.codes.size)
        table[list(self.causes)] = list(map(code_of, self.causes.values()))
        shadow.codes_to_write()[:] = table[self.shadow.codes]
        return Garbage(shadow, {int(table[code]): x for code, x in self.causes.items()})


class GarbageTracker:
    def __init__(self) -> None:
        self._arrays: dict[Value, Garbage] = {}  # the live ones that hold any
        self._launched: dict[int, Cause] = {}  # the codes in the arrays of the last launch

    def assign(self, targets: Iterable[Value], sources: Iterable[Value | None]) -> None:
        """Each target becomes another name for its source. With None, it is clean or dead."""
        pairs = zip(targets, sources, strict=False) if self._arrays else ()
        for target, garbage in [(x, source and self._arrays.get(source)) for x, source in pairs]:
            if garbage:
                self._arrays[target] = garbage
            else:
                self._arrays.pop(target, None)

    def of(self, value: Value) -> Garbage | None:
        return self._arrays.get(value)

    def receive(self, value: Value, garbage: Garbage | None) -> None:
        """From other chips, whose codes mean nothing here."""
        self._arrays.pop(value, None)
        if garbage:
            taken = dict[int, Cause]()
            self._arrays[value] = garbage.recoded(lambda cause: self._new_code(cause, taken))

    def add_empty(self, op: Op) -> None:
        shadow, causes = Shadow(op.result.type.size), dict[int, Cause]()
        shadow.codes_to_write()[:] = self._new_code(garbage_causes.of_empty(op.source), causes)
        self._arrays[op.result] = Garbage(shadow, causes)

    def relayout(self, op: ops.Relayout) -> None:
        """The garbage moves with its elements, and any in the padding is dropped."""
        self._arrays.pop(op.result, None)
        if garbage := self._arrays.get(op.operands[0]):
            codes = op.evaluate(garbage.shadow.codes.reshape(op.operands[0].type.shape))
            shadow = Shadow(codes.size)
            shadow.codes_to_write()[:] = codes.ravel()
            if causes := {k: v for k, v in garbage.causes.items() if (codes == k).any()}:
                self._arrays[op.result] = Garbage(shadow, causes)

    def are_clean(self, values: Iterable[Value]) -> bool:
        return self._arrays.keys().isdisjoint(values)

    def shadows_for(self, launch: KernelLaunch, inputs: Sequence[Value]) -> Shadows:
        kernel, given = launch.program.kernel, list(map(self._arrays.get, inputs))
        self._launched = {}
        for garbage in filter(None, given):
            self._launched |= garbage.causes
        shadows = [garbage.shadow if garbage else None for garbage in given]
        outputs = [Shadow(out.array.type.size) for out in kernel.outputs]
        for source, target in kernel.aliases:
            if before := shadows[source]:
                outputs[target].codes_to_write()[:] = before.codes
            shadows[source] = outputs[target]
        for out, shadow in zip(kernel.outputs, outputs, strict=True):
            if _is_read_back(launch, out):
                cause = garbage_causes.of_read_back(kernel, out)
                shadow.codes_to_write()[:] = self._new_code(cause, self._launched)
        return Shadows([*shadows, *outputs])

    def retire(self, launch: KernelLaunch, op: Op, inputs: Sequence[Value]) -> None:
        """Find the garbage in the results of a kernel that has run."""
        assert launch.shadows and launch.shadows.finished
        kernel, control = launch.program.kernel, launch.shadows.finished
        if isinstance(op, ops.KernelCall) and self._launched:
            self._name_reader(launch, inputs)
        count = len(kernel.inputs)
        outputs = kernel.outputs, launch.arrays[count:], launch.shadows.of_arrays[count:]
        for value, out, array, shadow in zip(op.results, *outputs, strict=False):
            assert shadow and array is not None
            self._arrays.pop(value, None)
            if out.array.role == "scratch":
                continue
            # The compiler's own kernels write each element once.
            has_gaps = isinstance(op, ops.KernelCall) and not _is_read_back(launch, out)
            for gap in garbage_causes.gaps(launch, out, control) if has_gaps else ():
                elements = gap.elements(array.shape)
                array[elements] = 0  # whichever core wrote last
                code = self._new_code(gap.cause, self._launched)
                shadow.codes_to_write()[elements.ravel()] = code
            if shadow.is_dirty and shadow.codes.any():
                self._arrays[value] = Garbage(shadow, self._renumber(launch, out, shadow))

    def _name_reader(self, launch: KernelLaunch, inputs: Sequence[Value]) -> None:
        kernel = launch.program.kernel
        for operand, value in zip(kernel.inputs, inputs, strict=True):
            for code in self._arrays[value].causes if value in self._arrays else ():
                reads = (x for x in kernel.body.walk() if isinstance(x, ops.Load | ops.DmaStart))
                read = next((x for x in reads if x.windows[0].buffer is operand.block), None)
                if read and not (cause := self._launched[code]).reader:
                    reader = f"{kernel.name} reads it from {operand.block.name} at {read.source}"
                    self._launched[code] = cause._replace(reader=reader)

    def _renumber(self, launch: KernelLaunch, out: Operand, shadow: Shadow) -> dict[int, Cause]:
        """Give the kernel's own codes numbers that mean the same to the kernels that follow."""
        codes, causes = shadow.codes, {}
        for code in filter(None, np.unique(codes).tolist()):
            if not is_inherited(code):
                cause = garbage_causes.of_code(launch, out, code, shadow.first_write(code))
                codes[codes == code] = (new := self._new_code(cause, self._launched))
                code = new
            causes[code] = self._launched[code]
        return causes

    def _new_code(self, cause: Cause, causes: dict[int, Cause]) -> int:
        """A code for `cause`, which it joins `causes` under. Bugs take the high ones, which win."""
        taken = {k: v for x in self._arrays.values() for k, v in x.causes.items()} | causes
        codes = range(FIRST_INHERITED, FIRST_TAGGED)[:: -1 if cause.kind.is_bug else 1]
        # Past so many causes at once, one stands for several.
        code = next((x for x in codes if taken.get(x, cause) == cause), codes[0])
        causes[code] = taken.get(code, cause)
        return code

    def take_zeros(self, values: Sequence[Value], use: str, op: Op) -> bool:
        """Warn of the arrays whose only garbage is memory that read as zeros, and call them clean.
        Gives whether there were any."""
        count = len(self._arrays)
        for value in values:
            causes = self._arrays[value].causes.values() if value in self._arrays else ()
            if {cause.kind for cause in causes} == {Kind.UNFILLED}:
                del self._arrays[value]
                problem = f"uninitialised memory from {min(causes, key=_rank).source} reaches {use}"
                warn_portability(f"{problem}, as zeros here; write it first", op.source)
        return len(self._arrays) < count

    def require_clean(self, values: Sequence[Value], use: str, op: Op) -> None:
        """For what the host or the SparseCores read, which follow no poison."""
        self.take_zeros(values, use, op)
        for garbage in filter(None, map(self._arrays.get, values)):
            cause = min(garbage.causes.values(), key=_rank)
            problem = f"garbage reaches {use}, which comes from {cause.source}: {_text(cause)}"
            raise located(Error(problem), op.source)

    def warn_of_use(self, values: Iterable[Value], op: Op) -> None:
        for garbage in filter(None, map(self._arrays.get, values)):
            for cause in garbage.causes.values():
                warn_portability(
                    f"{_text(cause)}. A {op.opcode} at {op.source} reads it", cause.source
                )

    def raise_bugs(self, results: Sequence[Value], among: Sequence[Value]) -> None:
        """Name the first bug whose garbage is in one of the program's results."""
        if self._arrays and not RESULTS_ARE_INTERMEDIATE.get():
            bugs = [found for found in self._in(results, among) if found[0].kind.is_bug]
            for cause, name, elements in sorted(bugs, key=lambda found: _rank(found[0])):
                raise located(Error(_with_elements(cause, name, elements)), cause.source)

    def report(self, results: Sequence[Value], arrays: Sequence[HostArray]) -> None:
        """Warn of the garbage in the program's results, and make it conspicuous in their arrays."""
        self.raise_bugs(results, results)
        may_be_dropped = RESULTS_ARE_INTERMEDIATE.get()
        # A kernel may race on an output that is only its scratch, but one of its results is used.
        is_race_used = all(map(self._is_raced, results))
        for value, array in zip(results, arrays, strict=True):
            for cause, name, elements in self._in(results, [value]):
                is_unfilled = cause.kind is Kind.UNFILLED and not may_be_dropped
                if cause.kind is not Kind.PADDING and not is_unfilled:  # those two read as zeros
                    array[elements] = _conspicuous(value.type)
                is_bug = cause.kind is Kind.COMPUTED or (cause.kind is Kind.RACED and is_race_used)
                if not may_be_dropped or is_bug:
                    warn_portability(_with_elements(cause, name, elements), cause.source)

    def _is_raced(self, value: Value) -> bool:
        causes = self._arrays[value].causes.values() if value in self._arrays else ()
        return any(cause.kind is Kind.RACED for cause in causes)

    def _in(
        self, results: Sequence[Value], among: Sequence[Value]
    ) -> Iterator[tuple[Cause, str, NDArray[np.bool_]]]:
        for value in (x for x in among if x in self._arrays and x in results):
            shadow, causes = self._arrays[value]
            name = f"result {results.index(value)}" if len(results) > 1 else "the result"
            for code, cause in causes.items():
                yield cause, name, (shadow.codes == code).reshape(value.type.shape)


def share_causes(trackers: Sequence[GarbageTracker]) -> None:
    """Chips have launched a kernel together, which may copy garbage from one to another."""
    known = {code: x for tracker in trackers for code, x in tracker._launched.items()}
    for tracker in trackers:
        tracker._launched = known | tracker._launched


def report_gaps(launch: KernelLaunch, op: Op, results: Sequence[Value]) -> None:
    """What can be known with no values: which DMAs wrote the program's own results."""
    control = launch.shadows.finished if launch.shadows else None
    if control is None or RESULTS_ARE_INTERMEDIATE.get():
        return
    for value, out in zip(op.results, launch.program.kernel.outputs, strict=False):
        for cause, _, _ in garbage_causes.gaps(launch, out, control) if value in results else ():
            if cause.kind.is_bug or GAPS_ARE_ERRORS.get():
                raise located(Error(cause.problem), cause.source)
            warn_portability(cause.problem, cause.source)


def _is_read_back(launch: KernelLaunch, out: Operand) -> bool:
    """Whether a DMA may read an output before it is written. For any other, what was never written
    can be marked afterwards, which costs a correct kernel nothing."""
    symbols = launch.program.symbols
    if out.is_tiled or out.array in symbols.aliased.values():
        return False
    return any(
        isinstance(x, ops.DmaStart) and x.windows[0].buffer is out.array for x in symbols.ops
    )


def _rank(cause: Cause) -> tuple[bool, tuple[int, int]]:
    return not cause.kind.is_bug, cause.order


def _text(cause: Cause) -> str:
    return f"{cause.problem}. {cause.reader}" if cause.reader else cause.problem


def _with_elements(cause: Cause, name: str, elements: NDArray[np.bool_]) -> str:
    spans, count = [], int(np.count_nonzero(elements))
    for axis in range(elements.ndim):
        found = np.flatnonzero(elements.any(tuple(x for x in range(elements.ndim) if x != axis)))
        spans.append(f"{found[0]}:{found[-1] + 1}")
    where = f"{count:,} of the {elements.size:,} elements of {name}, within [{', '.join(spans)}]"
    return f"{_text(cause)}. The garbage is in {where if spans else name}"


def _conspicuous(kind: Shape) -> float:
    """What Pallas poisons memory with."""
    if kind.format is BOOL:
        return True
    return np.nan if kind.format.is_float else kind.format.minimum
