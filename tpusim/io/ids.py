"""The ids of one table, in bags, from a .npy or .npz file or from delimited text."""

import os
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error, suggest
from tpusim.io import npy
from tpusim.io.inputs import naming_file
from tpusim.io.numerals import is_number
from tpusim.io.stored_array import Stored
from tpusim.io.tables import Row, plain_name, read_rows
from tpusim.io.text_files import read_text
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore.checks import MAX_IDS, MAX_ROWS

Ints = NDArray[np.int64]

MAX_TEXT_BYTES, MAX_LINES = 32 << 20, 1 << 21

# The names of keys and columns, in their letters and digits alone.
_IDS = re.compile(r"(item|token|input|embedding|feature)?(ids?|indices)|items?|tokens?|values")
_BAGS = re.compile(r"(bag|sample|example)s?(ids?|index)?")
_WEIGHTS = re.compile(r"(persample)?weights?")
_OFFSETS = re.compile(r"offsets?|indptr|rowsplits")
_LENGTHS = re.compile(r"(row|bag)?(lengths?|sizes?)")
_LIST = re.compile(r"[\[({]?\s*(-?[0-9]{1,18}(\s*[,;|]\s*|\s+|(?=[\])}]?$)))*[\])}]?")
_BROKEN_CELL = re.compile(r"(?<![^\r\n])#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")


@dataclass(frozen=True, eq=False)
class Bags:
    ids: HostArray  # whole numbers, not yet checked against a table
    offsets: HostArray | None  # None for a flat list
    place: Callable[[int], str]  # where the user will find an id
    weighted: bool = False
    note: str = ""  # any assumption made in reading them

    def within(self, rows: int | None, padding: int | None, bag_size: int | None) -> "Bags":
        """Without the padding, and with every id in the table. A flat list is cut into bags."""
        ids, offsets, rows = self.ids, self.offsets, rows or MAX_ROWS
        if offsets is None or (bag_size and len(offsets) == 2):
            offsets = np.append(np.arange(0, len(ids), bag_size or 1), len(ids))
        elif bag_size and (np.diff(offsets) != bag_size).any():
            raise Error(f"{self.place(0)}: these ids are in bags already; leave out the bag size")
        is_id = np.ones(len(ids), bool) if padding is None else ids != padding
        if (bad := np.flatnonzero(is_id & ((ids < 0) | (ids >= rows)))).size:
            value = int(ids[bad[0]])
            if value < 0:
                fix = f"is negative; correct it or, if it fills short bags, set padding to {value}"
            elif value >= MAX_ROWS:
                fix = f"is past the limit of {MAX_ROWS:,} rows; take the ids modulo a table's rows"
            else:
                fix = f"is not below the table's {rows:,} rows; correct it, or raise rows"
            raise Error(f"{self.place(bad[0])}: the id {value} {fix}")
        kept = np.append(0, np.cumsum(is_id))
        return replace(self, ids=ids[is_id].astype(np.int64), offsets=kept[offsets])


def read_ids(spec: str) -> Bags:
    """`spec` is a path, which may end in `:key` or `:column`. Its first bytes say its kind."""
    name, key = os.path.expanduser(spec), ""
    while not os.path.exists(name) and ":" in name:
        name = name.rpartition(":")[0]
        key = os.path.expanduser(spec)[len(name) + 1 :]
    with naming_file(spec):
        if not os.path.isfile(name):
            raise Error("no such file; give a .npy, .npz or CSV file, or uniform, or zipf:1.1")
        with open(name, "rb") as stream:
            start = stream.read(len(npy.MAGIC))
        if start == npy.MAGIC:
            if key:
                raise Error(f"a .npy file has no keys; leave out :{key}")
            return array_bags(_read(npy.find_npy(Path(name))), spec)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return _from_npz(Path(name), key)
    return _from_text(name, key)


def array_bags(values: HostArray, name: str) -> Bags:
    """A flat list, or a bag in each row. Errors leave it to the caller to name the array."""
    if values.ndim not in (1, 2) or not 0 < values.size <= MAX_IDS:
        raise Error(f"its shape is {values.shape}; give 1 to {MAX_IDS:,} ids, flat or a bag a row")
    is_flat = values.ndim == 1 or values.shape[1] == 1
    offsets = None if is_flat else np.arange(0, values.size + 1, values.shape[1])
    return Bags(_whole(values), offsets, lambda at: f"{name}{_index(at, values)}")


def _index(at: int, values: HostArray) -> str:
    return str([int(each) for each in np.unravel_index(at, values.shape)])


