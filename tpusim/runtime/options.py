"""The options that every way of running a program takes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpusim import chips
from tpusim.chips import Chip, ChipLike
from tpusim.compiler.graph.fusion.policy import Policy
from tpusim.errors import Error, suggest
from tpusim.ici.topology import Slice, Topology, slice_of
from tpusim.numerics.integers import is_integer
from tpusim.numerics.precision import PASSES
from tpusim.trace.arguments import Program, is_for_xla
from tpusim.trace.context import Target

ENGINES = ("fast", "stepped")

Donate = int | Collection[int] | None


@dataclass(frozen=True)
class Options:
    chip: Chip
    engine: str
    precision: str
    cores: int
    fuse: bool | str = True
    strict: bool = False
    donate: tuple[int, ...] = ()  # positions among the caller's arguments
    slice: Slice | None = None  # of a run with a topology
    searches_tiles: bool = True  # or else it takes the best estimate's that fit, to compile sooner

    @property
    def target(self) -> Target:
        return Target(self.chip, self.cores)

    def fusion_policy(self, fn: Program) -> Policy:
        if isinstance(self.fuse, str):
            return Policy(self.fuse)
        return Policy.NONE if not self.fuse else Policy.XLA if is_for_xla(fn) else Policy.FULL


def check_options(
    chip: ChipLike = "v5e",
    engine: str = "fast",
    precision: str = "default",
    fuse: bool | str = True,
    cores: int | None = None,
    strict: bool = False,
    donate: Donate = (),
    topology: Topology | None = None,
    **unknown: object,
) -> Options:
    for name in unknown:
        known = ("chip", "engine", "precision", "fuse", "cores", "strict", "donate", "topology")
        raise Error(f"unknown option {name!r}; {suggest(name, known)}")
    checks = ("engine", engine, ENGINES), ("precision", precision, tuple(PASSES))
    for what, given, choices in checks:
        if given not in choices:
            raise Error(f"unknown {what} {given!r}; {suggest(str(given), choices)}")
    if isinstance(fuse, str) and fuse not in (Policy.XLA, Policy.FULL):
        raise Error(f"fuse is {fuse!r}; it can be True, False, 'xla' or 'full'")
    fuse = fuse if isinstance(fuse, str) else bool(fuse)
    machine = chips.chip(chip)
    cores = machine.cores if cores is None else cores
    if not isinstance(cores, int | np.integer) or not 1 <= cores <= machine.cores:
        raise Error(f"cores is {cores!r}; on {machine.name} it can be from 1 to {machine.cores}")
    slice_ = None if topology is None else slice_of(machine, topology)
    return Options(
        machine, engine, precision, int(cores), fuse, bool(strict), _positions(donate), slice_
    )


def _positions(donate: Any) -> tuple[int, ...]:
    is_many = isinstance(donate, tuple | list | set | frozenset | range)
    given: list[Any] = list(donate) if is_many else [] if donate is None else [donate]
    if not all(is_integer(x) and x >= 0 for x in given):
        raise Error(
            f"donate is {donate!r:.60}; it takes the positions of arguments, counted from 0, "
            "as in donate=(0, 2)"
        )
    return tuple(sorted(set(map(int, given))))
