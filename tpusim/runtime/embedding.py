"""What a batch of ids costs on the SparseCores, from the ids alone."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, DTypeLike

from tpusim import chips, sparsecore
from tpusim.chips import ChipLike
from tpusim.errors import Error
from tpusim.io.ids import Bags, array_bags, read_ids
from tpusim.io.inputs import naming_file
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F32, format_of
from tpusim.numerics.integers import is_integer
from tpusim.report.embedding import embedding_report
from tpusim.sparsecore import Job, Lookup, Options, Record, Update
from tpusim.sparsecore.checks import MAX_IDS, MAX_ROWS, checked_count, checked_word
from tpusim.sparsecore.job import OPTIMIZERS, SHARDINGS
from tpusim.sparsecore.random_ids import zipf_ids
from tpusim.sparsecore.tasks import GRANULE_BYTES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IdSource = ArrayLike | os.PathLike[str] | Lookup

WIDTH = 128
DRAWN_ROWS, DRAWN_BAGS, DRAWN_BAG_SIZE = 1_000_000, 4096, 32

_DISTRIBUTION = re.compile(r"uniform|zipf(?:[:=](.*))?", re.IGNORECASE)


class Table(NamedTuple):
    name: str
    lookup: Lookup
    note: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Embedding:
    """A costed job. It prints as a report."""

    job: Job
    record: Record
    # With `compare`: by the option changed, the job's record, or why the job is refused.
    alternatives: dict[str, Record | str]
    _chip: chips.Chip
    _tables: Sequence[Table]

    def to_dict(self) -> dict[str, Any]:
        alternatives = [_describe_change(*item) for item in self.alternatives.items()]
        return self.record.to_dict() | {
            "accuracy": _accuracy(self._chip),
            "hbm_bytes": self._chip.hbm_bytes,
            "update": next((update.optimizer for update in self.job.updates), None),
            "options": asdict(self.job.options),
            "tables": [_describe(table) for table in self._tables],
            "alternatives": alternatives,
        }

    def plot(self) -> "Figure":
        """The load on each core, tile and channel, a timeline, and where the cycles went."""
        from tpusim.report.embedding_plots import plot_embedding  # matplotlib is slow to import

        return plot_embedding(self.to_dict(), self.record.intervals(4000))

    def __repr__(self) -> str:
        return embedding_report(self.to_dict())


def embed(
    *ids: IdSource,
    chip: ChipLike = "v5p",
    rows: int | Sequence[int] | None = None,
    width: int | Sequence[int] = WIDTH,
    dtype: DTypeLike = "f32",
    bag_size: int | None = None,
    padding: int | None = None,
    bags: int | None = None,
    stride: int | None = None,
    seed: int = 0,
    update: str | None = None,
    compare: bool = False,
    engine: str = "fast",
    **options: object,
) -> Embedding:
    """Time a lookup in one table for each of `ids`, or with `update` its backward pass.

    Each is a file, `"uniform"`, `"zipf:1.1"`, an array, or a `Lookup` that gives its own table.
    `options` are the fields of `sparsecore.Options`. docs/sparsecore.md explains the rest.
    """
    machine, layout = chips.chip(chip), Options.of(options)
    optimizer = None if update is None else checked_word(update, "update", OPTIMIZERS)
    if not ids:
        raise Error("there are no ids; give a .npy, .npz or CSV file, or uniform, or zipf:1.1")
    if padding is not None and not is_integer(padding):
        raise Error(f"padding is {padding!r}; it must be the whole number that fills short bags")
    bag_size, bags, stride = map(_count, (bag_size, bags, stride), ("bag_size", "bags", "stride"))
    if (bags or stride) and not any(map(_distribution, ids)):
        raise Error("bags and stride are for drawn ids; leave them out, or use uniform or zipf")
    if padding is not None and all(map(_distribution, ids)):
        raise Error("padding is for ids that are given, and these are drawn; leave it out")
    rng, tables = np.random.default_rng(checked_count(seed, "seed", 0)), []
    sizes = zip(_for_each(rows, "rows", len(ids)), _for_each(width, "width", len(ids)), strict=True)
    for number, (source, (height, breadth)) in enumerate(zip(ids, sizes, strict=True)):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"table {number}"
        if isinstance(source, Lookup):
            shape = Shape(source.table.shape, source.table.dtype)
            tables.append(Table(name, replace(source, table=shape)))
            continue
        if match := _distribution(source):
            height, counts = height or DRAWN_ROWS, (bags or DRAWN_BAGS, bag_size or DRAWN_BAG_SIZE)
            found = _drawn(_exponent(match), height, *counts, stride or 1, rng)
        else:
            found = _given(source, name).within(height, padding, bag_size)
        shape = Shape((height or int(found.ids.max(initial=0)) + 1, breadth or WIDTH), dtype)
        weights = Shape(found.ids.shape, F32) if found.weighted and found.ids.size else None
        lookup = Lookup(shape, found.ids, np.asarray(found.offsets), weights)
        tables.append(Table(name, lookup, found.note))
        Job([table.lookup for table in tables])  # refuses too many ids before more are read

    job = _job([table.lookup for table in tables], optimizer, layout)
    record = sparsecore.run(job, machine, engine).record
    alternatives = dict(_alternatives(job, machine) if compare else ())
    return Embedding(job, record, alternatives, machine, tables)


def _job(lookups: list[Lookup], optimizer: str | None, options: Options) -> Job:
    if optimizer is None:
        return Job(lookups, options)
    return Job([Update(x, Shape(x.output_shape, F32), optimizer) for x in lookups], options)


def _count(count: int | None, name: str) -> int | None:
    if count is not None and checked_count(count, name, 1) > MAX_ROWS:
        raise Error(f"{name} is too large; give at most {MAX_ROWS:,}")
    return None if count is None else int(count)


def _for_each(given: int | Sequence[int] | None, name: str, tables: int) -> list[int | None]:
    counts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if len(counts) not in (1, tables):
        raise Error(f"{name} is given {len(counts)} times; give it once, or once for each table")
    return [_count(count, name) for count in counts] * (tables // len(counts))


def _distribution(source: IdSource) -> re.Match[str] | None:
    return _DISTRIBUTION.fullmatch(source) if isinstance(source, str) else None


def _exponent(distribution: re.Match[str]) -> float:
    name, number = distribution[0], distribution[1]
    try:
        return 0 if name.lower() == "uniform" else float(number or 1)
    except ValueError:
        raise Error(f"{name!r} has no exponent that is a number; write zipf:1.1") from None


def _drawn(exponent: float, rows: int, bags: int, size: int, stride: int, rng: Generator) -> Bags:
    if bags * size > MAX_IDS:
        raise Error(f"{bags:,} bags of {size:,} are too many ids; draw at most {MAX_IDS:,}")
    ids = zipf_ids(bags * size, -(-rows // stride), exponent, rng) * stride
    return Bags(ids, np.arange(0, len(ids) + 1, size), str)


def _given(source: IdSource, name: str) -> Bags:
    if isinstance(source, str | os.PathLike):
        return read_ids(name)
    with naming_file(name):
        try:
            array = np.asarray(source)
        except (TypeError, ValueError):
            raise Error("it is not an array; for ragged bags, pass a sparsecore.Lookup") from None
        return array_bags(array, f"{name}, ids")


def _alternatives(job: Job, chip: chips.Chip) -> Iterator[tuple[str, Record | str]]:
    """The job with one option changed at a time."""
    options = job.options
    changes: list[dict[str, Any]] = [
        {"sharding": name} for name in SHARDINGS if not (job.updates and name == "replicated")
    ]
    if not job.updates:
        widest = max(x.table.shape[1] * x.table.dtype.itemsize for x in job.lookups) + GRANULE_BYTES
        fit = chip.spmem_bytes * chip.sparse_tiles // 2 // widest  # in half of SPMEM
        changes += [{"hot_rows": 0}, {"hot_rows": 1 << fit.bit_length() >> 1}]
        changes += [{"deduplicate": not options.deduplicate}] * (options.sharding != "replicated")
    for change in changes:
        ((name, value),) = change.items()
        if value == getattr(options, name):
            continue
        try:
            outcome = sparsecore.run(Job(job.work, replace(options, **change)), chip)
            yield f"{name}={value}", outcome.record
        except Error as error:
            yield f"{name}={value}", str(error)


def _describe_change(change: str, found: Record | str) -> dict[str, object]:
    if isinstance(found, str):
        return {"change": change, "refused": found}
    return {"change": change} | {key: getattr(found, key) for key in ("cycles", "seconds", "bound")}


def _describe(table: Table) -> dict[str, object]:
    lookup = table.lookup
    return {
        "name": table.name,
        "rows": lookup.table.shape[0],
        "width": lookup.table.shape[1],
        "dtype": format_of(lookup.table.dtype).name,
        "bags": lookup.output_shape[0],
        "ids": len(lookup.ids),
        "stride": int(np.gcd.reduce(np.diff(lookup.ids))),  # 0 if they are all the same
        "note": table.note,
    }


def _accuracy(chip: chips.Chip) -> str:
    is_edited = any(source.basis == "user" for source in chip.sources.values())
    check = "not checked against silicon"
    if chip.sources["sparse_requests"].basis == "fitted" and not is_edited:
        check = "fitted to one measured gather, and checked on no other"
    return f"{chip.name}'s SparseCores are {check}"
