"""`compile`: from a program's graph to compiled kernels."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion.fusion_pass import Reasons, fuse, is_view, stored_copy
from tpusim.compiler.graph.fusion.launches import Launch, forget_tilings, lower
from tpusim.compiler.graph.hoist_lookups import hoist_lookups
from tpusim.compiler.graph.memory_plan import MemoryPlan, plan_memory, spare_bytes
from tpusim.compiler.graph.passes import optimize
from tpusim.compiler.graph.passes.canonicalize import canonicalize
from tpusim.compiler.graph.rematerialize import rematerialize
from tpusim.compiler.vliw.grid_spans import core_spans
from tpusim.compiler.vliw.program import Program, compile_kernel
from tpusim.engines import fast
from tpusim.errors import Error, format_bytes
from tpusim.ir.graph import Kernel, Op, Region, Source, Space
from tpusim.ir.printer import graph_text, kernel_text
from tpusim.profiler.op_rows import OpRow, op_rows
from tpusim.report.fused_graph import graph_svg
from tpusim.runtime.options import Options, check_options
from tpusim.trace.arguments import Rebuild, admit_arguments, flat_program
from tpusim.trace.graph_tracer import trace, trace_library


@dataclass(frozen=True)
class Compiled:
    """A program, ready to run. All that it shows is text."""

    _region: Region = field(repr=False)  # as traced
    _optimized: Region = field(repr=False)
    _launches: Mapping[Op, Launch] = field(repr=False)
    _reasons: Reasons = field(repr=False)
    _plan: MemoryPlan = field(repr=False)
    _programs: Mapping[Op, Program] = field(repr=False)
    _rebuild: Rebuild = field(repr=False)
    _fn: Callable[..., Any] = field(repr=False)

    @cached_property
    def graph(self) -> str:
        """The program as it was traced. `tpusim.load` reads it, unless it calls a kernel."""
        return graph_text(self._region)

    @cached_property
    def optimized(self) -> str:
        """The program after its passes, as fusions."""
        return graph_text(self._optimized, brief=True)

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """One for each fusion or call of a kernel, in order."""
        texts = {kernel: kernel_text(kernel) for kernel in set(self._kernels)}
        return tuple(texts[kernel] for kernel in self._kernels)

    @cached_property
    def assembly(self) -> str:
        programs = {self._launches[op].kernel: program for op, program in self._programs.items()}
        return "\n\n".join(f"{p.kernel.name}:\n{p.assembly()}" for p in programs.values())

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that the program's arrays take in HBM, CMEM and VMEM, beside its kernels'."""
        return {space.name: size for space, size in self._plan.used_bytes.items()}

    @cached_property
    def picture(self) -> str:
        """The fused graph, as SVG."""
        return graph_svg(list(map(asdict, self._rows.values())))

    def _repr_svg_(self) -> str:
        return self.picture

    @cached_property
    def _rows(self) -> dict[Op, OpRow]:
        return op_rows(self._optimized, self._plan, self._reasons)

    @property
    def _kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self._launches.values()]


def compile(fn: Callable[..., Any], *args: Any, **run_options: Any) -> Compiled:
    """Trace and compile `fn` for these arguments, or their shapes, without running it."""
    fn, args = flat_program(fn, args)
    return compile_for(fn, admit_arguments(args), check_options(**run_options))


def compile_for(fn: Callable[..., Any], args: list[Any], options: Options) -> Compiled:
    return with_programs(lower_for(fn, args, options), options)


def lower_for(fn: Callable[..., Any], args: list[Any], options: Options) -> Compiled:
    """The program as kernels, none of which has its instructions yet."""
    traced, rebuild = trace(fn, args, options.target)
    region, reasons = replace(traced), Reasons()
    if not all(op.name in ("kernel", "literal") or is_view(op) for op in region.ops):
        region = canonicalize(optimize(region), options.chip)
        region, reasons = fuse(region, options.chip, merge=options.fuse)
        hoist_lookups(region)
    spare = spare_bytes(region, options.chip, options.cores) if options.fuse else {}
    region = rematerialize(region, options.chip.hbm_bytes, spare)
    timer = _Timer(options.chip, options.precision, options.cores)
    launches = lower(region, timer, reasons)
    if not _always_launches(region, launches):
        launches = lower(region := stored_copy(region), timer, reasons)
    plan = plan_memory(region, spare)
    _require_hbm(region, plan, launches, options.chip)
    return Compiled(traced, region, launches, reasons, plan, {}, rebuild, fn)