def _whole(values: HostArray) -> HostArray:
    if values.dtype.kind in "iu":
        return values.ravel()
    if values.dtype not in (np.float32, np.float64):
        raise Error(f"it holds {values.dtype.name} values; save ids as integers")
    # Past this size a float may be another id, rounded.
    most = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    is_exact = (abs(values) < most) & (values == np.rint(values))
    if not is_exact.all():
        at = int(is_exact.argmin())
        raise Error(f"{_index(at, values)} is {values.flat[at]}, no exact id; save ids as integers")
    return values.astype(np.int64).ravel()


def _read(stored: Stored) -> HostArray:
    if stored.nbytes > (MAX_IDS + 1) * stored.dtype.itemsize:
        raise Error(f"its shape is {stored.shape}; give one batch, of at most {MAX_IDS:,} ids")
    return stored.read()


def _named(pattern: re.Pattern[str], names: Collection[str]) -> list[str]:
    return [name for name in names if pattern.fullmatch(plain_name(name))]


def _from_npz(path: Path, key: str) -> Bags:
    keys = npy.npz_keys(path)
    if not keys:
        raise Error("it is a zip file with no arrays; save a workbook as CSV, or use np.savez")
    likely = keys if len(keys) == 1 else _named(_IDS, keys)
    if key not in keys and (key or len(likely) != 1):
        raise Error(f"end its name with :KEY to pick the ids; {suggest(key, keys)}")
    key = key or likely[0]
    bags = array_bags(_read(npy.find_in_npz(path, key)), f"{path}:{key}")
    # `user_offsets` goes with `user` or `user_ids`, and a plain `offsets` with anything.
    stem = re.sub(r"_(ids|indices|values)$", "", key)
    own = {k.removeprefix(f"{stem}_"): k for k in sorted(keys, key=len) if k != key}
    bags = replace(bags, weighted=bool(_named(_WEIGHTS, own)))
    marks = _named(_OFFSETS, own) or _named(_LENGTHS, own)
    if "format" in keys:  # SciPy's
        with npy._archive(path) as archive, archive.open("format.npy") as member:
            if b"csr" not in member.read(256):
                raise Error("it is a sparse matrix, but not by rows; save matrix.tocsr()")
    if not marks:
        unused = ", ".join(k for k in own.values() if not _named(_WEIGHTS, [k]))
        return replace(
            bags, note=f"no key gives offsets or lengths; unused: {unused}" * bool(unused)
        )
    if bags.offsets is not None:
        raise Error(f"{key} has a bag in each row, and {own[marks[0]]} marks bags too; flatten it")
    numbers = np.minimum(_whole(_read(npy.find_in_npz(path, own[marks[0]]))), np.float64(2**32))
    count, is_offsets = len(bags.ids), bool(_named(_OFFSETS, marks))
    offsets = numbers if is_offsets else np.append(0, np.cumsum(numbers))
    if is_offsets and offsets[-1] < count:  # PyTorch leaves out the end of the last bag
        offsets = np.append(offsets, count)
    if offsets[0] or offsets[-1] != count or (np.diff(offsets) < 0).any():
        rule = "rise from 0 to" if is_offsets else "be 0 or more, and add up to"
        raise Error(f"{own[marks[0]]} must {rule} the {count:,} ids of {key}; correct it")
    return replace(bags, offsets=offsets.astype(np.int64))


def _from_text(path: str, key: str) -> Bags:
    header, rows, notes = _sheet(path)
    columns, bag_column = _columns(path, key, header, rows)
    flat, lines, places, are_lists = _entries(rows, columns)
    if not flat.size:
        raise Error(f"{path} holds no ids; give whole numbers, with a bag on each line")
    if (bare := np.flatnonzero(np.bincount(lines, minlength=len(rows)) == 0)).size:
        notes.append(f"lines with no id: {len(bare):,}, from line {rows[bare[0]].line}")
    bag = np.arange(len(rows))
    if bag_column is not None:
        if nameless := next((row for row in rows if not row.text(bag_column)), None):
            raise nameless.error("it is empty; name the bag of every line", bag_column)
        labels: dict[str, int] = {}
        bag = np.array([labels.setdefault(row.text(bag_column), len(labels)) for row in rows])
    order = np.argsort(bag[lines], kind="stable")
    sizes = np.bincount(bag[lines], minlength=bag.max() + 1)

    def place(at: int) -> str:
        return f"{path}, line {rows[lines[order[at]]].line}, column {places[order[at]] + 1}"

    is_flat = bag_column is None and not are_lists and (sizes == 1).all()
    offsets = None if is_flat else np.append(0, np.cumsum(sizes))
    return Bags(flat[order], offsets, place, bool(_named(_WEIGHTS, header)), "; ".join(notes))


