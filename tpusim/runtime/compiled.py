"""`compile`: from a program's graph to compiled kernels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tpusim import host
from tpusim.chips import Chip
from tpusim.compiler import driver
from tpusim.compiler.graph.control_dependence import control_dependent_values
from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.compiler.graph.fusion.policy import Policy
from tpusim.compiler.graph.hbm_overflow import NO_ARGUMENT, OutOfHbm
from tpusim.compiler.mosaic_rules import findings_of
from tpusim.compiler.shared_scopes import Renaming, with_scopes
from tpusim.compiler.vliw.grid_spans import core_spans
from tpusim.compiler.vliw.program import Program
from tpusim.engines import fast
from tpusim.engines.dma_queues import DmaQueues
from tpusim.engines.kernel_launch import KernelLaunch
from tpusim.ici.topology import Slice
from tpusim.ir import Kernel, Op, Region, Shape, Space, Value, ops
from tpusim.ir.printer import graph_text, kernel_text
from tpusim.ir.source_locations import Finding, collected_warnings, warnings_are_ignored
from tpusim.numerics.formats import HostArray
from tpusim.profiler.op_rows import OpRow, op_rows
from tpusim.report.fused_graph import graph_svg
from tpusim.runtime.options import Options, check_options
from tpusim.runtime.recent_traces import earlier_twin, forget_traces
from tpusim.runtime.warning_log import WarningLog
from tpusim.spmd.partitioner import Partition
from tpusim.spmd.sharded_program import shard
from tpusim.trace import arguments
from tpusim.trace.arguments import Rebuild, admit_arguments, flat_program
from tpusim.trace.context import SLICE, setting
from tpusim.trace.donation import DONATED, aliased_by_a_lone_kernel, usable_donations
from tpusim.trace.graph_tracer import trace, trace_library
from tpusim.trace.module_scopes import module_scopes

Argument = HostArray | Shape

# The library's traces and models' are used again, each for its one target, with all that follows.
_FINDINGS: WeakKeyDictionary[Region, list[Finding]] = WeakKeyDictionary()
_LOWERINGS: WeakKeyDictionary[
    Region, dict[tuple[Policy, str, driver.Arguments], driver.Lowered]
] = WeakKeyDictionary()
_PARTITIONS: WeakKeyDictionary[Region, dict[Slice, Partition]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Compiled:
    """A program, ready to run. All that it shows is text.

    On a slice, `graph` is the whole program, and the rest describes what each chip runs.
    """

    _region: Region = field(repr=False)  # as traced
    _lowered: driver.Lowered = field(repr=False)
    _programs: Mapping[Op, Program] = field(repr=False)
    _rebuild: Rebuild = field(repr=False)
    _fn: arguments.Program = field(repr=False)
    _findings: tuple[Finding, ...] = field(repr=False)  # from tracing and compiling
    _scopes: Mapping[Op, Renaming] = field(default_factory=dict, repr=False)  # of each launch
    _is_for_timing: bool = field(default=False, repr=False)  # even if every array has values
    _partition: Partition | None = field(default=None, repr=False)  # on a slice

    @cached_property
    def graph(self) -> str:
        """The program as it was traced. `tpusim.load` reads it, unless it calls a kernel."""
        return graph_text(self._region)

    @cached_property
    def optimized(self) -> str:
        """The program after its passes, as fusions."""
        return graph_text(self._lowered.region, brief=True)

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """One for each fusion or call of a kernel, in order."""
        return tuple(map(cache(kernel_text), self._kernels))

    @cached_property
    def assembly(self) -> str:
        programs = {self._launches[op].kernel: program for op, program in self._programs.items()}
        return "\n\n".join(f"{p.kernel.name}:\n{p.assembly()}" for p in programs.values())

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that the program's arrays take in HBM, CMEM and VMEM, beside its kernels'."""
        return {space.name: size for space, size in self._lowered.plan.used_bytes.items()}

    @cached_property
    def picture(self) -> str:
        """The fused graph, as SVG."""
        return graph_svg(list(map(asdict, self._rows.values())))

    def _repr_svg_(self) -> str:
        return self.picture

    @cached_property
    def _rows(self) -> dict[Op, OpRow]:
        return op_rows(self._lowered)

    @cached_property
    def _control_dependent(self) -> set[Value]:
        return control_dependent_values(self._lowered.region, self._launches)

    @cached_property
    def _lacks_weights(self) -> bool:
        return self._is_for_timing or ops.lacks_weights(self._region)

    @property
    def _launches(self) -> Mapping[Op, Launch]:
        return self._lowered.launches

    @property
    def _kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self._launches.values()]


