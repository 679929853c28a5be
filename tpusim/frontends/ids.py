"""The ids of one table, in bags, from a .npy or .npz file or from delimited text."""

import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error, suggest
from tpusim.frontends import npy
from tpusim.frontends.inputs import _naming
from tpusim.frontends.numerals import is_number
from tpusim.frontends.stored import Stored
from tpusim.frontends.tables import Row, _plain, read_rows, read_text
from tpusim.sparsecore.checks import MOST_IDS, MOST_ROWS

MOST_TEXT_BYTES, MOST_LINES = 32 << 20, 1 << 22

# The names of keys and columns, in their letters and digits alone.
_IDS = re.compile(r"(item|token|input|embedding|feature)?(ids?|indices)|items?|tokens?|values")
_BAGS = re.compile(r"(bag|sample|example)s?(ids?|index)?")
_WEIGHTS = re.compile(r"(persample)?weights?")
_OFFSETS = re.compile(r"offsets?|indptr|rowsplits")
_LENGTHS = re.compile(r"(row|bag)?(lengths?|sizes?)")
_LIST = re.compile(r"[\[({]?\s*(-?[0-9]+(\s*[,;|]\s*|\s+|(?=[\])}]?$)))*[\])}]?")


@dataclass(frozen=True, eq=False)
class Bags:
    ids: NDArray[Any]  # whole numbers, not yet checked against a table
    offsets: NDArray[Any] | None  # None for a flat list
    place: Callable[[int], str]  # where the user will find an id
    weighted: bool = False
    note: str = ""  # how a doubt was settled

    def within(self, rows: int | None, padding: int | None, bag_size: int | None) -> "Bags":
        """Without the padding, and with every id in the table. A flat list is cut into bags."""
        ids, offsets, rows = self.ids, self.offsets, rows or MOST_ROWS
        if offsets is None or (bag_size and len(offsets) == 2):
            offsets = np.append(np.arange(0, len(ids), bag_size or 1), len(ids))
        elif bag_size and (np.diff(offsets) != bag_size).any():
            raise Error(f"{self.place(0)}: these ids are in bags already; leave out the bag size")
        is_id = np.ones(len(ids), bool) if padding is None else ids != padding
        if (bad := np.flatnonzero(is_id & ((ids < 0) | (ids >= rows)))).size:
            value = int(ids[bad[0]])
            if value < 0:
                fix = f"is negative; correct it or, if it fills short bags, set padding to {value}"
            elif value >= MOST_ROWS:
                fix = f"is past the limit of {MOST_ROWS:,} rows; take the ids modulo a table's rows"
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
    with _naming(spec):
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


def array_bags(array: NDArray[Any], name: str) -> Bags:
    """A flat list, or a bag in each row. Errors leave it to the caller to name the array."""
    if array.ndim not in (1, 2) or not 0 < array.size <= MOST_IDS:
        raise Error(f"its shape is {array.shape}; give 1 to {MOST_IDS:,} ids, flat or a bag a row")
    is_flat = array.ndim == 1 or array.shape[1] == 1
    offsets = None if is_flat else np.arange(0, array.size + 1, array.shape[1])
    return Bags(_whole(array), offsets, lambda at: f"{name}{_index(at, array)}")


def _index(at: int, array: NDArray[Any]) -> str:
    return str([int(each) for each in np.unravel_index(at, array.shape)])


