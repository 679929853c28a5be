"""A run's cycles, stalls, spills and slot use, by the source line that caused them.

Each cycle belongs to one line: that of the instruction which accounts for the cycle's cause. Work
that hides behind another line's costs no cycles, and shows only in the slots that it takes.
"""

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.compiler.shared_scopes import Renaming, renamed
from tpusim.compiler.vliw.program import BlockExtent, Program, basic_block_numbers, issue_cycles
from tpusim.compiler.vliw.stall_causes import cycle_causes, cycle_owners
from tpusim.core import isa
from tpusim.core.assembly import instruction_text
from tpusim.core.units import CAUSES, DMA_WAIT_CAUSE, SLOTS, SYNC_WAIT_CAUSE, units_of
from tpusim.engines.kernel_record import Record
from tpusim.ir import Source
from tpusim.profiler.modules import Row, folded_scopes, parts_of
from tpusim.structs import StructArray

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # which could drive a terminal
_UNKNOWN = Source("<unknown>", 0)
_MACHINE_SLOTS = tuple(slot for slot in SLOTS if slot != "check")  # a check is the simulator's

_Count = tuple[int, tuple[str, str], int]  # an op, what is counted, and how many


@dataclass(frozen=True, eq=False)
class Listing:
    """What a profile needs of one kernel's run: plain arrays, and none of the compiler's graph."""

    name: str
    code: isa.Code
    basic_blocks: StructArray[BlockExtent]
    sources: tuple[Source, ...]  # of each op, then of the kernel itself
    basic_block_runs: NDArray[np.int64]
    stalls: NDArray[np.int64]  # cycles, by op


def listing_of(program: Program, record: Record, scopes: Renaming = ()) -> Listing:
    """The run of the last core to finish."""
    kernel, core = program.kernel, record.last_core
    fallback = kernel.source or _UNKNOWN
    sources = (*(op.source or fallback for op in program.symbols.ops), fallback)
    own = {source: renamed(source, scopes) or source for source in set(sources)}
    sources = tuple(map(own.__getitem__, sources))
    runs, stalls = record.basic_block_runs[core].copy(), record.stalls[core].copy()
    return Listing(kernel.name, program.code, program.basic_blocks, sources, runs, stalls)


class _Bundles(Sequence[str]):
    """A line's instructions in each bundle that has any. They are formatted only when read."""

    def __init__(self, listings: Sequence[Listing], source: Source) -> None:
        self._listings, self._source = listings, source

    @cached_property
    def _parts(self) -> list[tuple[Listing, int, NDArray[np.intp]]]:
        parts: list[tuple[Listing, int, NDArray[np.intp]]] = []
        for listing in self._listings:
            code, basic_blocks = listing.code, basic_block_numbers(listing.basic_blocks)
            is_mine = np.array([source == self._source for source in listing.sources])
            has_run = listing.basic_block_runs[basic_blocks] > 0
            mine = np.flatnonzero(is_mine[code["source"]] & has_run)
            splits = np.flatnonzero(np.diff(basic_blocks[mine]) | np.diff(code["cycle"][mine])) + 1
            groups = np.split(mine, splits) if len(mine) else []
            parts += ((listing, int(basic_blocks[places[0]]), places) for places in groups)
        return parts

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        listing, basic_block, places = self._parts[index]
        code, kernel = listing.code[places], f"{listing.name} " * (len(self._listings) > 1)
        text = " ; ".join(map(instruction_text, code.tolist()))
        return f"{kernel}piece {basic_block}, {code['cycle'][0]}: {text}"


@dataclass(frozen=True, kw_only=True)
class Line:
    file: str
    number: int
    text: str  # empty if the file cannot be read
    scope: str  # the `named_scope`s around it, joined by slashes
    cycles: int  # without its stalls
    stalls: int  # cycles spent in its waits
    breakdown: dict[str, int]  # `cycles` and `stalls` together, by cause
    spills: int  # stores and reloads of the values that it defines
    slots: dict[str, int]  # instructions issued, by slot
    slot_use: dict[str, float]  # the same, over all that the slot could have issued in the run
    bundles: Sequence[str] = field(repr=False, compare=False)

    @property
    def location(self) -> str:
        return f"{Path(self.file).name}:{self.number}"


