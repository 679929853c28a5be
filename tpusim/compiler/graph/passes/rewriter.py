"""What the passes over a graph share: they trace it again, and replace ops as they go."""

from collections.abc import Sequence
from typing import TypeVar

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import Rewrite, active, inline, recording
from tpusim.ir.evaluator import evaluate_op
from tpusim.numerics.formats import HostArray, keeps_words

Kind = TypeVar("Kind", bound=Op)


def retrace(region: Region, rewrite: Rewrite) -> Region:
    """A copy of a graph, in which `rewrite` may replace any op."""
    with recording([value.type for value in region.parameters], in_kernel=False) as new:
        new.results = inline(region, new.parameters, rewrite)
    return new


class Rewriter:
    """A pass overrides `replace`. What it leaves unused is for `eliminate_dead_code` to drop."""

    def __init__(self) -> None:
        self._producers: dict[Value, Op] = {}
        self._uniform: dict[Value, HostArray] = {}
        self._rounded: set[Value] = set()

    def replace(self, op: Op) -> Value | Sequence[Value] | None:
        """What stands in for `op`, whose operands are new and whose results are old."""
        raise NotImplementedError

    def run(self, region: Region) -> Region:
        return retrace(region, self._rewrite)

    def emit(self, op: Op) -> Value:
        """Add an op with one result. It may be replaced in its turn."""
        op.results = tuple(map(Value, op.result_types()))
        return self._rewrite(op)[0]

    def keep(self, op: Op) -> tuple[Value, ...]:
        """Add `op` as it is."""
        results = active().add(op)
        if results is op.results and len(results) == 1:
            self._note(op)
        return results

    def producer(self, value: Value, kind: type[Kind]) -> Kind | None:
        """The op that made `value`, if it is of this kind."""
        op = self._producers.get(value)
        return op if isinstance(op, kind) else None

    def uniform(self, value: Value) -> HostArray | None:
        """The scalar that every element of `value` is known to hold."""
        if value.constant is None:
            return self._uniform.get(value)
        return ops.constant_op(value).evaluate().astype(value.type.dtype)

    def is_rounded(self, value: Value) -> bool:
        """Whether the ALU would copy `value` bit for bit. An input may hold subnormals or NaNs."""
        if value.type.format.is_float and value.constant is not None:
            return not 0 < value.constant & 0x7FFFFFFF < 1 << 23
        return not value.type.format.is_float or value in self._rounded

    def _rewrite(self, op: Op) -> Sequence[Value]:
        found = self.replace(op)
        return self.keep(op) if found is None else [found] if isinstance(found, Value) else found

    def _note(self, op: Op) -> None:
        self._producers[op.result] = op
        converts = isinstance(op, ops.Convert)
        if all(map(self.is_rounded, op.operands)) if _passes_bits(op) else op.has(Trait.ROUNDS):
            self._rounded.add(op.result)
        if (converts or op.has(Trait.STRIDED)) and (x := self.uniform(op.operands[0])) is not None:
            self._uniform[op.result] = evaluate_op(op, [x]) if converts else x


def _passes_bits(op: Op) -> bool:
    """Whether a subnormal or an unusual NaN among its operands may reach its result."""
    if isinstance(op, ops.Convert):
        return keeps_words(op.operands[0].type.format, op.format)
    return op.has(Trait.DATA_MOVEMENT) or op.has(Trait.KEEPS_SUBNORMALS)
