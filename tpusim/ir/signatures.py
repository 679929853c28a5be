"""What each op of a graph takes, and what it needs beyond the rule for its result's type.

The tracer makes only such ops. Those that a pass or a file makes are checked against this.
"""

from collections.abc import Callable
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.ir.graph import Op, Region
from tpusim.ir.graph_ops import FOLDS
from tpusim.ir.ops import ELEMENTWISE
from tpusim.ir.source_locations import cite
from tpusim.ir.types import Shape
from tpusim.ir.verifier import verify
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, INT32

_FLAG = Shape((), BOOL)


class Signature(NamedTuple):
    operands: int
    attributes: tuple[str, ...] = ()
    takes_more: bool = False  # operands
    needs: str = ""
    holds: Callable[..., bool] = lambda *_, **__: True  # of the op, its operands' types, attributes
    optional: tuple[str, ...] = ()  # attributes


def _broadcasts(op: Op, x: Shape, shape: tuple[int, ...]) -> bool:
    stretches = all(old in (1, new) for old, new in zip(x.shape, shape, strict=False))
    return stretches and x.ndim in (0, len(shape))


def _slices(op: Op, x: Shape, **parts: tuple[int, ...]) -> bool:
    axes = zip(x.shape, parts["starts"], parts["steps"], parts["shape"], strict=False)
    return all(len(part) == x.ndim for part in parts.values()) and all(
        step and 0 <= start < size and 0 <= start + (count - 1) * step < size
        for size, start, step, count in axes
    )


def _reduces(op: Op, x: Shape, function: alu.Function, axis: int) -> bool:
    return 0 <= axis < x.ndim and x.format is x.format.wide and function.name in FOLDS


def _loops(op: Op, flag: Shape, *carried: Shape) -> bool:
    (body,) = op.regions
    again = [value.type for value in body.results[:1]]
    return [flag] == again == [_FLAG] and carried == tuple(x.type for x in body.parameters)


_SLIDES = ("strides", "padding", "dilations")

SIGNATURES: dict[str, Signature] = {
    **{entry.name: Signature(entry.arity) for entry in alu.FUNCTIONS if entry.name in ELEMENTWISE},
    "literal": Signature(0, ("type", "array")),
    "iota": Signature(
        0,
        ("type", "axis"),
        needs="an int32 result, and one of its axes",
        holds=lambda op, type, axis: type.format is INT32 and 0 <= axis < type.ndim,
    ),
    "convert": Signature(1, ("format",)),
    "bitcast": Signature(
        1,
        ("format",),
        needs="formats of 32 bits",
        holds=lambda op, x, format: x.format.packing == format.packing == 1,
    ),
    "select": Signature(
        3,
        needs="a bool condition with the shape of both sides",
        holds=lambda op, chosen, x, y: chosen == Shape(x.shape, BOOL),
    ),
    "broadcast": Signature(
        1, ("shape",), needs="a scalar, or axes that keep their size or are 1", holds=_broadcasts
    ),
    "reshape": Signature(
        1,
        ("shape",),
        needs="as many elements as it gives",
        holds=lambda op, x, shape: x.size == Shape(shape, x.format).size,
    ),
    "transpose": Signature(
        1,
        ("axes",),
        needs="each axis once",
        holds=lambda op, x, axes: sorted(axes) == list(range(x.ndim)),
    ),
    "slice": Signature(
        1,
        ("starts", "steps", "shape"),
        needs="a start and a step for each axis, which stay inside its operand",
        holds=_slices,
    ),
    "concatenate": Signature(
        1,
        ("axis",),
        takes_more=True,
        needs="an axis of its operands",
        holds=lambda op, *parts, axis: all(0 <= axis < x.ndim for x in parts),
    ),
    "reduce": Signature(
        1,
        ("function", "axis"),
        needs=f"f32 or int32, one of its axes, and one of {', '.join(FOLDS)}",
        holds=_reduces,
    ),
    "pad": Signature(
        2, ("widths",), needs="an array with an axis", holds=lambda op, x, _, widths: x.ndim > 0
    ),
    "dot_general": Signature(2, ("contracting", "batch"), optional=("low_pass",)),
    "convolution": Signature(2, (*_SLIDES, "groups"), optional=("useful_taps", "low_pass")),
    "reduce_window": Signature(
        1,
        ("function", "window", *_SLIDES),
        needs="an array with an axis",
        holds=lambda op, x, **_: x.ndim > 0,
    ),
    "dynamic_slice": Signature(1, ("shape",), takes_more=True),
    "dynamic_update_slice": Signature(2, takes_more=True),
    "gather": Signature(2, takes_more=True),
    "scatter": Signature(3, ("function",), takes_more=True),
    "lookup": Signature(3, ("combiner", "options"), takes_more=True),
    "expect": Signature(2, ("ulps", "tolerance")),
    "call": Signature(0, ("name",), takes_more=True),
    "fusion": Signature(0, ("name",), takes_more=True),
    "cond": Signature(
        1,
        needs="one bool, and sides with no parameters",
        holds=lambda op, flag: flag == _FLAG and not any(side.parameters for side in op.regions),
    ),
    "loop": Signature(
        1,
        takes_more=True,
        needs="one bool and what it carries, and a body that takes the latter and gives both",
        holds=_loops,
    ),
}


def check_operands(op: Op) -> None:
    signature = SIGNATURES[op.name]
    extra = len(op.operands) - signature.operands
    if extra < 0 or (extra and not signature.takes_more):
        count = f"{signature.operands}{' or more' * signature.takes_more}"
        raise Error(f"{op.name} takes {count} operands, not {len(op.operands)}")
    if signature.needs and not signature.holds(op, *[x.type for x in op.operands], **op.attributes):
        raise Error(f"{op.name} needs {signature.needs}; it has {[x.type for x in op.operands]}")


def verify_graph(region: Region) -> None:
    """`verify`, and every op has the operands that its signature asks for."""
    for op in region.walk():
        try:
            if op.name in SIGNATURES:
                check_operands(op)
        except Error as error:
            raise cite(error, op.source) from None
    verify(region)
