"""What the passes over a graph share: they trace it again, and replace ops as they go."""

from collections.abc import Sequence
from typing import Any

from tpusim.ir.builder import active, inline, recording
from tpusim.ir.evaluation import evaluate_op
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.meanings import MEANINGS, MOVES, Plain
from tpusim.ir.ops import ELEMENTWISE, OPS

# Their results are rounded: no NaN but the machine's own, and no subnormal in bf16.
_ROUNDING = ELEMENTWISE | {"convert", "reduce", "reduce_window", "dot_general", "convolution"}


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
        exact = not value.type.format.is_float or value.constant is not None
        return exact or value in self._rounded

    def _rewrite(self, op: Op) -> Sequence[Value]:
        found = self.replace(op)
        return self.keep(op) if found is None else [found] if isinstance(found, Value) else found

    def _note(self, op: Op) -> None:
        self._makers[op.result] = op
        if op.name in _ROUNDING or (op.name in MOVES and all(map(self.is_rounded, op.operands))):
            self._rounded.add(op.result)
        spreads = op.name in ("broadcast", "reshape", "transpose", "slice", "convert")
        if spreads and (scalar := self.uniform(op.operands[0])) is not None:
            self._uniform[op.result] = evaluate_op(op, [scalar]) if op.name == "convert" else scalar
