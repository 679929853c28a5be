"""XLA's maximum and minimum, for which −0 is less than +0. The ALU's give the second of two zeros.

An imported program is traced with the ALU's, and then corrected. That is free where an operand's
sign is known, as in a relu, and is left out where no result can show it, as in a softmax.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tpusim.ir.builder import active, emit, inline, recording
from tpusim.ir.graph import Buffer, Op, Region, Value
from tpusim.ir.ops import COMPARISONS
from tpusim.numerics import alu
from tpusim.trace.numpy.float_bits import word
from tpusim.trace.tracer import Array, as_value

_EXTREMES = ("maximum", "minimum")
_KEEP_SIGNS = {"broadcast", "reshape", "transpose", "slice", "convert"}
# These give the same for either zero.
_BLIND = COMPARISONS | {"absolute", "exp", "exp2", "log", "log2", "cos"}
_BLIND |= {"dot", "dot_general", "convolution", "check"}
# With these, the sign of a zero changes at most the sign of a zero.
_PASS_ON = _KEEP_SIGNS | {*_EXTREMES, "add", "subtract", "multiply", "negative", "select", "pad"}
_PASS_ON |= {"concatenate", "reduce", "reduce_window", "gather", "scatter", "dynamic_slice"}
_PASS_ON |= {"dynamic_update_slice", "sqrt", "tanh", "erf", "sin", "expm1", "log1p"}

Holder = Value | Buffer


def with_ordered_zeros(trace: Callable[..., Sequence[Any]], inputs: Sequence[Array]) -> list[Array]:
    """`trace(*inputs)`, which gives a list of arrays, with XLA's maxima and minima."""
    types = [x.type for x in inputs]
    pinned = active().pinned
    with recording(types, nested=active().in_kernel, in_kernel=False) as region:
        active().pinned = list(pinned)
        region.results = tuple(map(as_value, trace(*map(Array, region.parameters))))
    extremes = [op for op in region.walk() if _function(op)]
    fixes = dict(_fixes(region, extremes)) if extremes else {}

    def rewrite(op: Op) -> list[Value] | None:
        fix = fixes.get(op.results[0]) if op.results else None
        return [fix(op)] if fix else None

    return list(map(Array, inline(region, [x.value for x in inputs], rewrite)))


def _function(op: Op) -> str | None:
    """Which, if the op takes the maximum or the minimum of floats."""
    function = op.attributes.get("function", op.name)
    name = getattr(function, "name", function)
    return name if name in _EXTREMES and op.result.type.format.is_float else None


def _fixes(region: Region, extremes: Sequence[Op]) -> Iterator[tuple[Value, Callable[[Op], Value]]]:
    makers = {result: op for op in region.walk() for result in op.results}
    shown, sign = _shown(region, makers), partial(_sign, makers)
    for op in extremes:
        winner = 1 if _function(op) == "maximum" else -1
        if op.name not in _EXTREMES:
            signs = {sign(x) for x in op.operands if x.type.format.is_float}
            if op.result in shown and signs not in ({1}, {-1}):
                yield op.result, _folded_with_signs
            continue
        first, second = map(sign, op.operands)
        if second == winner or first == -winner:
            continue
        if first == winner or second == -winner:
            yield op.result, _swapped
        elif op.result in shown:
            yield op.result, _in_either_order


def _sign(makers: dict[Value, Op], value: Value) -> int | None:
    """1 or -1, if every element of a float is known to have that sign."""
    value = _origin(makers, value)
    if value.constant is not None:
        return -1 if value.constant < 0 else 1
    if (op := makers.get(value)) is None or not value.type.format.is_float:
        return None
    if op.name in ("reduce", "reduce_window") and _function(op):
        return _sign(makers, op.operands[0])
    bounds = (_origin(makers, x).constant for x in op.operands)
    is_relu = op.name == "maximum" and any(x is not None and x >= 0 for x in bounds)
    is_square = op.name == "multiply" and op.operands[0] is op.operands[1]
    return 1 if is_relu or is_square or op.name in ("absolute", "exp", "exp2") else None


def _origin(makers: dict[Value, Op], value: Value) -> Value:
    while (op := makers.get(value)) and op.name in _KEEP_SIGNS and value.type.format.is_float:
        (value,) = op.operands
    return value


def _shown(region: Region, makers: dict[Value, Op]) -> set[Holder]:
    """The values for which the sign of a zero may reach a result."""
    sources: dict[Holder | None, list[Holder]] = defaultdict(list, {None: [*region.results]})
    for op in region.walk():
        for target, flowing in _flows(op, makers):
            sources[target].extend(flowing)
    shown, pending = set[Holder](), sources[None]
    while pending:
        if (holder := pending.pop()) not in shown:
            shown.add(holder)
            pending.extend(sources[holder])
    return shown


def _flows(op: Op, makers: dict[Value, Op]) -> Iterator[tuple[Holder | None, Sequence[Holder]]]:
    """Where the signs of zeros go, and from where. `None` is anywhere that they may be seen."""
    buffers = [window.buffer for window in op.windows]
    if op.name == "cond":
        for side in op.regions:
            yield from zip(op.results, zip(side.results), strict=True)
    elif op.name == "loop":
        (body,) = op.regions
        carried = list(zip(op.operands[1:], body.results[1:], strict=True))
        yield from zip((*op.results, *body.parameters), carried * 2, strict=True)
    elif op.name == "load":
        yield op.result, buffers
    elif op.name == "store" and buffers[0].role == "scratch":
        yield buffers[0], op.operands
    elif op.name == "divide":
        yield from ((op.result, op.operands[:1]), (None, op.operands[1:]))
    elif op.name in _PASS_ON:
        # A sum is −0 only if both of its terms are, and a logarithm never is.
        is_blind = op.name == "add" and any(
            _sign(makers, x) == 1 or (x in makers and makers[x].name == "log") for x in op.operands
        )
        if op.result.type.format.is_float and not is_blind:
            yield op.result, op.operands
    elif op.name not in _BLIND:
        yield None, [*op.operands, *buffers, *(x for inner in op.regions for x in inner.results)]


def _swapped(op: Op) -> Value:
    return emit(op.name, *reversed(op.operands))


def _in_either_order(op: Op) -> Value:
    """The first operand goes second if its sign is the one that wins."""
    bits = word(Array(op.operands[0]))
    wins = bits >= 0 if op.name == "maximum" else bits < 0
    return as_value(np.where(wins, Array(_swapped(op)), Array(emit(op.name, *op.operands))))


def _folded_with_signs(op: Op) -> Value:
    """The same fold of the elements' bits, as integers, has the sign that the result should."""
    function = op.attributes["function"]
    on_bits = function if isinstance(function, str) else alu.function(function.name)
    words = [word(Array(x)).value if x.type.format.is_float else x for x in op.operands]
    bits = Array(emit(op.name, *words, **op.attributes | {"function": on_bits}))
    folded = Array(emit(op.name, *op.operands, **op.attributes))
    zero = np.where(bits < 0, -0.0, 0.0).astype(folded.dtype)
    return as_value(np.where(folded == 0, zero, folded))
