"""Some cycles of a run in full: each core's bundles and stalls, its MXUs' work, and the DMAs.

Cycles count from the start of the run. As in the debugger, *at* a cycle the cycles before it have
run and its own bundle is about to issue.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.ir import Source
from tpusim.numerics.integers import is_integer
from tpusim.profiler.mxu_wavefronts import Wavefronts

MAX_CYCLES = 10_000


class Instruction(NamedTuple):
    text: str
    unit: str  # the kind of slot that it takes
    source: Source | None


Bundle = tuple[Instruction, ...]


class Visit(NamedTuple):
    """One run of a basic block, with its stall."""

    start: int
    end: int
    kernel: int  # which of the run's, from 0
    basic_block: int
    step: tuple[int, ...] | None  # the grid indices


class Copy(NamedTuple):
    """A DMA. A wait for it passes in the cycle `done`."""

    started: int
    done: int
    core: int  # that started it
    name: str
    queue: str
    size_bytes: int
    source: Source | None
    latency_cycles: int  # before any DMA of its queue can move
    queued_cycles: int  # after those, behind earlier DMAs


class Stall(NamedTuple):
    """The cycles in which a core cannot go on. What holds it up issues in the cycle `end`."""

    start: int
    end: int
    what: str
    why: str
    wait: Instruction | None = None  # the host's wait for a lookup is no instruction
    copy: Copy | None = None


@dataclass(eq=False)
class CoreCycles:
    causes: list[int]  # for each cycle, an index into `CAUSES`, or -1 if the core has no work
    mxus: list[Wavefronts]
    bundles: dict[int, Bundle] = field(default_factory=dict)  # by the cycle of issue
    visits: list[Visit] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)


class Choice(NamedTuple):
    """The cycles of a window, the one to show first, and why these, unless the user chose them."""

    cycles: range
    opening: int
    why: str = ""


@dataclass(frozen=True, eq=False)
class CycleWindow:
    cycles: range
    opening: int
    why: str
    mxu_size: int
    cores: list[CoreCycles]
    copies: list[Copy]


def window_edges(window: object) -> tuple[int, int]:
    """Checks what can be checked before a run."""
    edges = (
        (window.start, window.stop) if isinstance(window, range) and window.step == 1 else window
    )
    if not (isinstance(edges, tuple | list) and len(edges) == 2 and all(map(is_integer, edges))):
        raise Error(f"the window is {window!r}; give two whole numbers of cycles, as in (0, 2000)")
    start, stop = map(int, edges)
    if stop <= start:
        raise Error(f"the window {start}:{stop} is empty; give a start, and then a later stop")
    return start, stop


def checked_window(window: object, run_cycles: int) -> Choice:
    """The cycles that `(start, stop)` names. As in a slice, the stop may be past the end."""
    start, stop = window_edges(window)
    name = f"the window {start}:{stop}"
    if not 0 <= start < run_cycles:
        raise Error(f"{name} starts outside the run; start it from cycle 0 to {run_cycles - 1}")
    cycles = range(start, min(stop, run_cycles))
    if len(cycles) > MAX_CYCLES:
        raise Error(
            f"{name} has {len(cycles):,} cycles, and a page holds at most {MAX_CYCLES:,}; "
            f"try {start}:{start + MAX_CYCLES}"
        )
    return Choice(cycles, start)