def _always_launches(region: Region, launches: Mapping[Op, Launch]) -> bool:
    def is_entered(op: Op) -> bool:
        return op.name == "cond" or (op.name == "loop" and bool(op.operands[0].constant))

    return any(
        op in launches
        or (is_entered(op) and all(_always_launches(r, launches) for r in op.regions))
        for op in region.ops
    )


def with_programs(lowered: Compiled, options: Options) -> Compiled:
    keys = {kernel: _key(kernel) for kernel in dict.fromkeys(lowered._kernels)}
    programs = {}
    for op, (kernel, operands, _) in lowered._launches.items():
        spaces = lowered._plan.spaces([*(op.operands[at] for at in operands), *op.results])
        if set(spaces) == {Space.HBM}:
            programs[op] = _compile_once(keys[kernel], options.chip, options.precision)
        else:
            programs[op] = _placed(keys[kernel], options.chip, options.precision, spaces)
    return replace(lowered, _programs=programs)


@dataclass(frozen=True)
class _Timer:
    chip: Chip
    precision: str
    cores: int

    def cycles(self, kernel: Kernel) -> int:
        program = _compile_once(_key(kernel), self.chip, self.precision)
        starts = [
            np.zeros(x.array.type.shape, np.int32) if x.block.space is Space.SMEM else None
            for x in kernel.operands
        ]
        return fast.run(program, core_spans(kernel, self.cores), starts).cycles


@dataclass(frozen=True)
class _Key:
    text: str
    sources: tuple[Source | None, ...]  # errors and profiles cite them
    kernel: Kernel = field(compare=False)


@lru_cache(maxsize=128)
def _key(kernel: Kernel) -> _Key:
    parts: list[Any] = [kernel, *kernel.operands, *kernel.body.walk()]
    return _Key(kernel_text(kernel), tuple(part.source for part in parts), kernel)


@lru_cache(maxsize=128)
def _compile_once(key: _Key, chip: Chip, precision: str) -> Program:
    return compile_kernel(key.kernel, chip, precision)


@lru_cache(maxsize=512)
def _placed(key: _Key, chip: Chip, precision: str, spaces: tuple[Space, ...]) -> Program:
    """The kernel's program, with each of its arrays in one of these memories."""
    program = _compile_once(key, chip, precision)
    pairs = zip(program.kernel.operands, spaces, strict=True)
    moved = {operand.array: space for operand, space in pairs if space is not Space.HBM}
    return replace(program, symbols=program.symbols.with_arrays_in(moved))


def forget_compiled() -> None:
    """So that the next run of a program pays for all of its compilation."""
    forget_tilings()
    for cache in (trace_library, _key, _compile_once, _placed):
        cache.cache_clear()


def _require_hbm(
    region: Region, plan: MemoryPlan, launches: Mapping[Op, Launch], chip: Chip
) -> None:
    """A table that only the SparseCores read is stored row by row, and not padded to tiles."""
    needed = plan.used_bytes[Space.HBM]
    if needed > chip.hbm_bytes:
        read = {x for op in launches for x in op.operands}
        tables = {op.operands[0] for op in region.walk() if op.name == "lookup"} - read
        needed -= sum(plan.places[x].life.size_bytes for x in tables)
        needed += sum(x.type.size * x.type.format.itemsize for x in tables)
    if needed > chip.hbm_bytes:
        raise Error(
            f"the arrays take {format_bytes(needed)} of HBM and {chip.name} has "
            f"{format_bytes(chip.hbm_bytes)}; use smaller arrays, a narrower dtype or a larger chip"
        )
