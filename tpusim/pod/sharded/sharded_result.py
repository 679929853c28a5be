"""What a sharded run gives back, and its comparison with the run on one chip."""

from dataclasses import dataclass, field
from typing import Any

from tpusim.pod.timeline_result import TimelineResult
from tpusim.report import pod
from tpusim.report.spans import Span


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run(TimelineResult):
    output: Any  # put together from the shards, or None for timing alone
    chip: str
    topology: str
    mesh: dict[str, int]
    placement: dict[str, str]  # the physical axes of each mesh axis
    seconds: float
    utilization: float  # the FLOPs of the unsharded program over the peak of all the chips
    breakdown: dict[str, float]  # compute, the communication that it does not hide, and bubble
    hbm_bytes: int  # on each chip
    out_specs: list[str]
    collectives: list[dict[str, Any]]
    unsharded: list[str]  # ops with no rule, whose operands were gathered
    program: str  # each chip's, as text
    _spans: list[Span]

    def spans(self) -> list[Span]:
        return list(self._spans)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the output's values and the program, ready for JSON."""
        hidden = ("output", "program", "_spans")
        return {"format": 1} | {name: x for name, x in vars(self).items() if name not in hidden}

    def __repr__(self) -> str:
        return pod.run_text(self.to_dict())

    def _headline(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("seconds", "utilization", "hbm_bytes")}


@dataclass(frozen=True, repr=False)
class Comparison:
    max_abs_error: float
    relative_error: float  # in the worst output, its largest error over its largest value
    tolerance: float
    result: Run = field(compare=False)
    bias: float = 0.0  # how far a whole output is off in scale, if rounding cannot explain it

    @property
    def ok(self) -> bool:
        return self.relative_error <= self.tolerance and not self.bias

    def to_dict(self) -> dict[str, float]:
        names = ("ok", "max_abs_error", "relative_error", "tolerance", "bias")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        bias = f"; but a whole output is off by {self.bias:+.2%}" if self.bias else ""
        return (
            f"{'matches' if self.ok else 'DIFFERS from'} the run on one chip: the largest error is "
            f"{self.relative_error:.2g} of the largest value, and {self.tolerance:.2g} is allowed"
        ) + bias
