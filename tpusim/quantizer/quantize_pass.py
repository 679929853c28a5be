"""The pass over a graph: it decides what becomes of each product, and traces the graph again."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tpusim.chips import Chip
from tpusim.compiler.graph.passes.repeated_batches import share_repeated_batches
from tpusim.errors import suggest
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import inline, recording, sourced_from
from tpusim.ir.source_locations import warn
from tpusim.numerics.formats import BF16, F32, Format
from tpusim.quantizer.operands import Operand
from tpusim.quantizer.products import RULES, Products
from tpusim.quantizer.recipe import Recipe, layer_of, names
from tpusim.quantizer.vector_products import with_vector_products
from tpusim.quantizer.weights import Stack, Weights, is_wide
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
    flat = with_vector_products(flat) if for_xla else flat
    return share_repeated_batches(flat, through_transposes=True)  # or each copy would be scaled


def _without_calls(op: Op) -> Sequence[Value] | None:
    return inline(op.body, op.operands, _without_calls) if isinstance(op, ops.Outlined) else None


class Quantizer:
    """Of a flattened region."""

    def __init__(
        self, region: Region, recipe: Recipe, chip: Chip, of_models: Collection[Value] = ()
    ) -> None:
        self.region, self.recipe = region, recipe
        self.weights, self._products = Weights(region, of_models), Products(chip, recipe.block)
        self._current: dict[Value, Value] = {}
        self.plans: dict[Op, Plan] = {}  # of the products that change
        self._leaders: dict[Op, Op] = {}  # for a low pass, the product that it adds digits to
        waiting: list[Op] = []
        for op in (op for op in region.walk() if type(op) in RULES):
            assert isinstance(op, ops.Contraction)
            if op.is_low_pass:
                waiting.append(op)
                continue
            if any((plan := self._plan(op)).formats):
                self.plans[op] = plan
                self._leaders |= dict.fromkeys(waiting, op)
            waiting = []

    def trace(self, arguments: Sequence[Value]) -> tuple[Value, ...]:
        return inline(self.region, arguments, self._rewrite, self._current)

    def _plan(self, op: ops.Contraction) -> Plan:
        """A product with nothing to sum is left alone: it is an outer product, as in RoPE."""
        weight = self.weights.side(op.operands)
        if op.depth == 1 or _has_scales(op):
            return Plan(weight, (None, None))
        recipe = self.recipe
        if recipe.keeps(op):
            recipe = Recipe(recipe.weights and BF16, None)

        def narrow(side: int, x: Value) -> Format | None:
            if side == weight:
                fmt = recipe.weights if self.weights.is_wide(x) else None
            else:
                fmt = recipe.activations if is_wide(x) else None
            return fmt if fmt and fmt.bits < x.type.format.bits else None

        return Plan(weight, (narrow(0, op.operands[0]), narrow(1, op.operands[1])))

    def alone(self, op: Op) -> Region:
        """What one product becomes, as a function of its operands."""
        plan = self.plans[op]
        with recording(op.operand_types, in_kernel=False) as region, sourced_from(op.source):
            stacks = [Stack(Array(x)) for x in region.parameters]
            region.results = (self._product(op.on(*region.parameters), plan, stacks),)
        return region

    def _rewrite(self, copy: Op) -> Sequence[Value] | None:
        if type(copy) not in RULES:
            return None
        op = self.weights.producers[copy.result]
        leader = self._leaders.get(op, op)
        if not (plan := self.plans.get(leader)):
            return None
        stacks = []
        for side, fmt in enumerate(plan.formats):
            x = op.operands[side]
            if fmt and x is not leader.operands[side]:  # a narrow operand has no low terms
                return [as_value(0.0, op.result.type.format, op.result.type.shape)]
            if fmt and leader in self._leaders.values():
                x = self._unsplit(x)
            if fmt and side == plan.weight:
                stacks.append(self.weights.traced(x, self._current))
            else:
                stacks.append(Stack(Array(self._current.get(x, x))))
        return [self._product(copy, plan, stacks)]

    def _unsplit(self, x: Value) -> Value:
        """The f32 array of which `x` is the high term."""
        cast = self.weights.producers.get(x)
        is_term = isinstance(cast, ops.Convert) and cast.operands[0].type.format is F32
        return cast.operands[0] if cast and is_term else x

    def _product(self, op: Op, plan: Plan, stacks: Sequence[Stack]) -> Value:
        left, right = (
            Operand(stacks[side], fmt, bool(fmt) and side == plan.weight, self.recipe.scales(fmt))
            for side, fmt in enumerate(plan.formats)
        )
        return RULES[type(op)](self._products, op, left, right).value

    def warn_of_omissions(self) -> None:
        recipe, everything = self.recipe, list(self.region.walk())
        products = [op for op in everything if isinstance(op, ops.Contraction)]
        kernels = [op for op in everything if isinstance(op, ops.KernelCall) and _multiplies(op)]
        for pattern in recipe.keep:
            if not any(names(pattern, op) for op in (*products, *kernels)):
                layers = list(dict.fromkeys(map(layer_of, products)))
                hint = f"; {suggest(pattern, layers)}" if layers else ""
                warn(f"keep={pattern!r} names no layer that has a product{hint}")
        missed = [op for op in (*kernels, *products) if self._omission(op) and not recipe.keeps(op)]
        for op in missed:
            warn(self._omission(op), op.source)
        are_scaled = any(map(recipe.scales, (recipe.weights, recipe.activations)))
        if are_scaled and not (self.plans or missed or any(map(recipe.keeps, products))):
            needs = "an operand" if recipe.activations else "a weight (an argument or a constant)"
            warn(f"nothing is quantised: no dot or convolution has {needs} in a wide float format")

    def _omission(self, op: Op) -> str:
        if isinstance(op, ops.KernelCall):
            has_weights = any(self.weights.kind(x) and is_wide(x) for x in op.operands)
            return (has_weights or bool(self.recipe.activations)) * (
                f"the dots inside the kernel {op.kernel.name} are not quantised; give it narrow "
                "operands yourself, or name its layer in keep="
            )
        weight = self.weights.side(op.operands)
        if type(op) not in RULES and (self.recipe.activations or weight is not None):
            return f"this {op.opcode} is not quantised; name its layer in keep="
        candidates = op.operands[0 if weight is None else weight + 1 : 2]
        if self.recipe.weights and not self.weights.unreachable.isdisjoint(candidates):
            return (
                "this product's weight is cut out as the program runs, so it counts as an "
                "activation; index a stack of whole matrices by a scalar, or use a ragged dot"
            )
        return ""


def _has_scales(op: Op) -> bool:
    return len(op.operands) > 3


def _multiplies(call: ops.KernelCall) -> bool:
    return any(isinstance(op, ops.Contraction) for op in call.kernel.body.walk())
