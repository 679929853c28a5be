"""Embedding bags and their updates on plain arrays, with the bits that the machine gives."""

from typing import Any

from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.sparsecore.job import Job, Lookup, Options, Update


def lookup(
    table: Any, ids: Any, offsets: Any, weights: Any = None, combiner: str = "sum", **options: Any
) -> NDArray[Any]:
    """Row `i` combines the table's rows `ids[offsets[i]:offsets[i + 1]]`, in f32.

    `options` are the fields of `Options`.
    """
    return _values(Lookup(table, ids, offsets, weights, combiner), options)[0]


def sgd(
    table: Any,
    ids: Any,
    offsets: Any,
    gradients: Any,
    weights: Any = None,
    combiner: str = "sum",
    *,
    learning_rate: float = 0.01,
    **options: Any,
) -> NDArray[Any]:
    """A new table, one step of SGD on. `gradients` are those of the lookup's output."""
    bags = Lookup(table, ids, offsets, weights, combiner)
    return _values(Update(bags, gradients, "sgd", learning_rate), options)[0]


def adagrad(
    table: Any,
    ids: Any,
    offsets: Any,
    gradients: Any,
    weights: Any = None,
    combiner: str = "sum",
    *,
    learning_rate: float = 0.01,
    accumulator: Any = None,
    **options: Any,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A new table and a new accumulator, one step of Adagrad on."""
    bags = Lookup(table, ids, offsets, weights, combiner)
    update = Update(bags, gradients, "adagrad", learning_rate, accumulator)
    new_table, new_accumulator = _values(update, options)
    return new_table, new_accumulator


def _values(work: Any, options: dict[str, Any]) -> tuple[NDArray[Any], ...]:
    from tpusim.sparsecore.values import compute  # imports Numba

    job = Job([work], Options.of(options))
    if not job.has_values:
        raise Error("a shape has no values; pass real arrays, or time a Job with sparsecore.run")
    return compute(job)
