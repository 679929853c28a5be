"""Algebra that changes no bit.

So `x + 0.0` stays, since it turns −0 into +0, and `x * 1` stays where `x` is an input, since the
ALU makes every NaN the same and reads a subnormal as zero.
"""

import math

import numpy as np

from tpusim.compiler.graph.passes import movement_simplifier
from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.ir.builder import constant
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.meanings import Plain
from tpusim.numerics.formats import BF16, BOOL, E4M3, E5M2, F32, INT8, INT32

# The second operand that leaves the first as it is: of floats, and of integers.
_NEUTRAL: dict[str, tuple[float | None, int | None]] = {
    "add": (-0.0, 0),
    "subtract": (0.0, 0),
    "multiply": (1, 1),
    "divide": (1, None),
    "floor_divide": (None, 1),
    "maximum": (-math.inf, -(2**31)),
    "minimum": (math.inf, 2**31 - 1),
    "bitwise_and": (None, -1),
    **dict.fromkeys(("bitwise_or", "bitwise_xor", "left_shift", "right_shift"), (None, 0)),
}
_ONE_SIDED = ("subtract", "divide", "floor_divide", "left_shift", "right_shift")
# The formats that each one holds exactly.
_HOLDS = {
    F32: (BF16, E4M3, E5M2, INT8, BOOL),
    BF16: (E4M3, E5M2, INT8, BOOL),
    INT32: (INT8, BOOL),
    **dict.fromkeys((E4M3, E5M2, INT8), (BOOL,)),
}


def simplify(region: Region) -> Region:
    return _Simplifier().run(region)


class _Simplifier(Rewriter):
    def replace(self, op: Op) -> Value | None:
        return _RULES[op.name](self, op) if op.name in _RULES else None


def _copy(graph: Rewriter, x: Value) -> Value | None:
    return x if graph.is_rounded(x) else None


def _is(scalar: Plain | None, number: float | None) -> bool:
    if scalar is None or number is None:
        return False
    ours, wanted = float(scalar), float(bool(number) if scalar.dtype == np.bool_ else number)
    return ours == wanted and math.copysign(1, ours) == math.copysign(1, wanted)


def _neutral(graph: Rewriter, op: Op) -> Value | None:
    x, y = op.operands
    if x.type.format is BOOL and not op.name.startswith("bitwise"):
        return None
    number = _NEUTRAL[op.name][not x.type.format.is_float]
    if _is(graph.uniform(y), number):
        return _copy(graph, x)
    return _copy(graph, y) if op.name not in _ONE_SIDED and _is(graph.uniform(x), number) else None


def _divide(graph: Rewriter, op: Op) -> Value | None:
    """A power of two has an exact reciprocal, and multiplying spares the transcendental unit."""
    (x, y), kind = op.operands, op.result.type
    if (divisor := graph.uniform(y)) is None or kind.format not in (F32, BF16):
        return _neutral(graph, op)
    fraction, exponent = math.frexp(float(divisor))
    if abs(fraction) != 0.5 or abs(exponent) > 125:
        return None
    scale = graph.emit("convert", constant(1 / float(divisor), F32), format=kind.format)
    return graph.emit("multiply", x, graph.emit("broadcast", scale, shape=kind.shape))


def _negative(graph: Rewriter, op: Op) -> Value | None:
    inner = graph.maker(op.operands[0], "negative")
    return _copy(graph, inner.operands[0]) if inner else None


def _convert(graph: Rewriter, op: Op) -> Value | None:
    (x,), fmt = op.operands, op.attributes["format"]
    if x.type.format is fmt:
        return _copy(graph, x)
    if not (inner := graph.maker(x, "convert")):
        return None
    (first,) = inner.operands
    if first.type.format not in _HOLDS.get(x.type.format, ()):
        return None
    return (
        _copy(graph, first)
        if first.type.format is fmt
        else graph.emit("convert", first, format=fmt)
    )


def _reduce(graph: Rewriter, op: Op) -> Value | None:
    (x,) = op.operands
    return _copy(graph, x) if x.type == op.result.type else None


def _product(graph: Rewriter, op: Op) -> Value | None:
    """The MXU would narrow again what was widened from bf16, and pads with zeros itself."""
    for side, x in enumerate(op.operands):
        inner = graph.maker(x, "convert")
        if inner and (inner.operands[0].type.format, x.type.format) == (BF16, F32):
            operands = [*op.operands[:side], *inner.operands, *op.operands[side + 1 :]]
            return graph.emit(op.name, *operands, **op.attributes)
    if op.name == "convolution" and (inner := graph.maker(op.operands[0], "pad")):
        (x, fill), (batch, *space, channels) = inner.operands, inner.attributes["widths"]
        if batch == channels == (0, 0) and _is(graph.uniform(fill), 0):
            attributes = {
                **op.attributes,
                "padding": movement_simplifier.summed(space, op.attributes["padding"]),
            }
            return graph.emit(op.name, x, op.operands[1], **attributes)
    return None


_RULES: dict[str, movement_simplifier.Rule] = {
    **movement_simplifier.RULES,
    **dict.fromkeys(_NEUTRAL, _neutral),
    "divide": _divide,
    "negative": _negative,
    "convert": _convert,
    "reduce": _reduce,
    "dot_general": _product,
    "convolution": _product,
}
