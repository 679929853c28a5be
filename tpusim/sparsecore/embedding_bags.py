"""Embedding bags and their updates as functions, with the bits that the machine gives."""

from typing import Any

from tpusim.errors import Error
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore.graph_op import layout_of, trace_lookup
from tpusim.sparsecore.job import Job, Lookup, Options, Update
from tpusim.trace.tracer import Array


def lookup(
    table: Any, ids: Any, offsets: Any, weights: Any = None, combiner: str = "sum", **options: Any
) -> Any:
    """Row `i` combines the table's rows `ids[offsets[i]:offsets[i + 1]]`, in f32.

    `options` are the fields of `Options`. In a program it is an op of the graph, which runs on the
    SparseCores; or on the TensorCores, if the chip has none or `sparse_cores` is 0.
    """
    operands, layout = [table, ids, offsets, *[weights] * (weights is not None)], layout_of(options)
    if any(isinstance(x, Array) for x in operands):
        return trace_lookup(operands, combiner, layout)
    return _values([Lookup(table, ids, offsets, weights, combiner)], options if layout else {})[0]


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
) -> HostArray:
    """The table after one step of SGD. `gradients` are those of the lookup's output."""
    _require_untraced(table, ids, offsets, gradients, weights)
    bags = Lookup(table, ids, offsets, weights, combiner)
    return _values([Update(bags, gradients, "sgd", learning_rate)], options)[0]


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
) -> tuple[HostArray, HostArray]:
    """The table and the accumulator after one step of Adagrad."""
    _require_untraced(table, ids, offsets, gradients, weights)
    bags = Lookup(table, ids, offsets, weights, combiner)
    update = Update(bags, gradients, "adagrad", learning_rate, accumulator)
    new_table, new_accumulator = _values([update], options)
    return new_table, new_accumulator


def _require_untraced(*operands: object) -> None:
    if any(isinstance(x, Array) for x in operands):
        raise Error("an update is not an op of the graph; time it with sparsecore.run(Job([...]))")


def _values(work: list[Lookup] | list[Update], options: dict[str, Any]) -> tuple[HostArray, ...]:
    from tpusim.sparsecore.fast_values import compute  # imports Numba

    job = Job(work, Options.of(options))
    if not job.has_values:
        raise Error("a shape has no values; pass real arrays, or time a Job with sparsecore.run")
    return compute(job)
