"""Reads CSV files of timings, as people save them."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.kinds import KINDS, Kind
from tpusim import Error
from tpusim.io.tables import Row, read_table

_MAX_BYTES = 1 << 22
_KIND_COLUMNS = {column for kind in KINDS for column in kind.columns}
_SWITCHES = {"true": 1, "yes": 1, "false": 0, "no": 0, "0": 0}


@dataclass(frozen=True, eq=False)
class Measurement:
    kind: Kind
    chip: str
    cores: int
    fields: dict[str, int | str]
    seconds: float
    source: str
    place: str  # its file and line


def read_all(paths: list[Path]) -> list[Measurement]:
    """A folder stands for the CSV files in it."""
    files = [
        file
        for path in paths
        for file in (sorted(path.glob("*.[cC][sS][vV]")) if path.is_dir() else [path])
    ]
    if not files:
        raise Error(f"there is no CSV file in {', '.join(map(str, paths))}")
    return [measurement for file in files for measurement in read(file)]


def read(path: Path) -> list[Measurement]:
    optional = dict.fromkeys(sorted({*_KIND_COLUMNS, "cores", "dtype", "source"}), ())
    table = read_table(path, {"chip": (), "seconds": ()}, optional, max_bytes=_MAX_BYTES)
    found = table.columns.keys() & _KIND_COLUMNS
    kind = next((kind for kind in KINDS if set(kind.columns) == found), None)
    if kind is None:
        wanted = "; ".join(f"{kind.name}: {', '.join(kind.columns)}" for kind in KINDS)
        raise Error(f"{path.name}: its columns fit no kind of measurement; they are {wanted}")
    if not table.rows:
        raise Error(f"{path.name} has a header and no measurements")
    return [_measurement(kind, row, path.name) for row in table.rows]


def _measurement(kind: Kind, row: Row, file: str) -> Measurement:
    if row.text("dtype").lower() not in ("", "bf16", "bfloat16") and "bytes" not in kind.columns:
        raise row.error(f"dtype is {row.text('dtype')!r}, and only bf16 timings can be replayed")
    if (seconds := row.number("seconds")) <= 0:
        raise row.error(f"{row.text('seconds')} is too small; give a positive time", "seconds")
    chip = row.text("chip")
    return Measurement(
        kind=kind,
        chip=chip if chip.lower().endswith(".toml") else chip.lower(),
        cores=row.integer("cores", default=1, least=1),
        fields={column: _field(row, column) for column in kind.columns},
        seconds=seconds,
        source=row.text("source") or file,
        place=f"{file}:{row.line}",
    )


def _field(row: Row, column: str) -> int | str:
    word = row.text(column).lower()
    if column == "op":
        return word
    if column == "causal" and word in _SWITCHES:
        return _SWITCHES[word]
    return row.integer(column, least=1)
