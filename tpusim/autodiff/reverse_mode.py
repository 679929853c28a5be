"""Splits a graph into a forward pass, which gives its checkpoints too, and a backward pass."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tpusim.autodiff.markers import Checkpoint, CustomGradient, Marker
from tpusim.autodiff.vjp_rules import VJP_RULES, Primals
from tpusim.errors import Error
from tpusim.ir import Op, Region, Value
from tpusim.ir.builder import inline, recording, sourced_from
from tpusim.trace.promotion import as_array, as_value
from tpusim.trace.tracer import Array


class Differentiated(NamedTuple):
    forward: Region  # gives the graph's result, and then its checkpoints
    backward: Region  # takes the graph's inputs, the checkpoints, and the result's cotangent
    checkpoints: list[str]  # their names


def differentiate(graph: Region, inputs: Sequence[Value]) -> Differentiated:
    """For a graph with one result. The backward pass gives the cotangents of these `inputs`.

    It computes any other value again from the checkpoints, just before its first use.
    """
    marks = [op for op in graph.ops if isinstance(op, Checkpoint)]
    (result,), saved = graph.results, [op.result for op in marks]
    with recording([x.type for x in graph.parameters], in_kernel=False) as forward:
        whole = Region(graph.parameters, graph.ops, (result, *saved))
        forward.results = inline(whole, forward.parameters, _unmarked)
    given = (*graph.parameters, *saved)
    with recording([x.type for x in (*given, result)], in_kernel=False) as backward:
        known = dict(zip(given, backward.parameters, strict=False))
        cotangents = {result: Array(backward.parameters[-1])}
        _Backward(graph, known, _depending_on(graph, inputs)).propagate(cotangents)
        backward.results = tuple(
            as_value(cotangents.get(x, 0), x.type.format, x.type.shape) for x in inputs
        )
    return Differentiated(forward, backward, [op.name for op in marks])


def _unmarked(op: Op) -> Sequence[Value] | None:
    return op.operands[:1] if isinstance(op, Marker) else None


def _depending_on(graph: Region, inputs: Sequence[Value]) -> set[Value]:
    active = set(inputs)
    for op in graph.ops:
        sources = op.operands[1 : 1 + op.inputs] if isinstance(op, CustomGradient) else op.operands
        if active.intersection(sources):
            active.update(x for x in op.results if x.type.format.is_float)
    return active


class _Backward:
    def __init__(self, graph: Region, known: dict[Value, Value], active: Collection[Value]) -> None:
        self.graph, self.known, self.active = graph, known, active
        self.producers = {value: op for op in graph.ops for value in op.results}

    def propagate(self, cotangents: dict[Value, Array]) -> None:
        for op in reversed(self.graph.ops):
            if not any(x in cotangents and x in self.active for x in op.results):
                continue
            if type(op) not in VJP_RULES:
                raise Error(f"a {op.opcode} op has no gradient rule; give one with with_gradient")
            with sourced_from(op.source):
                parts = VJP_RULES[type(op)](op, cotangents[op.result], Primals(op, self.primal))
                for x, part in zip(op.operands, parts, strict=False):
                    if part is not None and x in self.active:
                        cotangents[x] = as_array(cotangents[x] + part if x in cotangents else part)

    def primal(self, value: Value) -> Array:
        if value not in self.known:
            op = self.producers[value]
            for operand in op.operands[:1] if isinstance(op, Marker) else op.operands:
                self.primal(operand)
            inline(Region((), [op]), (), _unmarked, self.known)
        return Array(self.known[value])
