"""A topology file: a row for each convolution or GEMM. Whatever is skipped gets a note.

SCALE-Sim never reads a header, so real ones are misspelt and even name a column twice. Columns go
by position, unless the header names every one of them in another order.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.importers.scalesim.layer_shapes import ConvAxis, Layer
from tpusim.io.numerals import is_number
from tpusim.io.tables import Row, read_rows

MAX_BYTES = 4 << 20
MAX_SIZE = 2**31 - 1

GEMM = ("M", "N", "K")
CONV = ("height", "width", "filter height", "filter width", "channels", "filters", "stride")
NAME, STRIDE_ACROSS = "name", "stride width"

_IMAGE, _FILTER, _COUNT = "(ifmap|input|image)?", "(filter|kernel|f|k)", "(num|numberof|noof)?"
_SPELLINGS = {
    NAME: "l|layers?|(layer)?name",
    **{size: size.lower() for size in GEMM},
    "height": f"{_IMAGE}h(eight)?",
    "width": f"{_IMAGE}w(idth)?",
    "filter height": f"{_FILTER}h(eight)?",
    "filter width": f"{_FILTER}w(idth)?",
    "channels": f"{_COUNT}(in|input)?channels?",
    "filters": f"{_COUNT}filters?|out(put)?channels?",
    "stride": "strides?(h|height)?",
    STRIDE_ACROSS: "strides?w(idth)?",
}
_PATTERN = re.compile("|".join(f"(?:{spelling})" for spelling in _SPELLINGS.values()))
_FORMS = f"name, {', '.join(CONV)}; or name, {', '.join(GEMM)}"
_MAX_LISTED = 8
_COMMENT = re.compile(r"([\d.:]*)\s*#(?![A-Z/0#]{3,}[!?]?$)")  # but not a spreadsheet's #REF!


class Columns(NamedTuple):
    sizes: tuple[str, ...]  # GEMM or CONV
    positions: dict[str, int]
    header: Sequence[str] = ()

    @property
    def reordered(self) -> bool:
        return [self.positions[size] for size in self.sizes] != [*range(1, len(self.sizes) + 1)]

    def title(self, position: int) -> str:
        return self.header[position] if position < len(self.header) else ""


class Topology(NamedTuple):
    layers: list[Layer]
    notes: list[str]


def read_topology(path: str | Path) -> Topology:
    layers: list[Layer] = []
    notes: list[str] = []
    titles: list[str] = []
    unused: dict[str, None] = {}
    columns = None
    for written in read_rows(path, max_bytes=MAX_BYTES):
        row = _without_comment(written)
        if header := _as_header(written):
            columns = header
            if header.reordered:
                notes.append(
                    f"The columns follow the header on line {row.line}. SCALE-Sim would read "
                    f"them by position, as name, {', '.join(header.sizes)}."
                )
        elif _is_title(row, columns):
            titles.append(str(row.line))
        else:
            if columns is None:
                columns = _from_first_layer(row)
                if not titles:
                    notes.append(
                        f"There is no header, so line {row.line} is a layer. "
                        "SCALE-Sim skips a file's first line."
                    )
            layers.append(_layer(row, columns))
            unused |= dict.fromkeys(_unused(row, columns, layers[-1]))
    if not layers:
        raise Error(f"{path} has no layers; give each a row of {_FORMS}")
    if titles:
        notes.append(f"Lines skipped as titles: {_listed(titles)}.")
    if unused:
        notes.append(f"Columns ignored: {_listed(list(unused))}.")
    return Topology(layers, notes)


def _by_position(sizes: tuple[str, ...], header: Sequence[str] = ()) -> Columns:
    return Columns(sizes, {field: at for at, field in enumerate((NAME, *sizes))}, header)


def _as_header(row: Row) -> Columns | None:
    """The columns that a row names, if it is a header."""
    fields = [_field(cell) for cell in row.cells]
    sizes = max(CONV, GEMM, key=lambda sizes: len({*sizes} & {*fields}))
    if len({*sizes} & {*fields}) < len(GEMM) or any(map(str.isdigit, row.cells[1 : len(GEMM) + 1])):
        return None
    if all(fields.count(size) == 1 for size in sizes):
        known = (NAME, *sizes, *[STRIDE_ACROSS] * (sizes is CONV))
        positions = {field: fields.index(field) for field in known if field in fields}
        if fields[0] is None:
            positions.setdefault(NAME, 0)
        return Columns(sizes, positions, row.cells)
    columns = _by_position(sizes, row.cells)
    in_place = {
        field for at, field in enumerate(fields) if columns.positions.get(field or "") == at
    }
    for at, field in enumerate(fields):
        if field in sizes and field not in in_place:
            raise row.error(
                f"column {at + 1} is {row.cells[at]!r}, which SCALE-Sim has elsewhere; "
                f"give the columns as {', '.join(columns.positions)}"
            )
    return columns


def _field(cell: str) -> str | None:
    plain = re.sub(r"\([^()]*\)|[\W_]", "", cell[:100]).casefold()
    if not _PATTERN.fullmatch(plain):  # as with nearly every cell
        return None
    return next(field for field, pattern in _SPELLINGS.items() if re.fullmatch(pattern, plain))


def _without_comment(row: Row) -> Row:
    for at, cell in enumerate(row.cells[1:], 1):
        if comment := _COMMENT.match(cell):
            return replace(row, cells=[*row.cells[:at], comment[1]])
    return row


def _is_title(row: Row, columns: Columns | None) -> bool:
    """A name alone, or words above the table. Sizes with the wrong separator are no title."""
    words = re.split(r"[\s,;|]+", " ".join(row.cells))
    return (columns is None or not any(row.cells[1:])) and sum(map(is_number, words)) < len(GEMM)


def _from_first_layer(row: Row) -> Columns:
    count = next((n for n, cell in enumerate(row.cells[1:]) if not is_number(cell)), None)
    count = len(row.cells) - 1 if count is None else count
    if count != len(GEMM) and count < len(CONV):
        raise row.error(f"this is neither a convolution nor a GEMM; write {_FORMS}")
    return _by_position(GEMM if count == len(GEMM) else CONV)


def _layer(row: Row, columns: Columns) -> Layer:
    def size(field: str, default: int | None = None) -> int:
        at = columns.positions.get(field, len(row.cells))
        return row.integer(at, default=default, least=1, most=MAX_SIZE, name=field)

    name = row.text(columns.positions.get(NAME, len(row.cells))) or f"line {row.line}"
    if name.casefold() in ("total", "totals"):
        raise row.error("this looks like a row of totals; remove it, or rename the layer")
    if columns.sizes is GEMM:
        m, n, k = map(size, GEMM)
        return Layer(name, row.line, "gemm", ConvAxis(m, 1), ConvAxis(1, 1), k, n)
    height, width, filter_height, filter_width, channels, filters, stride = map(size, CONV)
    if filter_height > height or filter_width > width:
        raise row.error(
            f"a filter of {filter_height}x{filter_width} does not fit an input of "
            f"{height}x{width}; add any padding to the input's size"
        )
    down = ConvAxis(height, filter_height, stride)
    across = ConvAxis(width, filter_width, size(STRIDE_ACROSS, stride))
    kind = "depthwise" if "DP" in name else "conv"
    return Layer(name, row.line, kind, down, across, channels, filters)


def _unused(row: Row, columns: Columns, layer: Layer) -> Iterable[str]:
    """The names of the other cells that hold something."""
    used = columns.positions.values()
    for at, cell in enumerate(row.cells):
        if at in used or not cell:
            continue
        title = columns.title(at)
        # It may be a second stride, or a sign that a stray separator has moved the sizes.
        follows_sizes = not title and at == max(used) + 1 and is_number(cell)
        if follows_sizes and (layer.kind == "gemm" or cell != str(layer.down.stride)):
            example = "" if layer.kind == "gemm" else f", as {STRIDE_ACROSS!r} if it is that"
            raise row.error(
                f"{cell} is one number too many; remove it, or name it in the header{example}", at
            )
        is_sparsity = re.fullmatch(r"\d+:\d+", cell)
        yield "sparsity (every layer runs dense)" if is_sparsity else title or f"column {at + 1}"


def _listed(items: list[str]) -> str:
    more = len(items) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + f" and {more:,} more" * (more > 0)
