"""What a kernel's integer scalars are provably multiples of, from their arithmetic and hints."""

import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from tpusim.ir import ops
from tpusim.ir.graph import Op, Region, Value

_hints: WeakKeyDictionary[Value, int] = WeakKeyDictionary()

# A common factor of these ops' operands divides their result.
_KEEP_FACTORS = frozenset(
    {"add", "subtract", "negative", "absolute", "minimum", "maximum", "remainder", "bitwise_or"}
)
_WORD = 1 << 32  # arithmetic wraps, so only the factors of this survive


def hint_multiple(value: Value, multiple: int) -> None:
    """Record the author's promise. It costs no instruction, and nothing checks it."""
    _hints[value] = math.lcm(_hints.get(value, 1), multiple or 1)


def carry_hints(copies: Mapping[Value, Value]) -> None:
    """Give each value's hint to its copy, in a region that has been traced again."""
    for value, multiple in list(_hints.items()):
        if value in copies:
            hint_multiple(copies[value], multiple)


class Divisibility:
    """Like Mosaic's analysis, it knows nothing of what is loaded or what a loop carries."""

    def __init__(self, body: Region) -> None:
        self._factors: dict[Value, int] = {}
        for op in body.walk():
            if len(op.results) == 1 and op.result.is_scalar and not op.result.type.format.is_float:
                self._factors[op.result] = math.gcd(self._derived(op), _WORD)

    def factor(self, value: Value) -> int:
        """The largest power of two that is known to divide it."""
        known = self._factors.get(value, 1) if value.constant is None else value.constant
        return max(math.gcd(known, _WORD), math.gcd(_hints.get(value, 1), _WORD))

    def _derived(self, op: Op) -> int:
        factors = list(map(self.factor, op.operands))
        last = op.operands[-1].constant if op.operands else None
        if op.opcode in _KEEP_FACTORS:
            return min(factors)
        if isinstance(op, ops.Select):
            return min(factors[1:])
        if isinstance(op, ops.Convert) and not op.operands[0].type.format.is_float:
            return factors[0]
        if isinstance(op, ops.Multiply):
            return math.prod(factors)
        if isinstance(op, ops.BitwiseAnd):
            return max(factors)
        if isinstance(op, ops.LeftShift):
            return factors[0] << (last or 0) % 32
        if isinstance(op, ops.RightShift) and last is not None:
            return max(factors[0] >> last % 32, 1)
        if isinstance(op, ops.FloorDivide) and last and factors[0] % last == 0:
            return factors[0] // last
        return 1
