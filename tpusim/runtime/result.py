"""What a run gives back."""

import math
import os
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpusim.chips import Chip
from tpusim.chips.measured_errors import measured_errors, statement
from tpusim.compiler.shared_scopes import Renaming, with_scopes
from tpusim.engines.kernel_record import Record
from tpusim.engines.replay import Replay
from tpusim.errors import Error
from tpusim.io.result_files import FORMAT as FORMAT
from tpusim.ir import Shape, Source
from tpusim.profiler.advice import Advice, advise
from tpusim.profiler.bottleneck import bound_of
from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.energy import count_work, estimate_energy
from tpusim.profiler.kinds_of_work import ON_SEVERAL_CHIPS, kind_of_work
from tpusim.profiler.line_profile import Profile, listing_of, make_profile
from tpusim.profiler.modules import module_tree
from tpusim.profiler.op_rows import OpRow, op_label
from tpusim.profiler.timeline import Prefetch
from tpusim.profiler.trials import Runner, Timed
from tpusim.report.summary import summary
from tpusim.report.text import can_print_bars
from tpusim.runtime import result_views
from tpusim.runtime.slices.slice_record import SliceRecord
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
    """On a slice, `flops`, `traffic` and `energy` are totals over its chips, and the utilisations
    are means. The breakdown, kernels, ops, collectives and profile are the last chip's to end."""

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
    collectives: tuple[CollectiveRun, ...] = field(default=(), repr=False)
    warnings: tuple[str, ...] = field(default=(), repr=False)  # each `PortabilityWarning`, once
    _resident_bytes: dict[str, int] = field(repr=False)  # for arrays kept in VMEM and in CMEM
    _starts: tuple[int, ...] = field(repr=False)  # of each kernel
    _output_types: tuple[Shape, ...] = field(repr=False)
    _shared_runs: tuple[tuple[Replay, Record], ...] = field(repr=False)  # for each kernel
    _scopes: tuple[Renaming, ...] = field(repr=False)  # of each kernel, in its shared program
    _name: str = field(repr=False)
    _prefetches: tuple[Prefetch, ...] = field(repr=False)
    _rerun: Runner | None = field(repr=False)
    _collective_sources: tuple[Source | None, ...] = field(default=(), repr=False)
    _slice: "SliceRecord[Result] | None" = field(default=None, repr=False)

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
        stalls = (collective.stall_cycles for collective in self.collectives)
        waits = zip(self._collective_sources, stalls, strict=True)
        return make_profile(listings, self.chip, list(map(vars, self.ops)), waits)

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """Changes that make the run faster, each confirmed by simulating it."""
        if self._rerun is None:
            raise Error(
                "a result that was pickled, or that emulate made on several chips, has no program "
                "to try changes on; run it again with tpusim.run"
            )
        return advise(self._rerun, self._timed, self.chip, self.cores, self.precision)

    @property
    def energy(self) -> dict[str, float]:
        """An estimate, in joules by component, from event counts and published unit costs."""
        return estimate_energy(self._work, self.chip, self.seconds * len(self.chip_cycles))

    @property
    def topology(self) -> str | None:
        """Of the slice, such as "2x4", if the run was on one."""
        return self._slice.slice.name if self._slice else None

    @property
    def mesh(self) -> dict[str, int]:
        """The chips along each of its axes. It is empty unless the run was on a slice."""
        return dict(self._slice.mesh) if self._slice else {}

    @property
    def chip_cycles(self) -> tuple[int, ...]:
        """When each chip ended, in the mesh's row-major order."""
        return self._slice.chip_cycles if self._slice else (self.cycles,)

    @property
    def links(self) -> list[dict[str, Any]]:
        """Each link that carried something, with its bytes and the share of the run it worked."""
        return self._slice.links() if self._slice else []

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
        """What limits the run: a cause of `breakdown`, or HBM, the SparseCores or the links."""
        stalls = sum(collective.stall_cycles for collective in self.collectives)
        own = self._slice.results[self._slice.last_chip] if self._slice else self
        return bound_of(
            self.breakdown,
            self._shared_runs,
            hbm_cycles=own.hbm_utilization * self.cycles,
            collective_cycles=stalls,
            link_cycles=self._slice.link_utilizations.max() * self.cycles if self._slice else 0,
        )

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
            **self._slice_figures(),
        }

    def _slice_figures(self) -> dict[str, Any]:
        if not self._slice:
            return {}
        return {
            "topology": self.topology,
            "mesh": self.mesh,
            "chips": len(self.chip_cycles),
            "chip_cycles": list(self.chip_cycles),
            "last_chip": self._slice.last_chip,
            "collectives": [vars(x) | {"axes": list(x.axes)} for x in self.collectives],
            "links": self.links,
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
        if len(self.chip_cycles) > 1:
            return ON_SEVERAL_CHIPS
        return kind_of_work([(run.program, record) for run, record in self._shared_runs], self.ops)

    @cached_property
    def _work(self) -> Counter[str]:
        if self._slice:
            counted = self._slice.counted()
            each = (Counter({k: count * n for k, n in own._work.items()}) for own, count in counted)
            return sum(each, Counter[str]())
        work = count_work((replay.program, record) for replay, record in self._shared_runs)
        work["hbm_bytes"] += sum(collective.hbm_bytes for collective in self.collectives)
        return work
