"""Ops that work element by element: the ALU's functions, casts and `select`."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op, Value
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.casts import from_words
from tpusim.numerics.formats import BOOL, Format, HostArray

_ELEMENTWISE = frozenset({Trait.ELEMENTWISE, Trait.ANY_LAYOUT})


class Ufunc(Op):
    """A function of the ALU. Its bits on the machine are its entry in `tpusim.numerics.alu`."""

    reference: ClassVar[Callable[..., HostArray]]
    # The second operand that leaves the first as it is: for floats, and for integers.
    right_identity: ClassVar[tuple[float | None, int | None]]

    def result_types(self) -> list[Shape]:
        common = _common_type(self, self.operands)
        if not alu.has_function(self.opcode, common.format.is_float):
            raise Error(f"{self.opcode} does not take {common.format}; cast with .astype first")
        return [Shape(common.shape, BOOL) if self.has(Trait.COMPARISON) else common]

    def evaluate(self, *operands: HostArray) -> HostArray:
        return type(self).reference(*operands)

    def identity(self) -> float | None:
        """Its right identity in the format of its operands, if it has one."""
        fmt = self.operands[0].type.format
        number = self.right_identity[not fmt.is_float]
        if fmt.is_float or fmt is BOOL or number is None:
            return number
        all_ones = -1 if fmt.is_signed else fmt.maximum
        return {-(2**31): fmt.minimum, 2**31 - 1: fmt.maximum, -1: all_ones}.get(
            int(number), number
        )

    @property
    def scalar_function(self) -> str:
        return self.opcode


UFUNCS: dict[str, type[Ufunc]] = {}


def _ufunc(
    name: str,
    *traits: Trait,
    reference: Callable[..., HostArray] | None = None,
    right_identity: tuple[float | None, int | None] = (None, None),
) -> type[Ufunc]:
    """Its reference is NumPy's function of that name, unless another is given."""
    from_the_alu = [Trait.TRANSCENDENTAL] * (name in alu.TRANSCENDENTAL)
    from_the_alu += [Trait.KEEPS_SUBNORMALS] * (name in alu.KEEPS_SUBNORMALS)
    definition = {
        "__module__": __name__,
        "opcode": name,
        "arity": alu.function(name, alu.has_function(name, on_floats=True)).arity,
        "traits": _ELEMENTWISE | {Trait.ROUNDS, *from_the_alu, *traits},
        "reference": reference or getattr(np, name),
        "right_identity": right_identity,
    }
    UFUNCS[name] = type(name.title().replace("_", ""), (Ufunc,), definition)
    return UFUNCS[name]


def _maximum(x: HostArray, y: HostArray) -> HostArray:
    """Of two zeros it gives the second, so it is not commutative."""
    return np.where((x > y) | (x != x), x, y)


def _minimum(x: HostArray, y: HostArray) -> HostArray:
    return np.where((x < y) | (x != x), x, y)


def erf(x: HostArray) -> HostArray:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


_COMMUTES, _COMPARES = Trait.COMMUTATIVE, (Trait.COMPARISON, Trait.IGNORES_ZERO_SIGN)
_SIGNED, _UNSIGNED = Trait.PASSES_ZERO_SIGN, Trait.IGNORES_ZERO_SIGN

Add = _ufunc("add", _COMMUTES, _SIGNED, right_identity=(-0.0, 0))
Subtract = _ufunc("subtract", _SIGNED, right_identity=(0.0, 0))
Multiply = _ufunc("multiply", _COMMUTES, _SIGNED, right_identity=(1, 1))
Divide = _ufunc("divide", right_identity=(1, None))
FloorDivide = _ufunc("floor_divide", right_identity=(None, 1))
Remainder = _ufunc("remainder")
Negative = _ufunc("negative", Trait.EXACT, _SIGNED)
Absolute = _ufunc("absolute", Trait.EXACT, Trait.NONNEGATIVE, _UNSIGNED)
Maximum = _ufunc(
    "maximum", Trait.EXACT, _SIGNED, reference=_maximum, right_identity=(-math.inf, -(2**31))
)
Minimum = _ufunc(
    "minimum", Trait.EXACT, _SIGNED, reference=_minimum, right_identity=(math.inf, 2**31 - 1)
)
Floor = _ufunc("floor")
Ceil = _ufunc("ceil")
Rint = _ufunc("rint")
Trunc = _ufunc("trunc")

