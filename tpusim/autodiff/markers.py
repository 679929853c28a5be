"""What a program can say about its backward pass. Each marker gives its array back unchanged."""

from collections.abc import Callable, Iterable, Sequence

from tpusim.ir import Op, Shape
from tpusim.ir.builder import emit
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

# From a result's cotangent and the residuals, to the cotangents of the inputs.
GradientRule = Callable[..., Iterable[DuckArray]]


class Marker(Op):
    def result_types(self) -> list[Shape]:
        return self.operand_types[:1]


class Checkpoint(Marker):
    opcode = "checkpoint"
    name: str


class CustomGradient(Marker):
    """Takes an array, then its `inputs`, and then the residuals."""

    opcode, variadic = "custom_gradient", True
    inputs: int
    rule: GradientRule


def checkpoint(x: ArrayLike, name: str) -> Array:
    """The backward pass takes `x` from the forward one, and does not compute it again."""
    return Array(emit(Checkpoint((as_value(x),), name=name)))


def with_gradient(
    y: ArrayLike,
    rule: GradientRule,
    inputs: Sequence[ArrayLike],
    residuals: Sequence[ArrayLike] = (),
) -> Array:
    """However `y` was computed, `rule(dy, *residuals)` gives the cotangents of its `inputs`."""
    operands = tuple(map(as_value, (y, *inputs, *residuals)))
    return Array(emit(CustomGradient(operands, inputs=len(inputs), rule=rule)))


def stop_gradient(x: ArrayLike) -> Array:
    return with_gradient(x, lambda _: (), ())
