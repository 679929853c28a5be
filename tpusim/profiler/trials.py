"""What advice asks of whoever can run a program again, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tpusim.ir import Shape
from tpusim.numerics.formats import Format
from tpusim.profiler.op_rows import OpRow

Dimensions = tuple[int, ...]


@dataclass(frozen=True)
class Timed:
    """The totals of a run that advice and the roofline need."""

    cycles: int
    flops: int
    hbm_bytes: int
    steps: int
    shapes: tuple[Dimensions, ...]  # of the outputs
    block_sizes: frozenset[int]
    utilization: float = field(compare=False)
    hbm_utilization: float = field(compare=False)
    rows: Sequence[OpRow] = field(compare=False)


class Input(NamedTuple):
    type: Shape
    position: int  # of the caller's argument that holds it
    is_donated: bool


@dataclass(frozen=True)
class Change:
    keywords: Mapping[str, object] = field(default_factory=dict)  # of the program
    options: Mapping[str, Any] = field(default_factory=dict)  # of the run
    dtype: Format | None = None  # of the inputs that are float matrices
    shapes: Mapping[int, Dimensions] = field(default_factory=dict)  # by the input's number
    quantize: Mapping[str, str] = field(default_factory=dict)  # the arguments of `quantize`
    narrows_module: bool = False  # whether a PyTorch module is converted to bf16


class Runner(Protocol):
    @property
    def keywords(self) -> Mapping[str, object]:
        """The program's keywords, with the values that they had."""

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def formats(self) -> Sequence[Format]:
        """The formats of the inputs that a change's `dtype` would replace."""

    @property
    def has_f32_module(self) -> bool: ...

    def __call__(self, change: Change) -> Timed:
        """Time the program with this change."""


LEAST_SPEEDUP = 1.02


def beats(timed: Timed, other: Timed) -> bool:
    return other.cycles >= LEAST_SPEEDUP * timed.cycles
