"""A run's ops and modules over time, and the colours by which all its pictures mark the ops."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tpusim.profiler.modules import folded_ops, parts_of
from tpusim.profiler.op_rows import op_name
from tpusim.profiler.timeline import Stage
from tpusim.report.style import MODULES, OP_COLOURS, OTHER_OPS
from tpusim.report.text import Record

_MAX_LEVELS = 4
_NEARLY_ALL = 0.9


class Bar(NamedTuple):
    start: int
    end: int
    name: str  # short, as in `layer.3`
    label: str  # whole, as in `encoder.layer.3`
    op: int | None = None  # its place in the run's `ops`, unless it is a module


class OpKey:
    """Numbers and colours the costliest ops. The same op of each layer shares them."""

    def __init__(self, run: Record) -> None:
        self.folded = folded_ops(run["ops"])
        self.marked = self.folded[: len(OP_COLOURS)] if len(self.folded) > 1 else []
        self.ranks = {op: rank for rank, each in enumerate(self.folded) for op in each["ops"]}

    def colour(self, op: int | None) -> str:
        if op is None:
            return MODULES
        return OP_COLOURS[self.ranks[op]] if self.ranks[op] < len(OP_COLOURS) else OTHER_OPS

    def number(self, op: int) -> str:
        return str(self.ranks[op] + 1) if self.ranks[op] < len(self.marked) else ""

    def names(self, bar: Bar) -> tuple[str, str, str]:
        """From the longest to the shortest, which is a layer's number or an op's."""
        if bar.op is None:
            last = bar.name.rpartition(".")[2]
            return bar.label, bar.name, last if last.isdigit() else ""
        number = self.number(bar.op)
        return bar.label, f"{number} {bar.name}".lstrip(), number


def named_tracks(
    run: Record, stages: Sequence[Stage], levels: int = _MAX_LEVELS
) -> dict[str, list[Bar]]:
    """The modules and then the ops. A lone kernel of the user's needs neither."""
    if len(stages) == 1 and not run["ops"][run["kernels"][0]["op"]]["members"]:
        return {}
    modules = list(module_tracks(run, stages).items())[:levels]
    return dict(modules) | {"Ops": op_bars(run, stages)}


def op_bars(run: Record, stages: Sequence[Stage]) -> list[Bar]:
    """One for each kernel that ran."""
    bars = []
    for stage, kernel in zip(stages, run["kernels"], strict=True):
        row = run["ops"][kernel["op"]]
        label = row["label"] if row["scope"] or row["members"] or len(stages) > 1 else row["name"]
        bars.append(Bar(stage.start, stage.end, op_name(row), label, kernel["op"]))
    return bars


def module_tracks(run: Record, stages: Sequence[Stage]) -> dict[str, list[Bar]]:
    """As in a flame graph: a row for each depth, with a bar while the ops stay in one module.

    A module that takes nearly all of the run says little, so its row is left out.
    """
    paths = [parts_of(run["ops"][kernel["op"]]["scope"]) for kernel in run["kernels"]]
    levels, shown = list[list[Bar]](), 0
    for depth in range(1, max(map(len, paths)) + 1):
        bars = []
        members = zip([path[:depth] for path in paths], stages, strict=True)
        for path, group in groupby(members, itemgetter(0)):
            own = [stage for _, stage in group]
            if len(path) > shown:
                bars.append(Bar(own[0].start, own[-1].end, path[-1].lstrip("./"), "".join(path)))
        if bars and max(bar.end - bar.start for bar in bars) < _NEARLY_ALL * run["cycles"]:
            levels, shown = [*levels, bars], depth
    return {f"Modules {depth}": bars for depth, bars in enumerate(levels[:_MAX_LEVELS], 1)}
