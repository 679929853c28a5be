"""What the views read of a `Result`, whose module imports theirs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tpusim.chips import Chip
from tpusim.profiler.advice import Advice
from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.line_profile import Profile
from tpusim.profiler.timeline import Prefetch
from tpusim.profiler.timeline_builder import Runs
from tpusim.report.text import Record
from tpusim.runtime.slices.slice_record import SliceRecord
from tpusim.sparsecore import Record as SparseRecord


class Drawable(Protocol):
    @property
    def chip(self) -> Chip: ...
    @property
    def cores(self) -> int: ...
    @property
    def cycles(self) -> int: ...
    @property
    def profile(self) -> Profile: ...
    @property
    def advice(self) -> tuple[Advice, ...]: ...
    @property
    def sparsecore(self) -> Sequence[_SparseJob]: ...
    @property
    def collectives(self) -> Sequence[CollectiveRun]: ...
    @property
    def _slice(self) -> SliceRecord[Any] | None: ...
    @property
    def _shared_runs(self) -> Runs: ...
    @property
    def _runs(self) -> Runs: ...
    @property
    def _starts(self) -> Sequence[int]: ...
    @property
    def _prefetches(self) -> Sequence[Prefetch]: ...
    def to_dict(self) -> Record: ...


class _SparseJob(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def record(self) -> SparseRecord: ...
