"""Tables of nodes and of jobs, in our own columns or those of Alibaba's GPU trace."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tpusim.errors import Error
from tpusim.fleet.placement.resources import MAX_JOBS, MAX_NODES, Job, Node
from tpusim.io.tables import Row, Spellings, read_table

Item = TypeVar("Item", Node, Job)

_CORES = {"": 1, "cores": 1, "milli": 1e-3}
_BYTES = {"bytes": 1, "mib": 2**20, "gib": 2**30, "mb": 1e6, "gb": 1e9}
_RATES = {"bandwidth": 1, "gbps": 1e9 / 8, "mbps": 1e6 / 8} | {
    f"{unit}_{per}": size for unit, size in _BYTES.items() for per in ("per_s", "s", "per_second")
}
_SECONDS = {"": 1, "time": 1, "s": 1, "seconds": 1, "minutes": 60, "hours": 3600}
_ACCELERATORS = tuple(
    f"{prefix}{word}{plural}"
    for prefix in ("", "num_")
    for word in ("accelerator", "gpu", "tpu", "chip")
    for plural in ("s", "")
)
# Letter case counts only where it tells bytes from bits.
_CASED_UNITS = {r"[GM]Bps": 8, r"[GM]b/s": 1 / 8}
_MAX_LISTED = 8

# A column's name is one of a quantity's words and then one of its units.
_Quantities = dict[str, tuple[tuple[str, ...], Mapping[str, float]]]
_AMOUNTS: _Quantities = {
    "cpu_cores": (("cpu", "cpus", "num_cpu", "num_cpus", "cores", "vcpu", "vcpus"), _CORES),
    "ram_bytes": (("ram", "memory", "mem"), _BYTES),
    "accelerators": (_ACCELERATORS, {"": 1, "count": 1}),
    "hbm_bytes": (("hbm", "gpu_memory"), _BYTES),
    "network_bandwidth": (("network", "net"), _RATES),
    "storage_bandwidth": (("storage", "disk"), _RATES),
    "io_cpu_cores": (("io_cpu",), _CORES),
}
_TIMES: _Quantities = {
    "arrival": (("arrival", "creation", "submit"), _SECONDS),
    "duration": (("duration", "runtime"), _SECONDS),
    "start": (("start", "scheduled"), _SECONDS),
    "end": (("end", "deletion", "finish"), _SECONDS),
}


def read_nodes(path: Path) -> tuple[list[Node], list[str]]:
    """The nodes, and notes on what was ignored."""
    others = {"name": ("sn", "node"), "model": ("gpu_model", "gpu_type")}
    sheet = _Sheet(path, _AMOUNTS, others, MAX_NODES)
    for spelled in sheet.unused:
        if re.match(r"duration|runtime|deletion|gpu.?milli", spelled, re.IGNORECASE):
            raise Error(f"{path} has {spelled!r}, a column of jobs; give the file of nodes first")

    def fields(row: Row) -> dict[str, Any]:
        return sheet.amounts(row) | {"model": row.text("model")}

    return sheet.items(Node, fields), sheet.notes()


def read_jobs(path: Path, timed: bool) -> tuple[list[Job], list[str]]:
    """The jobs, and notes on what was ignored. Unless `timed`, their times are not read."""
    others = {"name": ("job",), "models": ("model", "gpu_spec", "gpu_type"), "gpu_milli": ()}
    sheet = _Sheet(path, _AMOUNTS | _TIMES, others, MAX_JOBS)
    ends = sheet.has("duration") or sheet.has("end")
    if timed and not ends and (sheet.has("arrival") or sheet.has("start")):
        raise Error(f"{path} says when jobs come, but not when they leave; add duration_seconds")

    def fields(row: Row) -> dict[str, Any]:
        given = sheet.amounts(row)
        if row.text("gpu_milli"):
            count = given["accelerators"] if sheet.has("accelerators") else 1
            milli = row.number("gpu_milli", least=0, most=1000)
            if count > 1 and milli < 1000:
                raise row.error("a job can share only one accelerator; give 1000", "gpu_milli")
            given["accelerators"] = count * milli / 1000
        given["models"] = tuple(model.strip() for model in row.text("models").split("|"))
        return given | _times(sheet, row) if timed and ends else given

    return sheet.items(Job, fields), sheet.notes()


def _times(sheet: "_Sheet", row: Row) -> dict[str, float]:
    arrival = sheet.value(row, "arrival" if sheet.has("arrival") else "start")
    if sheet.has("duration"):
        duration = sheet.value(row, "duration")
    elif (duration := sheet.value(row, "end") - sheet.value(row, "start", arrival)) < 0:
        raise row.error("the job ends before it starts; correct its times")
    return {"arrival_seconds": arrival, "duration_seconds": duration}


class _Sheet:
    """A table, and the column and unit in which it gives each quantity."""

    def __init__(self, path: Path, quantities: _Quantities, others: Spellings, most: int) -> None:
        known = {
            f"{word}_{unit}".rstrip("_"): (quantity, size)
            for quantity, (words, units) in quantities.items()
            for word in words
            for unit, size in units.items()
        }
        columns = {**dict.fromkeys([*_AMOUNTS, *known], ()), **others, "count": ()}
        self._path, self._most = path, most
        self._table = read_table(path, {}, columns, max_rows=most)
        self._found: dict[str, tuple[str, float]] = {}
        for column, spelled in self._table.columns.items():
            if column in known:
                quantity, size = known[column]
                if quantity in self._found:
                    first = self._table.columns[self._found[quantity][0]]
                    raise Error(f"{path}: {first!r} and {spelled!r} both give {quantity}; keep one")
                cased = (by for unit, by in _CASED_UNITS.items() if re.search(unit, spelled))
                self._found[quantity] = column, size * next(cased, 1)
        self.unused = self._table.unused
        for spelled in self.unused:
            self._refuse_near_miss(spelled, quantities)
        if not self._found.keys() & _AMOUNTS.keys() and "gpu_milli" not in self._table.columns:
            raise Error(f"{path} has no column for a resource; add some of {', '.join(_AMOUNTS)}")

    def has(self, quantity: str) -> bool:
        return quantity in self._found

    def notes(self) -> list[str]:
        names = ", ".join(repr(name[:40]) for name in self.unused[:_MAX_LISTED])
        more = " and more" * (len(self.unused) > _MAX_LISTED)
        return [f"Columns of {self._path.name!r} ignored: {names}{more}."] if names else []

    def value(self, row: Row, quantity: str, default: float | None = None) -> float:
        """`default` stands for an empty cell. Without the column, the value is that or 0."""
        column, size = self._found.get(quantity, ("", 1))
        if not column or (default is not None and not row.text(column)):
            return default or 0
        return row.number(column, least=0) * size

    def amounts(self, row: Row) -> dict[str, Any]:
        return {"name": row.text("name")} | {name: self.value(row, name, 0) for name in _AMOUNTS}

    def items(self, make: type[Item], fields: Callable[[Row], dict[str, Any]]) -> list[Item]:
        noun, items, most = f"{make.__name__.lower()}s", list[Item](), self._most
        if not self._table.rows:
            raise Error(f"{self._path} has a header but no {noun}; add a row for each")
        for row in self._table.rows:
            if {row.text("name").casefold(), row.text(0).casefold()} & {"total", "totals"}:
                raise row.error("this looks like a row of totals; remove it, or rename it")
            given, count = fields(row), row.integer("count", default=1, least=0)
            if len(items) + count > most:
                raise row.error(f"that makes more than {most:,} {noun}; give fewer")
            try:
                items += [make(**given)] * count
            except Error as error:
                raise row.error(str(error)) from None
        if not items:
            raise Error(f"{self._path} has no {noun}, since every count is 0; raise one")
        return items

    def _refuse_near_miss(self, spelled: str, quantities: _Quantities) -> None:
        """A column that is misspelled, or has no unit, must not be silently ignored."""
        name = "_".join(re.findall(r"[a-z0-9]+", spelled.lower()))
        for quantity, (words, units) in quantities.items():
            columns = [f"{word}_{unit}".rstrip("_") for word in words for unit in units]
            near = difflib.get_close_matches(name, columns, 1, 0.85)
            begins = quantity in _AMOUNTS and f"{name}_".startswith(f"{words[0]}_")
            if not self.has(quantity) and (near or begins or name in words):
                choices = ", ".join(near or columns[:6])
                raise Error(
                    f"{self._path}: the column {spelled!r} is unknown, or lacks its unit; "
                    f"name it as in {choices}, or remove it"
                )
