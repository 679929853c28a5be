"""Finds a graph's weights, and traces each again in a form that can be prepared in advance.

A scan takes one layer's weight from a stack at each step. So a weight is traced as the whole stack,
with the indices that pick from it, and the ops after the pick are applied to every layer at once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import emit
from tpusim.spmd.annotations import Constrain
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape, transpose
from tpusim.trace.tracer import Array, ArrayLike

_VIEWS = (ops.Convert, ops.Transpose, ops.Reshape, ops.Slice, ops.Broadcast, Constrain)
_ASSEMBLIES = (ops.Concatenate, ops.Pad, ops.InteriorPad)


class Kind(IntEnum):
    """What a value is made of. An op's result has the greatest kind among its operands."""

    FORMULA = 0  # scalars and iotas, as a mask is
    CONSTANT = 1
    PARAMETER = 2  # a model's own
    ARGUMENT = 3


class Stack(NamedTuple):
    """An operand as `array[*picks]`. An axis of size 1 may stand for one that is broadcast."""

    array: Array
    picks: tuple[Array, ...] = ()

    @property
    def lead(self) -> tuple[int, ...]:
        return self.array.shape[: len(self.picks)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[len(self.picks) :]

    def transposed(self, axes: Sequence[int]) -> "Stack":
        count = len(self.picks)
        order = [*range(count), *(count + axis for axis in axes)]
        return Stack(transpose(self.array, order), self.picks)

    def reshaped(self, shape: Sequence[int]) -> "Stack":
        return Stack(reshape(self.array, (*self.lead, *shape)), self.picks)

    def spread(self, shape: Sequence[int]) -> "Stack":
        return Stack(broadcast_to(self.array, (*self.lead, *shape)), self.picks)

    def picked(self, array: Array) -> Array:
        """The operand's part of an array that has the same leading axes."""
        if not self.picks:
            return array
        shape = array.shape[len(self.picks) :]
        starts: list[ArrayLike] = [*self.picks, *[0] * len(shape)]
        return reshape(hlo.dynamic_slice(array, starts, (*[1] * len(self.picks), *shape)), shape)


class Weights:
    """Of a region with no calls. What it reads from outside counts as its arguments.

    `of_models` are those arguments that are a model's parameters.
    """

    def __init__(self, region: Region, of_models: Collection[Value] = ()) -> None:
        everything = list(region.walk())
        self.producers = {x: op for op in everything for x in op.results}
        self._outer: dict[Value, Value] = {}  # what a loop carries unchanged
        self._kinds: dict[Value, Kind | None] = dict.fromkeys(of_models, Kind.PARAMETER)
        self._stacked: set[Value] = set()
        self.unreachable: set[Value] = set()  # parts of weights that cannot be prepared
        for op in everything:
            if isinstance(op, ops.Loop):
                self._enter(op)
            for result in op.results:
                self._kinds[result] = self._kind_of_result(op)

    def kind(self, value: Value) -> Kind | None:
        """None for an activation."""
        if value.constant is not None:
            return Kind.FORMULA
        return self._kinds.get(value, Kind.ARGUMENT)

    def is_wide(self, value: Value) -> bool:
        """Whether a weight is stored as floats of more than 8 bits."""
        while is_wide(value) and (op := self._view(value)):
            value = op.operands[0]
        return is_wide(value)

    def side(self, operands: Sequence[Value]) -> int | None:
        """Which of a product's operands is its weight, if either is."""
        left, right = map(self.kind, operands[:2])
        if (left, right) == (Kind.PARAMETER, Kind.ARGUMENT):
            return 0
        return 1 if right else 0 if left else None

    def traced(self, value: Value, current: Mapping[Value, Value]) -> Stack:
        """`current` has the value that stands for each of the region's in the trace."""
        value = self._outer.get(value, value)
        if not (op := self._view(value)):
            return Stack(Array(current.get(value, value)))
        stack = self.traced(op.operands[0], current)
        if isinstance(op, ops.DynamicSlice):
            whole = stack.spread(op.operands[0].type.shape)
            return _picking(op, whole, lambda x: Array(current.get(x, x)))
        return _applied(op, stack)

    def _view(self, value: Value) -> Op | None:
        """The op that makes `value` by rearranging or casting an array, if one does."""
        op = self.producers.get(self._outer.get(value, value))
        is_view = isinstance(op, (*_VIEWS, ops.DynamicSlice)) and not op.operands[0].is_scalar
        return op if is_view else None

    def _enter(self, loop: ops.Loop) -> None:
        carries = loop.operands[1:], loop.body.parameters, loop.body.results[1:]
        for first, carry, following in zip(*carries, strict=True):
            is_fixed = self._last_origin(following) is carry
            self._kinds[carry] = self.kind(first) if is_fixed else None
            if is_fixed:
                self._outer[carry] = self._outer.get(first, first)
                self._stacked.update([carry] * (first in self._stacked))

    def _last_origin(self, value: Value) -> Value:
        """`value` as it was before any inner loops that carried it unchanged."""
        while isinstance(loop := self.producers.get(value), ops.Loop):
            place = loop.results.index(value)
            if self._last_origin(loop.body.results[1 + place]) is not loop.body.parameters[place]:
                break
            value = loop.operands[1 + place]
        return value

    def _kind_of_result(self, op: Op) -> Kind | None:
        if isinstance(op, ops.Preloaded | ops.Offline):
            return Kind.CONSTANT if isinstance(op, ops.Literal) else Kind.PARAMETER
        if not ops.can_run_offline(op):
            return None
        kinds = list(map(self.kind, op.operands))
        is_picked = not self._stacked.isdisjoint(op.operands)
        if isinstance(op, _VIEWS):
            first = op.operands[0]
            self._stacked.update([op.result] * is_picked)
            self.unreachable.update([op.result] * (first in self.unreachable))
            return Kind.FORMULA if kinds[0] and first.is_scalar else kinds[0]
        if isinstance(op, ops.DynamicSlice) and kinds[0] and _takes_whole_layers(op):
            self._stacked.add(op.result)
            return kinds[0]
        gathers_matrices = isinstance(op, ops.Gather) and op.result.type.ndim > 2
        if (gathers_matrices or isinstance(op, ops.DynamicSlice)) and kinds[0]:
            self.unreachable.add(op.result)
        known = [kind for kind in kinds if kind is not None]
        if len(known) == len(kinds) and not is_picked:
            # Arithmetic on an argument may well be the model's own work, as on its input.
            kind = max(known, default=Kind.FORMULA)
            return kind if kind < Kind.ARGUMENT or isinstance(op, _ASSEMBLIES) else None
        return None


def is_wide(value: Value) -> bool:
    return value.type.format.is_float and value.type.format.bits > 8


def _moving_axes(op: ops.DynamicSlice) -> list[int]:
    axes = zip(op.indices, op.shape, op.operands[0].type.shape, strict=True)
    return [at for at, (start, size, n) in enumerate(axes) if start.constant is None and size < n]


def _takes_whole_layers(op: ops.DynamicSlice) -> bool:
    return all(op.shape[axis] == 1 for axis in _moving_axes(op))


def _picking(op: ops.DynamicSlice, stack: Stack, traced: Callable[[Value], Array]) -> Stack:
    moving = _moving_axes(op)
    shape = [n if at in moving else op.shape[at] for at, n in enumerate(stack.shape)]
    axes = zip(op.indices, stack.shape, shape, strict=True)
    starts = tuple(min(max(start.constant or 0, 0), n - size) for start, n, size in axes)
    stack = _sliced(stack, starts, (1,) * len(shape), tuple(shape))
    stack = stack.transposed([*moving, *(at for at in range(len(shape)) if at not in moving)])
    picks = (*stack.picks, *(traced(op.indices[axis]) for axis in moving))
    return Stack(stack.array, picks).reshaped(op.shape)


def _sliced(
    stack: Stack, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]
) -> Stack:
    count = len(stack.picks)
    op = ops.Slice(
        (stack.array.value,),
        starts=(*[0] * count, *starts),
        steps=(*[1] * count, *steps),
        shape=(*stack.lead, *shape),
    )
    return Stack(Array(emit(op)), stack.picks)


def _applied(op: Op, stack: Stack) -> Stack:
    old = op.operands[0].type.shape
    if isinstance(op, ops.Convert):
        return Stack(Array(emit(replace(op, operands=(stack.array.value,)))), stack.picks)
    if isinstance(op, Constrain) and stack.array.shape == old:
        return Stack(Array(emit(op.on(stack.array.value))))
    if isinstance(op, ops.Transpose):
        return stack.transposed(op.axes)
    if isinstance(op, ops.Slice):
        return _sliced(stack.spread(old), op.starts, op.steps, op.shape)
    if isinstance(op, ops.Reshape) and op.shape != old:
        return _reshaped(stack, old, op.shape)
    return stack


def _reshaped(stack: Stack, old: Sequence[int], new: Sequence[int]) -> Stack:
    """Leading axes that are broadcast stay so, if the others keep their sizes."""
    rest = next((at for at, n in enumerate(stack.shape) if n > 1), len(old))
    tail = tuple(old[rest:])
    if stack.shape[rest:] == tail and tuple(new[len(new) - len(tail) :]) == tail:
        return stack.reshaped((*[1] * (len(new) - len(tail)), *tail))
    return stack.spread(old).reshaped(new)
