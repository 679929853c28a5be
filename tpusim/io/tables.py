"""Delimited text as people save it: any usual encoding, separator, spelling and column order.

`read_rows` gives cells by position, and `read_table` by the names in a header. Both parse numbers
on request, with errors that name the file, the line and the column.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from tpusim.errors import Error
from tpusim.io.numerals import decimal_mark, parse_number
from tpusim.io.text_files import read_text

MAX_BYTES = 64 << 20
# Short lines and cells take far more memory than their text, so they have limits of their own.
MAX_LINES, MAX_CELLS = 1 << 22, 1 << 24
MAX_TABLE_LINES, MAX_TABLE_COLUMNS = 1 << 20, 1 << 14  # as in a spreadsheet
_SAMPLE_LINES = 200  # the separator is judged, and the header sought, in this many lines
_SEPARATORS = "\t;|,"  # the comma loses ties, since it may be a decimal mark
_ODD_SPACES = {0xA0: " ", 0x2007: " ", 0x2009: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None}
_END = "\0"  # follows the last line, to show whether a quote was left open

Column = int | str
Spellings = Mapping[str, Sequence[str]]


@dataclass
class _Sheet:
    """What the rows of a file share."""

    path: Path
    separator: str
    texts: list[str]
    positions: dict[str, int] = field(default_factory=dict)
    header: Sequence[str] = ()

    def split(self) -> Iterator[tuple[int, list[str]]]:
        return _split(self.path, self.texts, self.separator)

    @cached_property
    def lines(self) -> list[tuple[int, list[str]]]:
        """The last `split`, after which the text is let go."""
        lines, self.texts = list(self.split()), []
        return lines

    @cached_property
    def decimal_mark(self) -> str | None:
        cells = (cell for _, cells in self.lines for cell in cells)
        return decimal_mark(cells, self.separator)


@dataclass(frozen=True, slots=True)
class Row:
    """A line's stripped cells. A column is a position from 0 or, in a table, a name."""

    line: int
    cells: Sequence[str]
    _sheet: _Sheet = field(repr=False, compare=False)

    def text(self, column: Column) -> str:
        """The cell, or "" if the row or the table lacks it."""
        position = self._position(column)
        return self.cells[position] if position < len(self.cells) else ""

    def number(
        self,
        column: Column,
        *,
        default: float | None = None,
        least: float | None = None,
        most: float | None = None,
        name: str | None = None,
        whole: bool = False,
    ) -> float:
        """The cell as a finite number. `default` stands for an empty one; `name` is for errors."""
        text = self.text(column)
        if not text:
            if default is None:
                raise self.error("it is empty; give a number", column, name)
            return default if whole else float(default)
        try:
            value = parse_number(text, lambda: self._sheet.decimal_mark, whole)
        except Error as error:
            raise self.error(str(error), column, name) from None
        if least is not None and value < least:
            raise self.error(f"{text} is too small; give at least {least:,}", column, name)
        if most is not None and value > most:
            raise self.error(f"{text} is too large; give at most {most:,}", column, name)
        return value if whole else float(value)

    def integer(self, column: Column, *, name: str | None = None, **limits: int | None) -> int:
        """As `number`, for a whole number; `12.0` and `1.2e1` count."""
        return int(self.number(column, name=name, whole=True, **limits))

    def error(self, problem: str, column: Column | None = None, name: str | None = None) -> Error:
        """An error to raise, which says where this row is."""
        where = f"{self._sheet.path}, line {self.line}"
        if column is not None:
            position, header = self._position(column), self._sheet.header
            if position < len(header):
                where += f", column {header[position]!r}"
            else:
                where += f", column {column + 1 if isinstance(column, int) else repr(column)}"
        return Error(f"{where} ({name}): {problem}" if name else f"{where}: {problem}")

    def _position(self, column: Column) -> int:
        if isinstance(column, int):
            return column
        return self._sheet.positions.get(column, len(self.cells))


@dataclass(frozen=True)
class Table:
    """The rows below a header."""

    rows: list[Row]
    columns: dict[str, str]  # each name that was found, and how the file spells it
    unused: list[str]  # the header's other cells


def read_rows(path: str | Path, *, max_bytes: int = MAX_BYTES) -> list[Row]:
    """Every row that holds something, titles and header too, without empty cells at its end."""
    sheet = _read_sheet(path, max_bytes, MAX_LINES)
    for _, cells in sheet.lines:
        while not cells[-1]:
            cells.pop()
    return [Row(line, cells, sheet) for line, cells in sheet.lines]


