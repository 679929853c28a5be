"""Splits off what is computed before a program starts, such as the quantising of its weights."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tpusim.compiler.graph.passes.dce import eliminate_dead_code
from tpusim.compiler.graph.passes.inliner import inline_calls
from tpusim.compiler.graph.passes.rewriter import retrace
from tpusim.ir import Op, Region, Shape, Value, ops
from tpusim.ir.builder import active, emit, inline, recording, sourced_from
from tpusim.ir.source_locations import warn


class Split(NamedTuple):
    program: Region  # with a `prepared` op for each result of the preparation
    preparation: Region | None  # it takes the same arguments


def split_offline(region: Region) -> Split:
    """An argument that only the preparation reads never reaches HBM. A word holds its place."""
    if not any(isinstance(op, ops.Offline) for op in region.walk()):
        return Split(region, None)
    region = eliminate_dead_code(inline_calls(region))
    origins = _origins(region)
    early = [op for op in region.walk() if op.results and op.result in origins]
    marks = [op for op in early if isinstance(op, ops.Offline)]
    whole = Region(region.parameters, early, tuple(op.result for op in marks))
    preparation = retrace(eliminate_dead_code(whole), _shared)
    sources = dict(zip((op.result for op in marks), preparation.results, strict=True))
    preparation.results = tuple(dict.fromkeys(preparation.results))

    with recording([x.type for x in region.parameters], in_kernel=False) as program:
        prepared: dict[Value, Value] = {}
        for mark in (op for op in marks if sources[op.result] not in prepared):
            origin = origins[mark.result]
            op = ops.Prepared(
                type=mark.result.type,
                name=origin.name if isinstance(origin, ops.Weight) else "a prepared weight",
                number=len(prepared),
                of_argument=1 if isinstance(origin, Value) else None,
            )
            with sourced_from(mark.source):
                prepared[sources[mark.result]] = emit(op)

        def rewrite(op: Op) -> Sequence[Value] | None:
            if not isinstance(op, ops.Offline):
                return None
            if op.result in sources:
                return [prepared[sources[op.result]]]
            warn("this weight is computed as the program runs, so scaling it is timed", op.source)
            return op.operands

        program.results = inline(region, program.parameters, rewrite)
    program = eliminate_dead_code(program)
    on_chip, on_host = _read_by(program), _read_by(preparation)
    program.parameters = tuple(
        Value(Shape((), x.type.format)) if twin in on_host and x not in on_chip else x
        for x, twin in zip(program.parameters, preparation.parameters, strict=True)
    )
    return Split(program, preparation)


def _origins(region: Region) -> dict[Value, Value | Op | None]:
    """For each value that the host could compute, an argument or a preloaded array behind it."""
    origins: dict[Value, Value | Op | None] = {x: x for x in region.parameters}
    for op in region.walk():
        if isinstance(op, ops.Preloaded):
            origins[op.result] = op
        elif ops.can_run_offline(op) and all(x in origins for x in op.operands):
            origins[op.result] = next(filter(None, map(origins.get, op.operands)), None)
    return origins


def _shared(op: Op) -> Sequence[Value] | None:
    """An array that is captured twice is prepared once."""
    if not isinstance(op, ops.Literal | ops.Weight) or op.array is None:
        return None
    builder = active()
    key: Hashable = ops.Preloaded, id(op.array)
    if key not in builder.known:
        builder.known[key] = builder.add(op)
    return builder.known[key]


def _read_by(region: Region) -> set[Value]:
    return {*region.results, *(x for op in region.ops for x in op.reads)}
