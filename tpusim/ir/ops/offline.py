"""Values that are computed before the program starts, and so take none of its time."""

from dataclasses import field

from tpusim.ir.graph import Op
from tpusim.ir.ops.constants import Constant, Iota, Weight
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics.formats import HostArray


class Offline(Op):
    """Gives its operand, which the host computes in advance and loads into HBM."""

    opcode = "offline"
    traits = frozenset({Trait.GRAPH_ONLY, Trait.ELEMENTWISE, Trait.DATA_MOVEMENT})

    def result_types(self) -> list[Shape]:
        return self.operand_types

    def evaluate(self, *operands: HostArray) -> HostArray:
        return operands[0]


class Prepared(Weight):
    """What the compiler leaves of an `offline` op: result `number` of the host's preparation."""

    opcode = "prepared"
    number: int = field(metadata={"range": (0, 2**31)})
    # 1 if it takes the place of an argument.
    of_argument: int | None = field(default=None, metadata={"range": (1, 1)})


def can_run_offline(op: Op) -> bool:
    """Whether it may be a step in preparing a weight. A product is always the chip's work."""
    kinds = {Trait.ELEMENTWISE, Trait.DATA_MOVEMENT, Trait.REDUCTION}
    return isinstance(op, Constant | Iota) or not op.traits.isdisjoint(kinds)