def read_table(
    path: str | Path,
    required: Spellings,
    optional: Spellings | None = None,
    *,
    max_bytes: int = MAX_BYTES,
    max_rows: int = MAX_TABLE_LINES,
) -> Table:
    """The rows below the header. Each column is given as its name and its other spellings.

    Only the letters and digits of a name count, in any case. Lines above the header are titles.
    """
    sheet = _read_sheet(path, max_bytes, MAX_TABLE_LINES)
    wanted = {**required, **(optional or {})}
    names = {
        plain_name(other): name for name, others in wanted.items() for other in (name, *others)
    }
    rows = [Row(line, cells, sheet) for line, cells in islice(sheet.split(), _SAMPLE_LINES)]
    if not rows:
        raise Error(f"{path} is empty; it needs a header, such as {','.join(required or wanted)}")
    _require_narrow(rows)

    def likeness(row: Row) -> tuple[int, int]:
        found = {names.get(plain_name(cell)) for cell in row.cells} - {None}
        return len(found & required.keys()), len(found)

    header = max(rows, key=likeness)
    for position, cell in enumerate(header.cells):
        if (name := names.get(plain_name(cell))) is None:
            continue
        if name in sheet.positions:
            first = header.cells[sheet.positions[name]]
            raise header.error(f"the columns {first!r} and {cell!r} both give {name}; keep one")
        sheet.positions[name] = position
    missing = [name for name in required if name not in sheet.positions]
    if missing or not sheet.positions:
        needs = [" or ".join((name, *wanted[name])) for name in missing] or [
            f"such as {' or '.join(islice(wanted, 8))}"
        ]
        found = ", ".join(cell[:40] for cell in header.cells[:20])
        raise header.error(f"the header needs a column {'; and '.join(needs)}. It has: {found}")

    def below(lines: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
        return (each for each in lines if each[0] > header.line and each[1] != header.cells)

    # Counting rows is several times quicker than keeping them.
    if len(sheet.texts) > max_rows and any(islice(below(sheet.split()), max_rows, None)):
        raise Error(f"{path} has over {max_rows:,} rows; shorten it")
    sheet.header = header.cells
    rows = [Row(line, cells, sheet) for line, cells in below(sheet.lines)]
    _require_narrow(rows)
    width = max(position for position, cell in enumerate(header.cells) if cell) + 1
    for row in rows:
        if len(row.cells) < width or any(row.cells[width:]):
            raise row.error(
                f"it has {len(row.cells)} cells, but the header on line {header.line} has {width};"
                " give each column one cell, and quote a cell that holds the separator"
            )
    columns = {name: header.cells[position] for name, position in sheet.positions.items()}
    return Table(
        rows, columns, [cell for cell in header.cells if cell and plain_name(cell) not in names]
    )


def _require_narrow(rows: Sequence[Row]) -> None:
    widest = max(rows, key=lambda row: len(row.cells), default=None)
    if widest and len(widest.cells) > MAX_TABLE_COLUMNS:
        raise widest.error(f"it has over {MAX_TABLE_COLUMNS:,} cells; give each row its own line")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _read_sheet(path: str | Path, max_bytes: int, max_lines: int) -> _Sheet:
    text = read_text(path, max_bytes).rstrip("\x1a")  # the end-of-file mark of DOS
    if not text.isascii():
        text = text.translate(_ODD_SPACES)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > max_lines:
        raise Error(f"{path} has over {max_lines:,} lines; shorten it")
    lines = text.split("\n")
    if declared := re.fullmatch(r'"?sep=([^\w"])"?\W*', lines[0], re.IGNORECASE):
        lines[0] = ""
    lines = ["" if line.lstrip().startswith("#") else line for line in lines]
    separator = declared[1] if declared else _likeliest_separator(lines)
    if text.count(separator) > MAX_CELLS:
        raise Error(f"{path} has over {MAX_CELLS:,} cells; shorten it")
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    return _Sheet(Path(path), separator, lines)


def _likeliest_separator(lines: Sequence[str]) -> str:
    """The mark that most lines hold outside quotes, or else spaces."""
    filled = islice(filter(str.strip, lines), _SAMPLE_LINES)
    unquoted = (re.sub(r'"[^"]*"', "x", line[:4096]) for line in filled)
    # A tab beside another separator is padding.
    sample = [re.sub(r"(?<=[,;|])\s+|(?<!\s)\s+(?=[,;|])", "", line) for line in unquoted]
    best = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in sample))
    marked = sum(best in line for line in sample)
    spaced = sum(best not in line and " " in line.strip() for line in sample)
    return best if marked >= spaced and (marked or not spaced) else " "


def _split(path: str | Path, lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    ended = (f"{line}\n" for line in (*lines, _END))
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if line > len(lines):
                return
            if reader.line_num > len(lines):
                break
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error:
        pass
    raise Error(f"{path}, line {line}: a cell does not end; close its quote, or shorten it")