Equal = _ufunc("equal", _COMMUTES, *_COMPARES)
NotEqual = _ufunc("not_equal", _COMMUTES, *_COMPARES)
Less = _ufunc("less", *_COMPARES)
LessEqual = _ufunc("less_equal", *_COMPARES)

BitwiseAnd = _ufunc("bitwise_and", Trait.BITWISE, _COMMUTES, right_identity=(None, -1))
BitwiseOr = _ufunc("bitwise_or", Trait.BITWISE, _COMMUTES, right_identity=(None, 0))
BitwiseXor = _ufunc("bitwise_xor", Trait.BITWISE, _COMMUTES, right_identity=(None, 0))
LeftShift = _ufunc("left_shift", right_identity=(None, 0))
RightShift = _ufunc("right_shift", right_identity=(None, 0))

Sqrt = _ufunc("sqrt", _SIGNED)
Rsqrt = _ufunc("rsqrt", reference=lambda x: 1 / np.sqrt(x))
Exp = _ufunc("exp", Trait.NONNEGATIVE, _UNSIGNED)
Exp2 = _ufunc("exp2", Trait.NONNEGATIVE, _UNSIGNED)
Expm1 = _ufunc("expm1", _SIGNED)
Log = _ufunc("log", _UNSIGNED)
Log2 = _ufunc("log2", _UNSIGNED)
Log1P = _ufunc("log1p", _SIGNED)
Tanh = _ufunc("tanh", _SIGNED)
Erf = _ufunc("erf", _SIGNED, reference=erf)
Sin = _ufunc("sin", _SIGNED)
Cos = _ufunc("cos", _UNSIGNED)
Power = _ufunc("power")


class Cast(Op):
    """Gives its first operand's shape in another format."""

    format: Format

    def result_types(self) -> list[Shape]:
        return [Shape(self.operands[0].type.shape, self.format)]


class Convert(Cast):
    opcode = "convert"
    traits = _ELEMENTWISE | {Trait.ROUNDS, Trait.KEEPS_SUBNORMALS, Trait.PASSES_ZERO_SIGN}

    def evaluate(self, *operands: HostArray) -> HostArray:
        (x,) = operands
        if self.format is BOOL:
            return np.not_equal(x, 0)
        if self.format.is_float or x.dtype.kind in "iub":
            return x
        wide = self.format.wide
        clipped = np.clip(np.nan_to_num(x.astype(np.float64)), wide.minimum, wide.maximum)
        return clipped.astype(wide.dtype)


class Bitcast(Cast):
    opcode = "bitcast"
    traits = _ELEMENTWISE | {Trait.NUMPY_VIEW}

    def verify(self) -> None:
        source = self.operands[0].type.format
        holds = source.bits == self.format.bits and BOOL not in (source, self.format)
        self.require(holds, "formats of one width, and not bool")

    def evaluate(self, *operands: HostArray) -> HostArray:
        return in_own_format(operands[0], self.operands[0].type.format).view(self.format.dtype)


def in_own_format(x: HostArray, fmt: Format) -> HostArray:
    """An operand that an interpreter may have widened, with the bits that it has in `fmt`."""
    return x if x.dtype == fmt.dtype else from_words(x.astype(fmt.wide.dtype), fmt)


class Select(Op):
    """Takes a condition, what to give where it holds, and what to give elsewhere."""

    opcode, arity = "select", 3
    traits = _ELEMENTWISE | {Trait.DATA_MOVEMENT}

    def result_types(self) -> list[Shape]:
        return [_common_type(self, self.operands[1:])]

    def verify(self) -> None:
        condition, x, _ = self.operand_types
        holds = condition == Shape(x.shape, BOOL)
        self.require(holds, "a bool condition with the shape of both sides")

    def evaluate(self, *operands: HostArray) -> HostArray:
        condition, x, y = operands
        return np.where(condition, x, y)


def _common_type(op: Op, values: Sequence[Value]) -> Shape:
    """Of one value, or of two."""
    first, last = values[0].type, values[-1].type
    if first is not last and first != last:
        raise Error(f"{op.opcode} needs operands of one type, not {[v.type for v in values]}")
    return first
