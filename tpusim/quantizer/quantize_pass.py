"""The pass over a graph: it decides what becomes of each product, and traces the graph again."""

from collections.abc import Sequence
from typing import NamedTuple

from tpusim.chips import Chip
from tpusim.errors import suggest
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import inline, recording
from tpusim.ir.source_locations import warn
from tpusim.numerics.formats import Format
from tpusim.quantizer.products import RULES, Operand, Products
from tpusim.quantizer.recipe import Recipe, layer_of, names
from tpusim.quantizer.vector_products import with_vector_products
from tpusim.quantizer.weights import Stack, Weights
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array


class Plan(NamedTuple):
    """For one product."""

    weight: int | None  # which operand that is
    formats: tuple[Format | None, Format | None]


def flattened(region: Region, for_xla: bool) -> Region:
    """A copy with no calls, in which every product is an op. It may read the values around it."""
    with recording([x.type for x in region.parameters], nested=True) as flat:
        flat.results = inline(region, flat.parameters, _without_calls)
    return with_vector_products(flat) if for_xla else flat


def _without_calls(op: Op) -> Sequence[Value] | None:
    return inline(op.body, op.operands, _without_calls) if isinstance(op, ops.Outlined) else None


class Quantizer:
    """Of a flattened region."""

    def __init__(self, region: Region, recipe: Recipe, chip: Chip) -> None:
        self.region, self.recipe = region, recipe
        self._weights, self._products = Weights(region), Products(chip, recipe.block)
        self._originals = self._weights.producers
        self._current: dict[Value, Value] = {}
        self.plans: dict[Op, Plan] = {}  # of the products that change
        self._low_passes: dict[Op, Op] = {}  # and the product whose digits each adds
        waiting: list[Op] = []
        for op in (op for op in region.walk() if type(op) in RULES):
            assert isinstance(op, ops.Contraction)
            if op.is_low_pass:
                waiting.append(op)
                continue
            if any((plan := self._plan(op)).formats):
                self.plans[op] = plan
                self._low_passes |= dict.fromkeys(waiting, op)
            waiting = []

    def trace(self, arguments: Sequence[Value]) -> tuple[Value, ...]:
        return inline(self.region, arguments, self._rewrite, self._current)

    def _plan(self, op: ops.Contraction) -> Plan:
        """A product with nothing to sum is left alone: it is an outer product, as in RoPE."""
        weight = self._weights.side(op.operands)
        if op.depth == 1 or self.recipe.keeps(op):
            return Plan(weight, (None, None))
        left, right = (
            (self.recipe.weights if side == weight else self.recipe.activations)
            if x.format.is_float and x.format.bits > 8
            else None
            for side, x in enumerate(op.operand_types[:2])
        )
        return Plan(weight, (left, right))

    def _rewrite(self, copy: Op) -> Sequence[Value] | None:
        if type(copy) not in RULES:
            return None
        op = self._originals[copy.result]
        leader = self._low_passes.get(op, op)
        if not (plan := self.plans.get(leader)):
            return None
        pairs = zip(op.operands, leader.operands, plan.formats, strict=False)
        if any(fmt and x is not high for x, high, fmt in pairs):  # narrow ones have no low terms
            return [as_value(0.0, op.result.type.format, op.result.type.shape)]
        left, right = (
            Operand(self._weights.traced(op.operands[side], self._current), fmt, is_weight=True)
            if fmt and side == plan.weight
            else Operand(Stack(Array(copy.operands[side])), fmt)
            for side, fmt in enumerate(plan.formats)
        )
        return [RULES[type(op)](self._products, copy, left, right).value]

    def warn_of_omissions(self) -> None:
        recipe, everything = self.recipe, list(self.region.walk())
        products = [op for op in everything if isinstance(op, ops.Contraction)]
        kernels = [op for op in everything if isinstance(op, ops.KernelCall) and _multiplies(op)]
        for pattern in recipe.keep:
            if not any(names(pattern, op) for op in (*products, *kernels)):
                layers = list(dict.fromkeys(map(layer_of, products)))
                hint = f"; {suggest(pattern, layers)}" if layers else ""
                warn(f"keep={pattern!r} names no layer that has a product{hint}")
        for op in (op for op in (*kernels, *products) if not recipe.keeps(op)):
            if problem := self._omission(op):
                warn(problem, op.source)
        if not (self.plans or kernels or any(map(recipe.keeps, products))):
            needs = "an operand" if recipe.activations else "a weight (an argument or a constant)"
            warn(f"nothing is quantised: no dot or convolution has {needs} in a wide float format")

    def _omission(self, op: Op) -> str:
        if isinstance(op, ops.KernelCall):
            return (
                f"the dots inside the kernel {op.kernel.name} are not quantised; give it narrow "
                "operands yourself, or name its layer in keep="
            )
        if type(op) not in RULES:
            return f"this {op.opcode} is not quantised; name its layer in keep="
        is_missed = self._weights.side(op.operands) is None and self.recipe.weights
        if is_missed and not self._weights.unreachable.isdisjoint(op.operands):
            return (
                "this product's weight is cut out as the program runs, so it counts as an "
                "activation; stack its parts along a leading axis, and index that by a scalar"
            )
        return ""


def _multiplies(call: ops.KernelCall) -> bool:
    return any(isinstance(op, ops.Contraction) for op in call.kernel.body.walk())