def compile(fn: arguments.Program, *args: object, **run_options: Any) -> Compiled:
    """Trace and compile `fn` for these arguments, or their shapes, without running it."""
    fn, args = flat_program(fn, args)
    return compile_for(fn, admit_arguments(args), check_options(**run_options))


def compile_for(fn: arguments.Program, args: Sequence[Argument], options: Options) -> Compiled:
    with host.fewer_collections():
        return with_programs(lower_for(fn, args, options), options)


def lower_for(fn: arguments.Program, args: Sequence[Argument], options: Options) -> Compiled:
    """The program as kernels, none of which has its instructions yet."""
    log = WarningLog(options.strict)
    positions = arguments.caller_positions(fn, len(args), options.donate)
    with log.recording() as found, setting(DONATED, donated := set[Value]()):
        with module_scopes(), setting(SLICE, options.slice):
            traced, rebuild = trace(fn, args, options.target)
        if not warnings_are_ignored():
            if traced not in _FINDINGS:
                _FINDINGS[traced] = list(findings_of(traced, options.chip))
            cited = {x.source[:2] for x in found}  # JAX's lowering has some of the same rules
            found += [x for x in _FINDINGS[traced] if x.source[:2] not in cited]
    policy = options.fusion_policy(fn)
    donated.update(
        x for x, at in zip(traced.parameters, positions, strict=True) if at in options.donate
    )
    places = [place for place, x in enumerate(traced.parameters) if x in donated]
    traced = earlier_twin(arguments._innermost(fn), traced, options.target)
    partition = _partitioned(traced, options.slice) if options.slice else None
    own = partition.region if partition else traced  # one chip's
    positions += (NO_ARGUMENT,) * (len(own.parameters) - len(args))
    implied = set() if arguments.is_for_xla(fn) else aliased_by_a_lone_kernel(own)
    usable = usable_donations(own, {own.parameters[place] for place in places})
    given = driver.Arguments(positions, usable | implied)
    lowerings, settings = _LOWERINGS.setdefault(own, {}), (policy, options.precision, given)
    if settings not in lowerings:
        cost_model = _Simulation(
            options.chip, options.precision, options.cores, options.searches_tiles
        )
        # The kernels that it writes and tries are not the user's.
        with collected_warnings(), _on_each_chip(options.slice):
            lowerings[settings] = driver.lower_graph(own, cost_model, *settings)
    return Compiled(
        traced, lowerings[settings], {}, rebuild, fn, log.findings, _partition=partition
    )


@contextmanager
def _on_each_chip(slice_: Slice | None) -> Iterator[None]:
    try:
        yield
    except OutOfHbm as error:
        if slice_ and slice_.chips > 1:
            problem = str(error).replace("; ", "; shard more of them, ", 1)
            error.args = (f"on each chip of the {slice_.name} slice, {problem}",)
        raise


def _partitioned(traced: Region, slice_: Slice) -> Partition:
    known = _PARTITIONS.setdefault(traced, {})
    if slice_ not in known:
        known[slice_] = shard(traced, slice_)
    return known[slice_]


def with_programs(compiled: Compiled, options: Options) -> Compiled:
    log = WarningLog(options.strict, compiled._findings)
    with log.recording():
        programs = driver.compile_launches(compiled._lowered, options.chip, options.precision)
    scopes = driver.own_scopes(compiled._lowered, programs)
    return replace(compiled, _programs=programs, _scopes=scopes, _findings=log.findings)


def with_own_scopes(compiled: Compiled) -> Compiled:
    """A copy in which a machine that runs a layer's program shows that layer's scopes."""
    own = {op: with_scopes(x, compiled._scopes[op]) for op, x in compiled._programs.items()}
    return replace(compiled, _programs=own, _scopes=dict.fromkeys(own, ()))


@dataclass(frozen=True)
class _Simulation:
    """The compiler's cost model: it runs a kernel on an idle chip, for timing alone."""

    chip: Chip
    precision: str
    cores: int
    searches_tiles: bool

    def cycles(self, kernel: Kernel, spaces: tuple[Space, ...]) -> int:
        program = driver.cached_program(kernel, self.chip, self.precision, spaces)
        arrays = [
            np.zeros(x.array.type.shape, np.int32) if x.block.space is Space.SMEM else None
            for x in kernel.operands
        ]
        spans, queues = core_spans(kernel, self.cores), DmaQueues(self.chip, self.cores)
        return fast.run(KernelLaunch(program, spans, arrays, queues)).cycles


def forget_compiled() -> None:
    """So that the next run of a program pays for all of its compilation."""
    trace_library.cache_clear()
    forget_traces()
    driver.clear_caches()
