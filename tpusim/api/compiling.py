"""`compile`: from a program's graph to compiled kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tpusim.api.arguments import Rebuild, admit_arguments, flat_program
from tpusim.api.options import Options, check_options
from tpusim.api.tracing import trace
from tpusim.chips import Chip
from tpusim.compiler.fusion.grouping import Reasons, fuse, is_view, stored_copy
from tpusim.compiler.fusion.lowering import Launch, lower
from tpusim.compiler.lifetimes import last_reads
from tpusim.compiler.passes import optimize
from tpusim.compiler.passes.canonical import canonicalize
from tpusim.compiler.program import Program, compile_kernel
from tpusim.compiler.spans import core_spans
from tpusim.engines import fast
from tpusim.errors import Error, format_bytes
from tpusim.ir.graph import Kernel, Op, Region, Source, Space
from tpusim.ir.text import kernel_text, region_text
from tpusim.memory.layout import hbm_bytes


@dataclass(frozen=True)
class Compiled:
    """A program, ready to run. All that it shows is text."""

    _region: Region = field(repr=False)  # as traced
    _optimized: Region = field(repr=False)
    _launches: Mapping[Op, Launch] = field(repr=False)
    _reasons: Reasons = field(repr=False)
    _programs: Mapping[Kernel, Program] = field(repr=False)
    _rebuild: Rebuild = field(repr=False)
    _fn: Callable[..., Any] = field(repr=False)

    @cached_property
    def graph(self) -> str:
        """The program as it was traced."""
        return region_text(self._region)

    @cached_property
    def optimized(self) -> str:
        """The program after its passes, as fusions."""
        return region_text(self._optimized)

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """One for each fusion or call of a kernel, in order."""
        texts = {kernel: kernel_text(kernel) for kernel in set(self._kernels)}
        return tuple(texts[kernel] for kernel in self._kernels)

    @cached_property
    def assembly(self) -> str:
        return "\n\n".join(f"{p.kernel.name}:\n{p.assembly()}" for p in self._programs.values())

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
    traced, rebuild = trace(fn, args, options)
    region, reasons = replace(traced), Reasons()
    if not all(op.name in ("kernel", "literal") or is_view(op) for op in region.ops):
        region = canonicalize(optimize(region))
        region, reasons = fuse(region, options.chip, merge=options.fuse)
    if not _always_launches(region):
        region = stored_copy(region)
    launches = lower(region, _Timer(options.chip, options.precision, options.cores), reasons)
    _require_hbm(region, options.chip)
    return Compiled(traced, region, launches, reasons, {}, rebuild, fn)


def _always_launches(region: Region) -> bool:
    return any(
        op.name in ("kernel", "fusion")
        or (op.name == "cond" and all(map(_always_launches, op.regions)))
        or (op.name == "loop" and op.operands[0].constant and _always_launches(op.regions[0]))
        for op in region.ops
    )


def with_programs(lowered: Compiled, options: Options) -> Compiled:
    kernels = dict.fromkeys(lowered._kernels)
    programs = {k: _compile_once(_key(k), options.chip, options.precision) for k in kernels}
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


def _key(kernel: Kernel) -> _Key:
    parts: list[Any] = [kernel, *kernel.operands, *kernel.body.walk()]
    return _Key(kernel_text(kernel), tuple(part.source for part in parts), kernel)


@lru_cache(maxsize=128)
def _compile_once(key: _Key, chip: Chip, precision: str) -> Program:
    return compile_kernel(key.kernel, chip, precision)


def peak_bytes(region: Region, size: Callable[[Any], int]) -> int:
    """Of the arrays that are needed at once. The region's inputs stay throughout."""
    held = peak = sum(size(value.type) for value in region.parameters)
    dying, free = last_reads(region), set(region.parameters)
    for op in region.ops:
        if op.name in ("reshape", "constant"):
            free.update(op.results, op.operands)
        else:
            held += sum(size(value.type) for value in op.results)
        inner = [peak_bytes(r, size) for r in op.regions if op.name != "fusion"]
        peak = max(peak, held + max(inner, default=0))
        held -= sum(size(value.type) for value in dying[op] if value not in free)
    return peak


def _require_hbm(region: Region, chip: Chip) -> None:
    needed = peak_bytes(region, lambda kind: hbm_bytes(kind.shape, kind.format))
    if needed > chip.hbm_bytes:
        raise Error(
            f"the arrays take {format_bytes(needed)} of HBM and {chip.name} has "
            f"{format_bytes(chip.hbm_bytes)}; use smaller arrays, a narrower dtype or a larger chip"
        )