@dataclass(frozen=True)
class Profile:
    lines: tuple[Line, ...] = field(repr=False)  # those that ran, in source order
    cycles: int  # of the whole run: the sum of the lines' cycles and stalls
    _folded: Mapping[str, str] = field(default_factory=dict, repr=False)  # each scope's folded form

    @property
    def scopes(self) -> dict[str, dict[str, int]]:
        """Totals by `named_scope`, inner scopes included. Lines in none are under `""`."""
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for line in self.lines:
            names = parts_of(line.scope) or ("",)
            for depth in range(len(names)):
                total = totals["".join(names[: depth + 1])]
                total.update(cycles=line.cycles, stalls=line.stalls, spills=line.spills)
        return {scope: dict(totals[scope]) for scope in sorted(totals)}

    def ranked(self) -> "Profile":
        """The same profile with its costliest lines first, and one line for repeated layers."""
        alike = defaultdict(list)
        for line in self.lines:
            alike[line.file, line.number, self._folded.get(line.scope, line.scope)].append(line)
        lines = (_merged(group, scope) for (*_, scope), group in alike.items())
        return Profile(tuple(sorted(lines, key=lambda x: -x.cycles - x.stalls)), self.cycles)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the bundles, ready for JSON."""
        lines = [
            {name: copy(value) for name, value in vars(line).items() if name != "bundles"}
            for line in self.lines
        ]
        return {"format": 1, "cycles": self.cycles, "lines": lines, "scopes": self.scopes}

    def __str__(self) -> str:
        rows = [("line", "share", "cycles", "stalls", "spills", "source")]
        for line in self.ranked().lines:
            share = f"{(line.cycles + line.stalls) / self.cycles:.1%}"
            counts = f"{line.cycles:,}", f"{line.stalls:,}", f"{line.spills:,}"
            scope = f"[{line.scope}] " if line.scope else ""
            rows.append((line.location, share, *counts, _CONTROL.sub(" ", scope + line.text)))
        first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([location.ljust(first), *map(str.rjust, figures, widths), text]).rstrip()
            for location, *figures, text in rows
        )


def _merged(lines: Sequence[Line], scope: str) -> Line:
    """It has the first one's bundles."""
    sums: dict[str, Any] = {"scope": scope}
    for name in ("cycles", "stalls", "spills"):
        sums[name] = sum(getattr(line, name) for line in lines)
    for name in ("breakdown", "slots", "slot_use"):
        tables = [getattr(line, name) for line in lines]
        sums[name] = {key: sum(table[key] for table in tables) for key in tables[0]}
    return replace(lines[0], **sums)


def make_profile(
    listings: Sequence[Listing],
    chip: Chip,
    rows: Sequence[Row] = (),
    waits: Iterable[tuple[Source | None, int]] = (),
) -> Profile:
    """`rows` are the ops of the run, which tell what layers are alike. `waits` are the cycles
    between kernels that each line's collective took."""
    totals: dict[Source, Counter[tuple[str, str]]] = defaultdict(Counter)
    tallies: dict[tuple[int, bytes, bytes], list[_Count]] = {}  # a model's layers run alike
    for listing in listings:
        run = id(listing.code), listing.basic_block_runs.tobytes(), listing.stalls.tobytes()
        if run not in tallies:
            tallies[run] = list(_tally(listing, chip))
        for op, key, count in tallies[run]:
            totals[listing.sources[op]][key] += count
    for source, waited in waits:
        totals[source or _UNKNOWN]["cause", "sync_wait"] += waited
    cycles = sum(total["cause", cause] for total in totals.values() for cause in CAUSES)
    core = units_of(chip)
    issue_slots = (cycles * core.slot_count / core.period_cycles).tolist()
    capacity = dict(zip(SLOTS, issue_slots, strict=True))
    for path in {source.path for source in totals}:
        linecache.checkcache(path)

    lines = []
    for source, total in sorted(totals.items()):
        breakdown = {cause: total["cause", cause] for cause in CAUSES}
        stalls = breakdown["dma_wait"] + breakdown["sync_wait"]
        slots = {slot: total["slot", slot] for slot in _MACHINE_SLOTS}
        line = Line(
            file=source.path,
            number=source.line,
            text=linecache.getline(source.path, source.line).strip(),
            scope=source.scope,
            cycles=sum(breakdown.values()) - stalls,
            stalls=stalls,
            breakdown=breakdown,
            spills=total["flag", "spill"],
            slots=slots,
            slot_use={slot: issued / capacity[slot] for slot, issued in slots.items()},
            bundles=_Bundles(listings, source),
        )
        lines.append(line)
    return Profile(tuple(lines), cycles, folded_scopes(rows, {line.scope for line in lines}))


def _tally(listing: Listing, chip: Chip) -> Iterator[_Count]:
    """Each op's cycles by cause, its instructions by slot, and its spills."""
    code, lengths, core = listing.code, listing.basic_blocks["cycles"], units_of(chip)
    ops, basic_blocks = code["source"], basic_block_numbers(listing.basic_blocks)
    schedule = code, issue_cycles(code, listing.basic_blocks), int(lengths.sum())

    def by_op(
        kind: str, names: Sequence[str], places: Any, counts: NDArray[np.int64]
    ) -> Iterator[_Count]:
        table = np.zeros((len(listing.sources), len(names)), np.int64)
        np.add.at(table, places, counts)
        for op, column in np.argwhere(table).tolist():
            yield op, (kind, names[column]), int(table[op, column])

    owners = np.append(ops, -1)[cycle_owners(*schedule, chip, core)]
    is_empty = listing.basic_blocks["first"] == listing.basic_blocks["end"]
    owners[np.repeat(is_empty, lengths)] = -1  # no instruction to blame, so the kernel's own line
    causes = cycle_causes(*schedule, chip, core)
    cycle_runs = np.repeat(listing.basic_block_runs, lengths)
    yield from by_op("cause", CAUSES, (owners, causes), cycle_runs)

    stalled = np.flatnonzero(listing.stalls)
    waits = np.where(np.isin(stalled, ops[code["op"] == isa.WAIT]), SYNC_WAIT_CAUSE, DMA_WAIT_CAUSE)
    yield from by_op("cause", CAUSES, (stalled, waits), listing.stalls[stalled])

    runs = listing.basic_block_runs[basic_blocks]
    yield from by_op("slot", SLOTS, (ops, core.slot[code["op"]]), runs)
    yield from by_op("flag", ["spill"], (ops, 0), runs * (code["flags"] & isa.SPILL != 0))
