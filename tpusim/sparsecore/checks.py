"""The arrays of a lookup as the machine takes them, or an error that says what is wrong."""

import operator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpusim.errors import Error, suggest
from tpusim.ir.ops.embeddings import TABLE_FORMATS
from tpusim.ir.types import Shape
from tpusim.numerics.casts import admit
from tpusim.numerics.formats import HostArray, format_of
from tpusim.numerics.integers import is_integer

MAX_ROWS = 1 << 40
MAX_WIDTH = 1 << 16
MAX_IDS = 1 << 24  # in a job, and as many bags
_MOST = float(np.finfo(np.float32).max)  # that a learning rate may be

Operand = HostArray | Shape


def checked_table(table: ArrayLike | Shape) -> Operand:
    found = table if isinstance(table, Shape) else admit(table)
    if found.ndim != 2 or 0 in found.shape:
        raise Error(f"the table has shape {found.shape}; it must be [rows, width], neither empty")
    if format_of(found.dtype) not in TABLE_FORMATS:
        raise Error(f"the table is {format_of(found.dtype)}; cast it to f32 or bf16")
    if found.shape[0] > MAX_ROWS or found.shape[1] > MAX_WIDTH:
        raise Error(
            f"the table has shape {found.shape}; split it into tables of at most "
            f"{MAX_ROWS:,} rows of {MAX_WIDTH:,}"
        )
    return found


def checked_bags(
    ids: ArrayLike, offsets: ArrayLike, rows: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    found = _integers(ids, "ids")
    edges = _checked_offsets(offsets, len(found))
    if found.size and not 0 <= int(found.min()) <= int(found.max()) < rows:
        bad = np.flatnonzero((found < 0) | (found >= rows))
        others = f" ({len(bad):,} ids are outside it)" if len(bad) > 1 else ""
        bag = np.searchsorted(edges, bad[0], "right") - 1
        raise Error(
            f"ids[{bad[0]}] is {found[bad[0]]}, in bag {bag}, and the table has {rows:,} rows; "
            f"keep ids in the range 0 to {rows - 1}{others}"
        )
    return found.astype(np.int64), edges


def _checked_offsets(offsets: ArrayLike, ids: int) -> NDArray[np.int64]:
    found = _integers(offsets, "offsets")
    rule = "bag i is ids[offsets[i]:offsets[i + 1]]"
    if not found.size or found[0] != 0:
        start = f"starts at {found[0]}" if found.size else "is empty"
        raise Error(f"offsets {start}; {rule}, so it must start at 0")
    if (decreases := np.flatnonzero(found[1:] < found[:-1])).size:
        at = decreases[0] + 1
        raise Error(
            f"offsets[{at}] is {found[at]}, after {found[at - 1]}; {rule}, so it must never fall"
        )
    if found[-1] != ids:
        raise Error(
            f"offsets ends at {found[-1]}, and there are {ids} ids; {rule}, so it must end at {ids}"
        )
    return found.astype(np.int64)


def checked_floats(
    values: ArrayLike | Shape, name: str, shape: tuple[int, ...], why: str
) -> Operand:
    """`values` in f32. `why` says where their shape comes from."""
    found = values if isinstance(values, Shape) else admit(values)
    if found.shape != shape:
        raise Error(f"{name} has shape {found.shape}; it must be {shape}, {why}")
    return found if isinstance(found, Shape) else found.astype(np.float32, copy=False)


def checked_rate(rate: object) -> float:
    number = rate[()] if isinstance(rate, np.ndarray) else rate
    if isinstance(number, int | float | np.integer | np.floating) and -_MOST <= number <= _MOST:
        return float(number)
    raise Error(f"learning_rate is {rate!r}; it must be a finite number")


def checked_word(word: object, name: str, choices: tuple[str, ...]) -> str:
    lowered = word.strip().lower() if isinstance(word, str) else ""
    if lowered not in choices:
        raise Error(f"unknown {name} {word!r}; {suggest(lowered, choices)}")
    return lowered


def checked_count(count: object, name: str, least: int) -> int:
    if not is_integer(count) or count < least:
        raise Error(f"{name} is {count!r}; it must be a whole number, {least} or more")
    return operator.index(count)


def _integers(values: ArrayLike | Shape, name: str) -> NDArray[np.integer]:
    if isinstance(values, Shape):
        raise Error(f"{name} is only a shape, and the timing depends on it; pass a real array")
    try:
        found = np.asarray(values)
    except (TypeError, ValueError):
        raise Error(f"{name} is not an array; pass one flat array of integers") from None
    if found.ndim != 1:
        raise Error(
            f"{name} has shape {found.shape}; pass a flat array, with offsets to mark the bags"
        )
    if found.size and found.dtype.kind not in "iu":
        raise Error(f"{name} is {found.dtype.name}; convert it to integers of at most 64 bits")
    if found.size > MAX_IDS + (name == "offsets"):
        raise Error(f"there are {found.size:,} {name}; split the batch at {MAX_IDS:,}")
    return found
