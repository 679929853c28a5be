"""What the passes over a graph share: they trace it again, and replace ops as they go."""

from collections.abc import Sequence
from typing import Any

from tpusim.ir.builder import active, inline, recording
from tpusim.ir.evaluator import evaluate_op
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.meanings import MEANINGS, MOVES, Plain
from tpusim.ir.ops import ELEMENTWISE, OPS
from tpusim.numerics.alu import KEEPS_SUBNORMALS
from tpusim.numerics.formats import F32

# Their results are rounded: no NaN but the machine's own, and no subnormal in f32 or bf16.
_ROUNDING = ELEMENTWISE | {"convert", "reduce", "reduce_window", "dot_general", "convolution"}
# But from f32 to f32 these may pass a subnormal on, as a window of one element does.
_PASSING = KEEPS_SUBNORMALS | {"convert", "reduce_window"}


class Rewriter:
    """A pass overrides `replace`. What it leaves unused is for `remove_dead_code` to drop."""

    def __init__(self) -> None:
        self._makers: dict[Value, Op] = {}
        self._uniform: dict[Value, Plain] = {}
        self._rounded: set[Value] = set()

    def replace(self, op: Op) -> Value | Sequence[Value] | None:
        """What stands in for `op`, whose operands are new and whose results are old."""
        raise NotImplementedError

    def run(self, region: Region) -> Region:
        with recording([value.type for value in region.parameters], in_kernel=False) as new:
            new.results = inline(region, new.parameters, self._rewrite)
        return new

    def emit(self, name: str, *operands: Value, **attributes: Any) -> Value:
        """Add an op with one result. It may be replaced in its turn."""
        op = Op(name, operands, attributes=attributes)
        op.results = tuple(map(Value, OPS[name].result_types(op)))
        return self._rewrite(op)[0]

    def keep(self, op: Op) -> tuple[Value, ...]:
        """Add `op` as it is."""
        results = active().add(op)
        if results is op.results and len(results) == 1:
            self._note(op)
        return results

    def maker(self, value: Value, name: str) -> Op | None:
        """The op that made `value`, if it has this name."""
        op = self._makers.get(value)
        return op if op and op.name == name else None

    def uniform(self, value: Value) -> Plain | None:
        """The scalar that every element of `value` is known to hold."""
        if value.constant is None:
            return self._uniform.get(value)
        scalar: Plain = MEANINGS["constant"](value.type, value.constant).astype(value.type.dtype)
        return scalar

    def is_rounded(self, value: Value) -> bool:
        """Whether the ALU would copy `value` bit for bit, as it need not an input."""
        if value.type.format.is_float and value.constant is not None:
            return not 0 < value.constant & 0x7FFFFFFF < 1 << 23
        return not value.type.format.is_float or value in self._rounded

    def _rewrite(self, op: Op) -> Sequence[Value]:
        found = self.replace(op)
        return self.keep(op) if found is None else [found] if isinstance(found, Value) else found

    def _note(self, op: Op) -> None:
        self._makers[op.result] = op
        passes = op.name in MOVES or (
            op.name in _PASSING and op.operands[0].type.format is op.result.type.format is F32
        )
        if all(map(self.is_rounded, op.operands)) if passes else op.name in _ROUNDING:
            self._rounded.add(op.result)
        spreads = op.name in ("broadcast", "reshape", "transpose", "slice", "convert")
        if spreads and (scalar := self.uniform(op.operands[0])) is not None:
            self._uniform[op.result] = evaluate_op(op, [scalar]) if op.name == "convert" else scalar
