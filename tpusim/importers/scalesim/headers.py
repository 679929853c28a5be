"""Which column of a topology holds what.

SCALE-Sim never reads a header, so real ones are misspelt and even name a column twice. Columns go
by position, unless the header names every one of them in another order.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tpusim.io.tables import Row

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


class Columns(NamedTuple):
    sizes: tuple[str, ...]  # GEMM or CONV
    positions: dict[str, int]
    header: Sequence[str] = ()

    @property
    def reordered(self) -> bool:
        return [self.positions[size] for size in self.sizes] != [*range(1, len(self.sizes) + 1)]

    def title(self, position: int) -> str:
        return self.header[position] if position < len(self.header) else ""


def by_position(sizes: tuple[str, ...], header: Sequence[str] = ()) -> Columns:
    return Columns(sizes, {field: at for at, field in enumerate((NAME, *sizes))}, header)


def as_header(row: Row) -> Columns | None:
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
    columns = by_position(sizes, row.cells)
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
