"""A sweep as a ranked table, in text or HTML, and as CSV; and its progress while it runs.

A `tuning` is the data of `Tuning.to_dict()`, and a trial is that of `Trial.to_dict()`.
"""

import csv
import io
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from html import escape
from typing import Self

from tpusim.errors import format_bytes
from tpusim.io.json_values import json_key
from tpusim.report.text import Record, assignments, column_widths, label

Rows = list[list[str]]  # the first holds the headings

_FIGURES = ("cycles", "seconds", "utilization", "vmem_bytes", "bound", "error")
_HEADINGS = ["cycles", "time", "vs best", "util", "VMEM", "bound"]
_MAX_REASONS = 4
_VMEM_NOTE = (
    "VMEM above vmem_limit_bytes only holds arrays between kernels. For larger tiles, sweep the "
    "limit too."
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def table(tuning: Record, top: int) -> str:
    lines = []
    for title, rows, notes in _sections(tuning, top):
        widths = column_widths(rows)
        body = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
        lines += [title, *body, *notes, ""]
    return "\n".join([*lines, *tuning["accuracy"]]).rstrip()


def html_table(tuning: Record, top: int) -> str:
    parts = []
    for title, rows, notes in _sections(tuning, top):
        parts.append(f"<p><b>{escape(title)}</b></p><table>")
        for number, row in enumerate(rows):
            tag = "td" if number else "th"
            parts += ["<tr>", *(f"<{tag}>{escape(cell)}</{tag}>" for cell in row), "</tr>"]
        parts += ["</table>", *(f"<div>{escape(note)}</div>" for note in notes)]
    parts += [f"<p><small>{escape(line)}</small></p>" for line in tuning["accuracy"]]
    return f"<div>{''.join(parts)}</div>"


def csv_text(trials: list[Record]) -> str:
    settings, params = _names(trials, "setting"), _names(trials, "params")
    taken = {*settings, *_FIGURES}
    headings = [*settings, *(f"params.{x}" if x in taken else x for x in params), *_FIGURES]
    rows = [
        [*map(t["setting"].get, settings), *map(t["params"].get, params)]
        + [t[name] for name in _FIGURES[:-1]]
        + [t["error"] and _first_line(t["error"])]
        for t in trials
    ]
    text = io.StringIO()
    csv.writer(text).writerows([_as_text(x) for x in row] for row in [headings, *rows])
    return text.getvalue()


def why_none_runs(trials: list[Record]) -> str:
    if not trials:
        return "there are no trials"
    # With a default space, or values in rising order, the first has the smallest tiles.
    first = trials[0]
    which = assignments(first["setting"] | first["params"]) or "the program"
    return f"no choice fits or runs, of {len(trials):,}; {which}: {_first_line(first['error'])}"


def stale_note(count: int) -> str:
    return (
        f"This version of tpusim did not time {count:,} of these trials, which rank after any that "
        "it did; resume the sweep to run them again"
    )


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:#.4g}".rstrip(".") + f" {unit}"


class Progress:
    """Counts trials on stderr: on one line of a terminal, and otherwise a line now and then."""

    def __init__(self, shown: bool, quiet_seconds: float = 2) -> None:
        self._stream = sys.stderr if shown else None
        self._in_place = bool(self._stream and self._stream.isatty())
        self._due = time.monotonic() + quiet_seconds
        self._latest = self._written = ""

    def show(self, finished: int, total: int, resumed_count: int) -> None:
        resumed = f" ({resumed_count:,} resumed)" if resumed_count else ""
        self._latest = f"tuning: {finished:,}/{total:,} trials{resumed}"
        if (now := time.monotonic()) >= self._due:
            self._due = now + (0.1 if self._in_place else 3)
            self._write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._written and (self._in_place or self._written != self._latest):
            self._write("\n")

    def _write(self, end: str = "") -> None:
        self._written = self._latest
        if self._stream:
            text = f"\r{self._latest}{end}" if self._in_place else f"{self._latest}\n"
            with suppress(OSError):
                self._stream.write(text)
                self._stream.flush()


def _sections(tuning: Record, top: int) -> Iterator[tuple[str, Rows, list[str]]]:
    """A title, a table and notes for each setting; then the settings' winners, side by side."""
    groups: dict[str, list[Record]] = {}
    for trial in tuning["trials"]:
        groups.setdefault(json_key(trial["setting"]), []).append(trial)
    for group in groups.values():
        setting, running = group[0]["setting"], [t for t in group if t["error"] is None]
        if len(groups) > 1 and len(group) == len(running) == 1:
            continue
        title = f"{len(running):,} of {len(group):,} choices fit and run"
        notes = _reasons([t for t in group if t["error"] is not None])
        for own in (t for t in tuning["untuned"] if t["setting"] == setting and running):
            ratio = own["seconds"] / running[0]["seconds"]
            note = f"Untuned, it takes {own['cycles']:,} cycles: {ratio:.3f}x the best here."
            notes.insert(0, note)
        notes += [f"Warning for #1: {x}" for best in running[:1] for x in best["warnings"]]
        title = f"{assignments(setting)}: {title}" if setting else title
        yield title, _rows(running[:top], []), notes
    if len(groups) > 1 and (bests := tuning["bests"]):
        swept = _names(bests, "setting")
        notes = [_VMEM_NOTE] if "vmem_bytes" in swept and "vmem_limit_bytes" not in swept else []
        yield "The best for each setting", _rows(bests, swept), notes


def _rows(trials: list[Record], settings: list[str]) -> Rows:
    params = _names(trials, "params")
    rows = [["#", *settings, *params, *_HEADINGS]] if trials else []
    for rank, t in enumerate(trials, 1):
        chosen = [*map(t["setting"].get, settings), *(t["params"].get(name, "") for name in params)]
        ratio = t["seconds"] / trials[0]["seconds"]
        times = [f"{t['cycles']:,}", duration(t["seconds"]), f"{ratio:.3f}x"]
        uses = [f"{t['utilization']:.1%}", format_bytes(t["vmem_bytes"]), t["bound"]]
        rows.append([str(rank), *map(label, chosen), *times, *uses])
    return rows


def _reasons(failed: list[Record]) -> list[str]:
    """An example of each kind of failure. Errors of a kind differ only in their figures."""
    kinds: dict[str, list[Record]] = {}
    for trial in failed:
        kind = re.sub(r"[\d.,]+( \w?i?B)?", "", _first_line(trial["error"]).partition(";")[0])
        kinds.setdefault(kind, []).append(trial)
    notes = [
        f"{len(alike):,} cannot run, such as {assignments(alike[0]['params']) or 'the program'}: "
        f"{_first_line(alike[0]['error'])}"
        for alike in sorted(kinds.values(), key=len, reverse=True)
    ]
    more = ["The CSV and JSON give the other reasons."] * (len(notes) > _MAX_REASONS)
    return notes[:_MAX_REASONS] + more


def _names(trials: Sequence[Record], part: str) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial[part]))


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
