"""The file from which a sweep resumes: JSON Lines, a header and then a line for each trial.

Every later release must read format 1. So add keys, and never rename one or change its meaning.

A trial is trusted only by the source code that timed it (see `timing_rules`). Other code adds a
new header and starts again, so the trials that count are those after the last header.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tpusim.errors import Error
from tpusim.io.json_values import json_key, to_json
from tpusim.tuner.trials import Trial

Entry = dict[str, object]  # a JSON object: a line of the file, or a part of one

FORMAT = 1

_KIND = "tpusim tuning record"
_OPENING = json.dumps({"kind": _KIND})[:-1]
_MAX_HEADER_BYTES = 1 << 26
_TRIAL = TypeAdapter(Trial)


@cache
def timing_rules() -> str:
    """A digest of all of tpusim's source and presets, since an edit anywhere may move a cycle."""
    digest = hashlib.sha256()
    for package in ("tpusim", "tpusim.kernels"):
        folder = Path(str(files(package)))
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@dataclass
class Contents:
    """What a file holds. Each trial is there once, by its setting and keywords."""

    sweep: Entry | None = None  # none if it was killed before its header was whole
    rules: object = None
    trusted: dict[str, Trial] = field(default_factory=dict)
    stale: dict[str, Trial] = field(default_factory=dict)

    def read(self, entry: dict[str, Any]) -> None:
        if _is_header(entry):
            self.sweep, self.rules = entry["sweep"], entry.get("rules")
            self.stale, self.trusted = self.stale | self.trusted, {}
        elif trial := _trial(entry):
            key = json_key([trial.setting, trial.params])
            if self.rules == timing_rules() and entry.get("seal") == _line(trial)["seal"]:
                self.trusted[key] = trial
                self.stale.pop(key, None)
            elif key not in self.trusted:
                self.stale[key] = trial


class Record:
    """Finished trials, each on disk before the next is looked at. A `path` of None keeps none.

    `chosen` is the part of `sweep` that the user gave. The rest may change with a release.
    """

    def __init__(self, path: str | os.PathLike[str] | None, sweep: Entry, chosen: Entry) -> None:
        self.path = None if path is None else Path(os.path.expanduser(path))
        self.trials: dict[str, Trial] = {}
        self._sweep = sweep
        if self.path is None:
            return
        found = read_record(self.path) if self.path.exists() else Contents()
        if found.sweep is None:
            self._write(self._header(), "wb")
            return
        is_current = found.rules == timing_rules()
        expected = to_json(sweep if is_current else chosen)
        if difference := _difference(found.sweep, expected, "sweep"):
            raise self.refusal(difference)
        with _naming(self.path), self.path.open("a+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a torn line stays, and must not swallow the next
                file.write(b"\n")
        self.trials = found.trusted
        if not is_current:
            self.start_again("was made by another version of tpusim")

    def start_again(self, reason: str) -> None:
        logging.getLogger("tpusim").warning(f"tpusim: {self.path} {reason}; its trials run again")
        self._write(self._header())
        self.trials = {}

    def find(self, setting: Entry, params: Entry) -> Trial | None:
        return self.trials.get(json_key([setting, params])) if self.trials else None

    def add(self, trial: Trial) -> None:
        if self.path is not None:
            self._write(_line(trial))

    def refusal(self, difference: str) -> Error:
        return Error(
            f"{self.path} records a different sweep ({difference}); name another file, or delete it"
        )

    def _header(self) -> Entry:
        sweep = to_json(self._sweep)
        return {"kind": _KIND, "format": FORMAT, "rules": timing_rules(), "sweep": sweep}

    def _write(self, entry: Entry, mode: str = "ab") -> None:
        assert self.path
        with _naming(self.path), self.path.open(mode) as file:
            file.write(f"{json.dumps(entry)}\n".encode())


def read_record(path: Path) -> Contents:
    contents = Contents()
    with _naming(path):
        if path.exists() and not path.is_file():
            raise Error(f"{path} is a folder or a device; name a file")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            first = file.readline(_MAX_HEADER_BYTES)
            header = _parsed(first)
            is_torn = not header and not first.endswith("\n")
            if is_torn and first.startswith(_OPENING[: len(first)]):
                return contents
            version = header.get("format")
            if header.get("kind") == _KIND and type(version) is int and version > FORMAT:
                raise Error(
                    f"{path} has format {version} and this tpusim reads {FORMAT}; upgrade tpusim"
                )
            if not _is_header(header):
                raise Error(f"{path} is not a tuning record; name another file")
            contents.read(header)
            for line in file:
                contents.read(_parsed(line))
    return contents


def _is_header(entry: Entry) -> bool:
    return entry.get("kind") == _KIND and isinstance(entry.get("sweep"), dict)


def _line(trial: Trial) -> Entry:
    """Its `seal` is a checksum of its figures and the rules, to show a copied or edited line."""
    entry = trial.to_dict() | {"digest": trial._digest}
    seal = hashlib.sha256(json_key([timing_rules(), entry]).encode())
    return entry | {"seal": seal.hexdigest()[:16]}


def _parsed(line: str) -> Entry:
    with suppress(ValueError, RecursionError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return {}


def _trial(entry: Entry) -> Trial | None:
    """None for a torn or damaged line, whose trial then runs again."""
    with suppress(ValueError):
        trial = _TRIAL.validate_python(entry | {"_digest": entry.get("digest")})
        figures = trial.cycles, trial.seconds, trial.utilization, trial.vmem_bytes, trial.bound
        if figures.count(None) == (0 if trial.error is None else len(figures)):
            return trial
    return None


def _difference(old: object, new: object, name: str) -> str | None:
    """The first thing that differs. A key that only one release writes is no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(old[key], new[key], key) for key in old if key in new]
    elif name == "settings":
        if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
            return "it ranges over other shapes, dtypes or chips"
        pairs = [(*pair, "setting") for pair in zip(old, new, strict=True)]
    else:
        return None if old == new else f"{name} was {str(old)[:80]}, and is {str(new)[:80]}"
    return next(filter(None, (_difference(*pair) for pair in pairs)), None)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror or error}; check its path") from None
