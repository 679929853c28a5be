"""Embedding bags and their updates as functions, with the bits that the machine gives."""

from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore.graph_op import layout_of, trace_lookup, trace_update
from tpusim.sparsecore.job import INITIAL_ACCUMULATOR, Job, Lookup, Options, Update
from tpusim.trace import hlo
from tpusim.trace.tracer import Array


def lookup(
    table: Any, ids: Any, offsets: Any, weights: Any = None, combiner: str = "sum", **options: Any
) -> Any:
    """Row `i` combines the table's rows `ids[offsets[i]:offsets[i + 1]]`, in f32.

    `options` are the fields of `Options`. In a program it is an op of the graph, which runs on the
    SparseCores; or on the TensorCores, if the chip has none or `sparse_cores` is 0.
    """
    operands = [table, ids, offsets, *_given(weights)]
    if _are_traced(operands):
        return trace_lookup(operands, combiner, layout_of(options))
    return _values([Lookup(table, ids, offsets, weights, combiner)], options)[0]


def sgd(
    table: Any,
    ids: Any,
    offsets: Any,
    gradients: Any,
    weights: Any = None,
    combiner: str = "sum",
    *,
    learning_rate: Any = 0.01,
    **options: Any,
) -> Any:
    """The table after one step of SGD. `gradients` are those of the lookup's output.

    In a program it is an op of the graph, as `lookup` is, and the learning rate may be traced.
    """
    operands = [table, ids, offsets, gradients, learning_rate, *_given(weights)]
    if _are_traced(operands):
        return trace_update(ops.Sgd, operands, combiner, layout_of(options))[0]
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
    learning_rate: Any = 0.01,
    accumulator: Any = None,
    **options: Any,
) -> tuple[Any, Any]:
    """The table and the accumulator after one step of Adagrad. It can be traced, as `sgd` can."""
    operands = [table, ids, offsets, gradients, learning_rate, accumulator, *_given(weights)]
    if _are_traced(operands):
        if accumulator is None:
            operands[5] = hlo.broadcast_in_dim(INITIAL_ACCUMULATOR, np.shape(table), ())
        table, accumulator = trace_update(ops.Adagrad, operands, combiner, layout_of(options))
        return table, accumulator
    bags = Lookup(table, ids, offsets, weights, combiner)
    update = Update(bags, gradients, "adagrad", learning_rate, accumulator)
    new_table, new_accumulator = _values([update], options)
    return new_table, new_accumulator


def _given(weights: object) -> list[object]:
    return [] if weights is None else [weights]


def _are_traced(operands: list[Any]) -> bool:
    return any(isinstance(x, Array) for x in operands)


def _values(work: list[Lookup] | list[Update], options: dict[str, Any]) -> tuple[HostArray, ...]:
    from tpusim.sparsecore.fast_values import compute  # imports Numba

    job = Job(work, layout_of(options) or Options())
    if not job.has_values:
        raise Error("a shape has no values; pass real arrays, or time a Job with sparsecore.run")
    return compute(job)
