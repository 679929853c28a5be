"""A config file: the array's size and dataflow, and the names of the settings that we ignore.

It is read a line at a time, since `configparser` forgets line numbers and takes an indented
setting for part of the one above. Sections differ between versions, and do not matter.
"""

import re
from pathlib import Path
from typing import NamedTuple

from tpusim.errors import Error, suggest
from tpusim.io.text_files import read_text

MAX_BYTES = 1 << 20
MAX_SIDE = 4096

_DATAFLOWS = ("ws", "is", "os")
_NEEDED = {"arrayheight": "ArrayHeight", "arraywidth": "ArrayWidth", "dataflow": "Dataflow"}
_SETTING = re.compile(r"(\w[\w .-]*)[:=](.*)")
_COMMENT = re.compile(r"(^|\s)[#;].*")


class Config(NamedTuple):
    rows: int
    cols: int
    dataflow: str
    notes: list[str]


class _Setting(NamedTuple):
    name: str  # as it is written
    value: str
    line: int


def read_config(path: str | Path) -> Config:
    settings = _read_settings(path)
    for key, name in _NEEDED.items():
        if key not in settings:
            raise Error(f"{path} has no {name}; add it under [architecture_presets]")
    height, width, dataflow = (settings.pop(key) for key in _NEEDED)
    if dataflow.value.lower() not in _DATAFLOWS:
        choices = suggest(dataflow.value.lower(), _DATAFLOWS)
        raise _error(path, dataflow.line, f"unknown dataflow {dataflow.value[:40]!r}; {choices}")
    settings.pop("runname", None)  # only a label
    notes = []
    if settings:
        names = ", ".join(setting.name for setting in settings.values())
        notes.append(f"Settings ignored, since the array is dense and never stalls: {names}.")
    if (sparsity := settings.get("sparsitysupport")) and sparsity.value.lower() == "true":
        notes.append("SparsitySupport is on, so SCALE-Sim may count fewer cycles than these.")
    return Config(_side(path, height), _side(path, width), dataflow.value.lower(), notes)


def _read_settings(path: str | Path) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {}
    text = read_text(path, MAX_BYTES).rstrip("\x1a")
    for number, written in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = _COMMENT.sub("", " ".join(written.split()))
        if not line or (line.startswith("[") and line.endswith("]")):
            continue
        if not (found := _SETTING.fullmatch(line)):
            raise _error(path, number, f"{line[:40]!r} is no setting; write NAME: VALUE")
        setting = _Setting(found[1].strip(), found[2].strip(" \"'"), number)
        key = re.sub(r"[\W_]", "", setting.name).lower()
        first = settings.setdefault(key, setting)
        if key in _NEEDED and first.value.lower() != setting.value.lower():
            problem = f"{setting.name} has another value on line {first.line}; keep one"
            raise _error(path, number, problem)
    return settings


def _side(path: str | Path, setting: _Setting) -> int:
    name, value, line = setting
    if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= MAX_SIDE:
        problem = f"{name} is {value[:40]!r}; give one whole number from 1 to {MAX_SIDE}"
        raise _error(path, line, problem)
    return int(value)


def _error(path: str | Path, line: int, problem: str) -> Error:
    return Error(f"{path}, line {line}: {problem}")
