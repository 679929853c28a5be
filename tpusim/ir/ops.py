"""The table of ops: for each, the types that it gives and whether it has an effect.

The arithmetic of an elementwise op is its entry in `tpusim.numerics.alu`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tpusim.errors import Error
from tpusim.ir import graph_ops
from tpusim.ir.graph import Op, Value
from tpusim.ir.graph_ops import accumulator_format
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})
# The ALU's other functions are steps of `select` and `convert`.
ELEMENTWISE = frozenset(
    entry.name
    for entry in alu.FUNCTIONS
    if entry.name not in ("select", "copy", "logical_or") and not entry.name.startswith("to_")
)


@dataclass(frozen=True)
class Rule:
    result_types: Callable[[Op], Sequence[Shape]]
    has_effect: bool = False
    reads_memory: bool = False


def _common_type(op: Op, values: Sequence[Value]) -> Shape:
    """Of one value, or of two."""
    first, last = values[0].type, values[-1].type
    if first is not last and first != last:
        raise Error(f"{op.name} needs operands of one type, not {[v.type for v in values]}")
    return first


def _elementwise(op: Op) -> list[Shape]:
    common = _common_type(op, op.operands)
    if not alu.has_function(op.name, common.format.is_float):
        raise Error(f"{op.name} does not take {common.format}; cast with .astype first")
    return [Shape(common.shape, BOOL) if op.name in COMPARISONS else common]


def _reformatted(op: Op) -> list[Shape]:
    return [Shape(op.operands[0].type.shape, op.attributes["format"])]


def _stated(op: Op) -> list[Shape]:
    return [op.attributes["type"]]


def _dot(op: Op) -> list[Shape]:
    a, b = (operand.type for operand in op.operands)
    if a.ndim != 2 or b.ndim != 2:
        raise Error(f"a dot in a kernel takes two matrices, not {a} and {b}")
    if a.shape[1] != b.shape[0]:
        raise Error(f"cannot multiply {a} by {b}: {a.shape[1]} columns meet {b.shape[0]} rows")
    return [Shape((a.shape[0], b.shape[1]), accumulator_format(a.format, b.format))]


def _reshaped(op: Op) -> list[Shape]:
    return [Shape(op.attributes["shape"], op.operands[0].type.format)]


def _transposed(op: Op) -> list[Shape]:
    kind = op.operands[0].type
    return [Shape([kind.shape[axis] for axis in op.attributes["axes"]], kind.format)]


def _with_size(kind: Shape, axis: int, size: int) -> Shape:
    return Shape((*kind.shape[:axis], size, *kind.shape[axis + 1 :]), kind.format)


def _concatenated(op: Op) -> list[Shape]:
    axis, types = op.attributes["axis"], [operand.type for operand in op.operands]
    if len({(kind.ndim, _with_size(kind, axis, 1)) for kind in types}) != 1:
        raise Error(f"cannot concatenate {types} along axis {axis}: their other sizes differ")
    return [_with_size(types[0], axis, sum(kind.shape[axis] for kind in types))]


def _store(op: Op) -> list[Shape]:
    window, value = op.windows[0], op.operands[0]
    if window.type != value.type:
        raise Error(
            f"cannot store {value.type} in {window.type} of {window.buffer.name}; "
            f"cast it with .astype({window.buffer.name}.dtype)"
        )
    return []


def _cond(op: Op) -> list[Shape]:
    taken, other = ([value.type for value in region.results] for region in op.regions)
    if taken != other:
        raise Error(f"both sides of a branch must give the same types, not {taken} and {other}")
    return taken


def _loop(op: Op) -> list[Shape]:
    before = [value.type for value in op.operands[1:]]
    after = [value.type for value in op.regions[0].results[1:]]
    if before != after:
        raise Error(f"a loop's body must keep the types that it carries: {before} became {after}")
    return before


OPS: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, Rule(_elementwise)),
    "constant": Rule(_stated),
    "iota": Rule(_stated),
    "literal": Rule(_stated, reads_memory=True),  # an array that the program captured
    "broadcast": Rule(_reshaped),  # of a scalar, or of a block with as many dimensions
    "reshape": Rule(_reshaped),
    "slice": Rule(_reshaped),  # from `starts`, by `steps`
    "transpose": Rule(_transposed),  # leaves the last axis alone, or swaps the last two
    "concatenate": Rule(_concatenated),
    "reduce": Rule(lambda op: [_with_size(op.operands[0].type, op.attributes["axis"], 1)]),
    "bitcast": Rule(_reformatted),
    "convert": Rule(_reformatted),
    "select": Rule(lambda op: [_common_type(op, op.operands[1:])]),
    "dot": Rule(_dot),
    "load": Rule(lambda op: [op.windows[0].type], reads_memory=True),
    "store": Rule(_store, has_effect=True),
    # Windows: source, target and semaphore, or the semaphore alone. The operand enables it.
    "dma_start": Rule(lambda op: [], has_effect=True),
    "dma_wait": Rule(lambda op: [], has_effect=True),
    "signal": Rule(lambda op: [], has_effect=True),  # operands: the amount, and perhaps the core
    "wait": Rule(lambda op: [], has_effect=True),
    "check": Rule(lambda op: [], has_effect=True),  # that its window is in bounds
    "print": Rule(lambda op: [], has_effect=True),
    "cond": Rule(_cond, has_effect=True),
    # Operands, and the body's results: whether to run the body (again), then what it carries.
    "loop": Rule(_loop, has_effect=True),
    "kernel": Rule(lambda op: [out.array.type for out in op.attributes["kernel"].outputs]),
    # Only in a graph, where a transpose may also take its axes in any order.
    "dot_general": Rule(graph_ops.dot_general),
    "convolution": Rule(graph_ops.convolution),
    "reduce_window": Rule(graph_ops.reduce_window),
    "pad": Rule(graph_ops.pad),
    "dynamic_slice": Rule(graph_ops.dynamic_slice),
    "dynamic_update_slice": Rule(graph_ops.dynamic_update_slice),
    "gather": Rule(graph_ops.gather),
    "scatter": Rule(graph_ops.scatter),
    "lookup": Rule(graph_ops.lookup),
    "expect": Rule(graph_ops.expect, has_effect=True),
    "call": Rule(graph_ops.call, has_effect=True),
    "fusion": Rule(graph_ops.call, has_effect=True),  # a call that runs as one kernel
    # What the compiler turns arithmetic into: one ALU function, and a cast that keeps each word.
    "alu": Rule(_reformatted),
    "widen": Rule(_reformatted),
}