def _whole(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "iu":
        return array.ravel()
    if array.dtype not in (np.float32, np.float64):
        raise Error(f"it holds {array.dtype.name} values; save ids as integers")
    # Past this size a float may be another id, rounded.
    is_exact = (abs(array) < 2.0 ** (np.finfo(array.dtype).nmant + 1)) & (array == np.rint(array))
    if not is_exact.all():
        at = int(is_exact.argmin())
        raise Error(f"{_index(at, array)} is {array.flat[at]}, no exact id; save ids as integers")
    return array.astype(np.int64).ravel()


def _read(stored: Stored) -> NDArray[Any]:
    if stored.nbytes > (MOST_IDS + 1) * stored.dtype.itemsize:
        raise Error(f"its shape is {stored.shape}; give one batch, of at most {MOST_IDS:,} ids")
    return stored.read()


def _named(pattern: re.Pattern[str], names: Collection[str]) -> list[str]:
    return [name for name in names if pattern.fullmatch(_plain(name))]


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
    text = read_text(path, MOST_TEXT_BYTES)
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise Error(f"{path} has over {MOST_LINES:,} lines; shorten it, or save it with np.save")
    header, rows = _header_and_rows(read_rows(path, most_bytes=MOST_TEXT_BYTES))
    if not rows:
        raise Error(f"{path} holds no ids; give whole numbers, with a bag on each line")
    columns, bag_column = _columns(path, key, header, rows)

    def cells(row: Row) -> Iterator[tuple[int, str]]:
        return ((at, row.cells[at]) for at in columns if at < len(row.cells) and row.cells[at])

    # "1 234" is one id, unless other cells show that the cells are lists.
    texts = (text for row in rows for _, text in cells(row))
    are_lists = any(not t.isdecimal() and _LIST.fullmatch(t) and not is_number(t) for t in texts)
    found: list[tuple[int, int, int]] = []  # an id, its row and its column
    for number, row in enumerate(rows):
        for at, text in cells(row):
            is_list = are_lists and _LIST.fullmatch(text) and not re.search("[0-9]{19}", text)
            ids = re.findall("-?[0-9]+", text) if is_list else [_integer(row, at)]
            found += [(int(each), number, at) for each in ids]
    flat, lines, places = np.array(found, np.int64).reshape(-1, 3).T
    bag = np.arange(len(rows))
    if bag_column is not None:
        labels: dict[str, int] = {}
        bag = np.array([labels.setdefault(row.text(bag_column), len(labels)) for row in rows])
    order, sizes = (
        np.argsort(bag[lines], kind="stable"),
        np.bincount(bag[lines], None, bag.max() + 1),
    )

    def place(at: int) -> str:
        entry = order[at] if len(order) else None
        return (
            path
            if entry is None
            else f"{path}, line {rows[lines[entry]].line}, column {places[entry] + 1}"
        )

    is_flat = bag_column is None and not are_lists and (sizes == 1).all()
    counts_up = not header and list(rows[0].cells) == list(map(str, range(len(rows[0].cells))))
    note = f"line {rows[0].line} is read as ids; delete it if it is a header" * counts_up
    offsets = None if is_flat else np.append(0, np.cumsum(sizes))
    return Bags(flat[order], offsets, place, bool(_named(_WEIGHTS, header)), note)


def _integer(row: Row, column: int) -> int:
    return row.integer(column, least=-(2**63), most=2**63 - 1)


def _header_and_rows(rows: list[Row]) -> tuple[Sequence[str], list[Row]]:
    """The header is the line above the first that holds a number, if it is wide enough."""

    def is_data(row: Row) -> bool:
        numbered = ["", *map(str, range(len(row.cells) - 1))]  # as pandas heads an array
        filled = filter(None, row.cells)
        return row.cells != numbered and any(is_number(c) or _LIST.fullmatch(c) for c in filled)

    first = next((at for at, row in enumerate(rows) if is_data(row)), len(rows))
    header = rows[first - 1].cells if first else []
    rows = [row for row in rows[first:] if row.cells != header]
    return header if all(len(row.cells) <= len(header) for row in rows[:1]) else [], rows


def _columns(
    path: str, key: str, header: Sequence[str], rows: list[Row]
) -> tuple[Sequence[int], int | None]:
    """The columns of ids, and the one that names each line's bag."""
    width = max(len(row.cells) for row in rows)
    if not header or (width == 1 and not key):
        if key.isdecimal() and len(key) < 9 and 1 <= int(key) <= width:
            return [int(key) - 1], None
        if key and key != "all":
            raise Error(f"{path} has no header; pick a column by its number, from 1 to {width}")
        return range(width), None
    if wide := next((row for row in rows if len(row.cells) > len(header)), None):
        raise wide.error(f"the header has only {len(header)} cells; quote a cell that is a list")
    bag = next((header.index(name) for name in _named(_BAGS, header)), None)
    # pandas' index has no name.
    others = [at for at, name in enumerate(header) if name and not _named(_WEIGHTS, [name])]
    others = [at for at in others if at != bag]
    if chosen := [at for at, name in enumerate(header) if key and _plain(name) == _plain(key)]:
        return chosen[:1], None if bag in chosen else bag
    stems = {_plain(header[at]).rstrip("0123456789") for at in others}
    is_one_table = len(stems) == 1 and (stems == {""} or _named(_IDS, stems))
    if others and (key == "all" or (not key and (len(others) == 1 or is_one_table))):
        return others, bag
    raise Error(
        f"{path}: end its name with :COLUMN to pick the ids, or with :all for a bag on each line; "
        f"{suggest(key, [ascii(name[:40])[1:-1] for name in header if name])}"
    )
