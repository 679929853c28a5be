"""Changes that make a run faster. Each is simulated, and reported only if that confirms it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import isclose

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion.policy import Policy
from tpusim.errors import Error, format_bytes
from tpusim.profiler.fusion_advice import fusion_note
from tpusim.profiler.modules import Row, folded_ops, folded_scopes
from tpusim.profiler.tile_advice import better_tiles
from tpusim.profiler.trials import LEAST_SPEEDUP as LEAST_SPEEDUP
from tpusim.profiler.trials import Change, Runner, Timed
from tpusim.profiler.what_ifs import WhatIf, larger_batches, less_padding, what_ifs

# A trial compiles the whole program again, so a large one gets few.
_OPS_IN_ALL_TRIALS = 1500
_LEAST_TRIALS = 4


@dataclass(frozen=True)
class Advice:
    change: str  # such as "bk=1024"
    cycles: int  # simulated, with that change alone
    speedup: float
    note: str
    per: str = ""  # the unit of work that `speedup` is for, if the change alters the amount

    @property
    def headline(self) -> str:
        gain = f"{self.speedup:.{2 if self.speedup < 2 else 1}f}× faster"
        return f"{self.change} is {gain}" + f" for each {self.per}" * bool(self.per)

    def __str__(self) -> str:
        return f"{self.headline}. {self.note}"


def advise(
    runner: Runner, base: Timed, machine: Chip, cores: int, precision: str
) -> tuple[Advice, ...]:
    """Fusion, other tiles, what-ifs and then other sizes, each with the best first."""
    trials = _Trials(runner, base)
    if trials.run(Change()) != base:
        raise Error(
            "there is no advice, because timing the program again from its shapes does not repeat "
            "this run: it depends on its inputs' values, or on something that has changed since"
        )
    trials.left = max(_OPS_IN_ALL_TRIALS // len(base.rows), _LEAST_TRIALS)
    sizes = list(_batch(trials))
    changes = list(_confirmed(trials, what_ifs(runner, base, machine, cores, precision)))
    fusions, tiles = list(_fusion(trials)), list(_tiles(trials))
    sizes += _padding(trials)
    return tuple(
        advice
        for group in (fusions, tiles, changes, sizes)
        for advice in sorted(group, key=lambda advice: -advice.speedup)
        if advice.speedup >= LEAST_SPEEDUP
    )


class _Trials:
    def __init__(self, runner: Runner, base: Timed) -> None:
        self.runner, self.base, self.left = runner, base, 1

    def run(self, change: Change) -> Timed | None:
        if not self.left:
            return None
        try:
            timed = self.runner(change)
        except Exception:  # the program is the user's, and may refuse a change in any way
            return None
        self.left -= 1
        return timed

    def same_work(self, change: Change) -> Timed | None:
        """A change that leaves work out is no gain."""
        timed, base = self.run(change), self.base
        return (
            timed if timed and timed.shapes == base.shapes and timed.flops >= base.flops else None
        )

    def advice(self, title: str, timed: Timed, *notes: str, per: str = "") -> Advice:
        work = timed.flops / self.base.flops if per else 1
        note = " ".join(filter(None, [*notes, _who_gains(self.base, timed, work)]))
        return Advice(title, timed.cycles, work * self.base.cycles / timed.cycles, note, per)


def _confirmed(trials: _Trials, candidates: Iterable[WhatIf]) -> Iterator[Advice]:
    for title, note, change in candidates:
        if timed := trials.same_work(change):
            yield trials.advice(title, timed, note)


def _fusion(trials: _Trials) -> Iterator[Advice]:
    note = fusion_note(trials.base.rows)
    if note and (timed := trials.same_work(Change(options={"fuse": Policy.FULL}))):
        yield trials.advice('fuse="full"', timed, note, _traffic_effect(trials.base, timed))


def _tiles(trials: _Trials) -> Iterator[Advice]:
    base, keywords = trials.base, trials.runner.keywords
    for sizes, timed in better_tiles(keywords, base, lambda x: trials.same_work(Change(x))):
        title = ", ".join(f"{name}={size}" for name, size in sizes.items())
        yield trials.advice(title, timed, _effect(base, timed))


def _batch(trials: _Trials) -> Iterator[Advice]:
    """An axis is a batch if the work grows in step with it."""
    base = trials.base
    if len(base.rows) < 2 or not _has_compiled_products(base):
        return
    for factor, (title, note, change) in larger_batches(trials.runner.inputs, base):
        if timed := trials.run(change):
            if isclose(timed.flops, factor * base.flops, rel_tol=0.02):
                longer = f"The run takes {timed.cycles / base.cycles:.2f}× as long."
                yield trials.advice(title, timed, note, longer, per="example")
            return


def _padding(trials: _Trials) -> Iterator[Advice]:
    if _has_compiled_products(trials.base):
        for title, note, change in less_padding(trials.runner.inputs):
            if timed := trials.run(change):
                yield trials.advice(title, timed, note, per="FLOP")


def _has_compiled_products(base: Timed) -> bool:
    return any(row.members and row.flops for row in base.rows)


def _who_gains(base: Timed, timed: Timed, work: float) -> str:
    """A change may fuse ops otherwise, so this finds the module or line, and then its main op."""
    old, new = ([vars(row) for row in run.rows] for run in (base, timed))
    folded = folded_scopes(old, (row["scope"] for row in new))

    def place(row: Row) -> str:
        return folded[row["scope"]] or str(row["source"])

    saved = Counter[str]()
    for rows, weight in ((old, 1), (new, -1 / work if work else 0)):
        for row in rows:
            saved[place(row)] += round(weight * row["cycles"])
    ranked = folded_ops(old)
    best = max(ranked, key=lambda op: saved[place(old[op["ops"][0]])], default=None)
    return f"The {'largest ' * (len(ranked) > 1)}gain is in {best['label']}." if best else ""


def _effect(base: Timed, timed: Timed) -> str:
    effect = _traffic_effect(base, timed)
    if timed.steps != base.steps:
        effect = f"The grid has {timed.steps:,} steps instead of {base.steps:,}. {effect}".strip()
    return effect or "The steps and the traffic stay the same."


def _traffic_effect(base: Timed, timed: Timed) -> str:
    if timed.hbm_bytes == base.hbm_bytes:
        return ""
    return f"HBM moves {format_bytes(timed.hbm_bytes)} instead of {format_bytes(base.hbm_bytes)}."
