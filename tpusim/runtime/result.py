"""What a run gives back."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpusim.chips import Chip
from tpusim.chips.measured_errors import measured_errors, statement
from tpusim.compiler.shared_scopes import Renaming, with_scopes
from tpusim.compiler.vliw.program import Program
from tpusim.core.units import CAUSES
from tpusim.engines.kernel_record import Record, mxu_passes
from tpusim.engines.replay import Replay
from tpusim.errors import Error
from tpusim.io.result_files import FORMAT as FORMAT
from tpusim.ir import Op, Shape
from tpusim.profiler.advice import Advice, advise
from tpusim.profiler.energy import count_work, estimate_energy
from tpusim.profiler.kinds_of_work import kind_of_work
from tpusim.profiler.line_profile import Profile, listing_of, make_profile
from tpusim.profiler.modules import module_tree
from tpusim.profiler.op_rows import OpRow, op_label
from tpusim.profiler.timeline import Prefetch
from tpusim.profiler.titles import title_of
from tpusim.profiler.trials import Runner, Timed
from tpusim.report.summary import summary
from tpusim.report.text import can_print_bars
from tpusim.runtime import result_views
from tpusim.runtime.device import Device
from tpusim.runtime.execution import Execution
from tpusim.sparsecore import Record as SparseRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class KernelRun:
    name: str
    grid: tuple[int, ...]
    blocks: dict[str, tuple[int, ...]]
    cycles: int
    vmem_bytes: int
    vmem_limit_bytes: int
    op: int = 0  # its place in `Result.ops`


@dataclass(frozen=True)
class SparseRun:
    start: int
    record: SparseRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    output: Any = field(repr=False)  # as the program returns it, or None for timing alone
    cycles: int
    utilization: float  # useful FLOPs over the peak of the cores used
    flops: int
    breakdown: dict[str, int]  # cause to cycles; sums to `cycles`
    traffic: dict[str, int]  # bytes
    hbm_utilization: float  # the share of the cycles in which HBM was moving data
    chip: Chip = field(repr=False)
    cores: int
    engine: str
    precision: str
    kernels: tuple[KernelRun, ...] = field(repr=False)
    ops: tuple[OpRow, ...] = field(repr=False)
    sparsecore: tuple[SparseRun, ...] = field(repr=False)  # a job for each batch of lookups
    warnings: tuple[str, ...] = field(default=(), repr=False)  # each `PortabilityWarning`, once
    _resident_bytes: dict[str, int] = field(repr=False)  # for arrays kept in VMEM and in CMEM
    _starts: tuple[int, ...] = field(repr=False)  # of each kernel
    _output_types: tuple[Shape, ...] = field(repr=False)
    _shared_runs: tuple[tuple[Replay, Record], ...] = field(repr=False)  # for each kernel
    _scopes: tuple[Renaming, ...] = field(repr=False)  # of each kernel, in its shared program
    _name: str = field(repr=False)
    _prefetches: tuple[Prefetch, ...] = field(repr=False)
    _rerun: Runner | None = field(repr=False)

    def __str__(self) -> str:
        """The summary that `tpusim run` prints."""
        return summary(self.to_dict(), ascii_only=not can_print_bars())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rerun": None}  # a program is often a lambda, which won't pickle

    @cached_property
    def profile(self) -> Profile:
        """Where the cycles went, by source line, on the last core to finish each kernel."""
        pairs = zip(self._shared_runs, self._scopes, strict=True)
        listings = [listing_of(run.program, record, scopes) for (run, record), scopes in pairs]
        return make_profile(listings, self.chip, list(map(vars, self.ops)))

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """Changes that make the run faster, each confirmed by simulating it."""
        if self._rerun is None:
            raise Error("a pickled result has no program to try changes on; run it again")
        return advise(self._rerun, self._timed, self.chip, self.cores, self.precision)

    @property
    def energy(self) -> dict[str, float]:
        """An estimate, in joules by component, from event counts and published unit costs."""
        return estimate_energy(self._work, self.chip, self.seconds)

    @property
    def accuracy(self) -> str:
        """The measured error of times on this chip for this kind of work, or that there is none."""
        return statement(self.chip, self._kind_of_work, self.cores)

    @property
    def seconds(self) -> float:
        return self.cycles / self.chip.clock_hz

    @property
    def vmem_bytes(self) -> int:
        """Reserved in a core: the largest kernel's buffers, and the arrays kept between kernels."""
        return max(kernel.vmem_bytes for kernel in self.kernels) + self._resident_bytes["vmem"]

    @property
    def bound(self) -> str:
        """What limits the run: a cause of `breakdown`, or HBM, or the SparseCores."""
        if 2 * sum(kernel.cycles for kernel in self.kernels) < self.cycles:
            return "sparsecore"
        waiting = self.breakdown["dma_wait"]
        working = {cause: n for cause, n in self.breakdown.items() if cause != "dma_wait"}
        moving = self.hbm_utilization * self.cycles
        if moving >= max(self.cycles - waiting, self.cycles / 2):
            return "hbm_bandwidth"
        if waiting > max(working.values()):
            return "hbm_bandwidth" if 2 * moving >= waiting else "dma_latency"
        return max(working, key=lambda cause: working[cause])

    def to_dict(self) -> dict[str, Any]:
        """Everything but the output's values, ready for JSON."""
        kernels = [
            asdict(kernel)
            | {"grid": list(kernel.grid), "blocks": {k: list(v) for k, v in kernel.blocks.items()}}
            for kernel in self.kernels
        ]
        figures = ("cores", "engine", "precision", "cycles", "seconds", "utilization", "flops")
        error = measured_errors(self.chip).get(self._kind_of_work)
        rows = [
            {key: list(x) if isinstance(x, tuple) else x for key, x in vars(row).items()}
            for row in self.ops
        ]
        return {
            "format": FORMAT,
            "name": self._name,
            "chip": self.chip.name,
            "accuracy": self.accuracy,
            "kind_of_work": self._kind_of_work,
            "measured_error": error._asdict() if error else None,
            "clock_hz": self.chip.clock_hz,
            **{name: getattr(self, name) for name in figures},
            "breakdown": dict(self.breakdown),
            "bound": self.bound,
            "traffic": dict(self.traffic),
            "hbm_utilization": self.hbm_utilization,
            "vmem_bytes": self.vmem_bytes,
            "resident_bytes": dict(self._resident_bytes),
            "estimated_energy_joules": self.energy,
            "outputs": [
                {"shape": list(t.shape), "dtype": t.format.name} for t in self._output_types
            ],
            "kernels": kernels,
            "ops": [row | {"label": op_label(row)} for row in rows],
            "modules": module_tree(rows),
            "sparsecore": [{"start": job.start} | job.record.to_dict() for job in self.sparsecore],
            "warnings": list(self.warnings),
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto, in Chrome's JSON format."""
        result_views.save_trace(self, Path(path))

    def save_html(
        self, path: str | os.PathLike[str], window: tuple[int, int] | None = None
    ) -> None:
        """Write the whole report as one page, which needs no network."""
        result_views.save_html(self, Path(path), window)

    def plot(self) -> "Figure":
        """The timeline, where the cycles went, the roofline and the energy, as one figure."""
        return result_views.plot(self)

    def _repr_html_(self) -> str:
        return result_views.card(self)

    @property
    def _timed(self) -> Timed:
        blocks = [block for kernel in self.kernels for block in kernel.blocks.values()]
        return Timed(
            self.cycles,
            self.flops,
            self.traffic["hbm_read"] + self.traffic["hbm_write"],
            sum(math.prod(kernel.grid) for kernel in self.kernels),
            tuple(output.shape for output in self._output_types),
            frozenset(size for block in blocks for size in block),
            self.utilization,
            self.hbm_utilization,
            self.ops,
        )

    @cached_property
    def _runs(self) -> tuple[tuple[Replay, Record], ...]:
        """For each kernel, with its ops in the scopes of its own layer."""
        return tuple(
            (replace(run, program=with_scopes(run.program, scopes)), record)
            for (run, record), scopes in zip(self._shared_runs, self._scopes, strict=True)
        )

    @cached_property
    def _kind_of_work(self) -> str:
        return kind_of_work([(run.program, record) for run, record in self._shared_runs], self.ops)

    @cached_property
    def _work(self) -> Counter[str]:
        return count_work((replay.program, record) for replay, record in self._shared_runs)


def summarize(execution: Execution, rerun: Runner | None) -> Result:
    """The result of a finished execution. `rerun` lets it give advice."""
    compiled, options, device = execution.compiled, execution.options, execution.device
    cycles, kernels, offloads = device.cycle, device.kernels, device.sparsecores.jobs
    programs, records = [x.replay.program for x in kernels], [x.record for x in kernels]
    flops, peak_cycles = zip(*map(_useful_work, programs, records), strict=True)
    breakdown = {cause: sum(r.breakdown[cause] for r in records) for cause in CAUSES}
    breakdown["sync_wait"] += cycles - sum(breakdown.values())  # for the SparseCores
    traffics = [record.traffic for record in records] + [job.record.traffic for job in offloads]
    moving = sum(job.record.hbm_utilization * job.record.cycles for job in offloads)
    moving += sum(prefetch.pipe_cycles for prefetch in device.prefetcher.done)
    places = {op: place for place, op in enumerate(compiled._rows)}
    return Result(
        output=execution.output(),
        cycles=cycles,
        utilization=sum(peak_cycles) / (cycles * options.cores),
        flops=sum(flops),
        breakdown=breakdown,
        traffic={name: sum(x.get(name, 0) for x in traffics) for name in traffics[0]},
        hbm_utilization=(moving + sum(record.pipe_cycles for record in records)) / cycles,
        chip=options.chip,
        cores=options.cores,
        engine=options.engine,
        precision=options.precision,
        kernels=tuple(map(_kernel_run, programs, records, (places[x.op] for x in kernels))),
        ops=_op_rows(compiled._rows, device, flops),
        sparsecore=tuple(SparseRun(job.start, job.record) for job in offloads),
        _resident_bytes={name.lower(): compiled.memory[name] for name in ("VMEM", "CMEM")},
        _starts=tuple(kernel.start for kernel in kernels),
        _output_types=tuple(value.type for value in compiled._lowered.region.results),
        _shared_runs=tuple((kernel.replay, kernel.record) for kernel in kernels),
        _scopes=tuple(compiled._scopes[kernel.op] for kernel in kernels),
        _name=title_of(compiled._fn) or programs[0].kernel.name,
        _prefetches=tuple(device.prefetcher.done),
        _rerun=rerun,
    )


def _op_rows(rows: Mapping[Op, OpRow], device: Device, flops: Sequence[int]) -> tuple[OpRow, ...]:
    """A job's cost is shared among its lookups by their numbers of ids."""
    totals: dict[Op, Counter[str]] = {op: Counter() for op in rows}

    def add(op: Op, record: Record | SparseRecord, useful: int, share: float = 1) -> None:
        moved = record.traffic["hbm_read"] + record.traffic["hbm_write"]
        cycles, moved = round(record.cycles * share), round(moved * share)
        totals[op].update(calls=1, cycles=cycles, flops=useful, hbm_bytes=moved)

    for kernel, useful in zip(device.kernels, flops, strict=True):
        add(kernel.op, kernel.record, useful)
    for job in device.sparsecores.jobs:
        for op, lookup in zip(job.ops, job.lookups, strict=True):
            add(op, job.record, 0, len(lookup.ids) / job.record.ids)
    figures = ("calls", "cycles", "flops", "hbm_bytes")
    return tuple(
        replace(row, **dict[str, Any]((x, totals[op][x]) for x in figures))
        for op, row in rows.items()
    )


def _useful_work(program: Program, record: Record) -> tuple[int, float]:
    """Useful FLOPs, and the cycles that one core would need for them at its peak."""
    flops, cycles, pes = 0, 0.0, program.chip.mxus * program.chip.mxu_size**2
    for op, macs in mxu_passes(program, record):
        if op.useful and not op.is_low_pass:
            flops += 2 * macs
            cycles += macs / (pes * op.rows_per_cycle)
    stated = program.kernel.useful_flops
    if stated is not None and stated < flops:
        return stated, cycles * stated / flops
    return flops, cycles


def _kernel_run(program: Program, record: Record, op: int) -> KernelRun:
    kernel = program.kernel
    blocks = {operand.block.name: operand.block.type.shape for operand in kernel.operands}
    vmem = program.symbols.vmem.used_bytes, program.vmem_limit_bytes
    return KernelRun(kernel.name, kernel.grid, blocks, record.cycles, *vmem, op)