def _sheet(path: str) -> tuple[Sequence[str], list[Row], list[str]]:
    """The header (the fullest line above the numbers), the rows below it, and any notes."""
    text = read_text(path, MAX_TEXT_BYTES)
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise Error(f"{path} has over {MAX_LINES:,} lines; shorten it, or save it with np.save")
    if broken := _BROKEN_CELL.search(text):  # its line would pass for a comment
        line = len(text[: broken.end()].splitlines())
        raise Error(f"{path}, line {line}: {broken[0]} is a spreadsheet's error; correct it")
    rows = read_rows(path, max_bytes=MAX_TEXT_BYTES)
    # pandas heads an array's columns with their numbers, after an empty cell for the index.
    numeric = (
        at
        for at, row in enumerate(rows)
        if any(map(_holds_ids, row.cells)) and (at or row.cells[0] or not _counts(row.cells[1:]))
    )
    if (first := next(numeric, None)) is None:
        raise Error(f"{path} holds no ids; give whole numbers, with a bag on each line")
    top = max(reversed(range(first)), key=lambda at: sum(map(bool, rows[at].cells)), default=-1)
    notes = [f"the ids are read from below line {rows[first - 1].line}"] * (first > 1)
    if top < 0 or len(rows[top].cells) < len(rows[first].cells):
        if _counts(rows[first].cells):
            notes.append(f"line {rows[first].line} is read as ids; delete it if it is a header")
        return [], rows[first:], notes
    header = rows[top].cells
    notes = [f"the header is line {rows[top].line}"] * (top > 0)
    return header, [row for row in rows[top:] if row.cells != header], notes


def _counts(cells: Sequence[str]) -> bool:
    return all(cell == str(at) for at, cell in enumerate(cells))


def _holds_ids(cell: str) -> bool:
    return bool(cell and (is_number(cell) or _LIST.fullmatch(cell)))


def _entries(rows: list[Row], columns: Collection[int]) -> tuple[Ints, Ints, Ints, bool]:
    """Every id, its row and its column; and whether the cells are lists."""

    def cells(row: Row) -> Iterator[tuple[int, str]]:
        return ((at, text) for at, text in enumerate(row.cells) if text and at in columns)

    # "1 234" is one id, unless other cells show that they are all lists.
    texts = (text for row in rows for _, text in cells(row) if not text.isdecimal())
    are_lists = any(_LIST.fullmatch(text) and not is_number(text) for text in texts)
    found = array("q")
    for number, row in enumerate(rows):
        for at, text in cells(row):
            if are_lists and _LIST.fullmatch(text):
                for each in re.findall("-?[0-9]+", text):
                    found.extend((int(each), number, at))
            else:
                found.extend((row.integer(at, least=-(2**63), most=2**63 - 1), number, at))
    ids, lines, places = np.array(found, np.int64).reshape(-1, 3).T
    return ids, lines, places, are_lists


def _columns(
    path: str, key: str, header: Sequence[str], rows: list[Row]
) -> tuple[Collection[int], int | None]:
    """The columns of ids, and the one that names each line's bag."""
    width = max(len(row.cells) for row in rows)
    if not header or (width == 1 and not key):
        if key.isdecimal() and len(key) < 9 and 1 <= int(key) <= width:
            return [int(key) - 1], None
        if key and key != "all":
            raise Error(f"{path} has no header; pick a column by its number, from 1 to {width}")
        return range(width), None
    if wide := next((row for row in rows if len(row.cells) > len(header)), None):
        raise wide.error("it has more cells than the header; quote a cell that is a list")
    bag = next((header.index(name) for name in _named(_BAGS, header)), None)
    # pandas' index has no name.
    others = [at for at, name in enumerate(header) if name and not _named(_WEIGHTS, [name])]
    others = [at for at in others if at != bag]
    if chosen := [
        at for at, name in enumerate(header) if key and plain_name(name) == plain_name(key)
    ]:
        return chosen[:1], None if bag in chosen else bag
    if not key:  # columns of words do not compete with one that is named for ids
        numeric = [at for at in others if any(_holds_ids(row.text(at)) for row in rows[:1000])]
        others = numeric if len(numeric) == 1 and _named(_IDS, [header[numeric[0]]]) else others
    stems = {plain_name(header[at]).rstrip("0123456789") for at in others}
    is_one_table = len(stems) == 1 and (stems == {""} or _named(_IDS, stems))
    if others and (key == "all" or (not key and (len(others) == 1 or is_one_table))):
        return set(others), bag
    raise Error(
        f"{path}: end its name with :COLUMN to pick the ids, or with :all for a bag on each line; "
        f"{suggest(key, [ascii(name[:40])[1:-1] for name in header if name])}"
    )
