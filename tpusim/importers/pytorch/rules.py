"""What a rule is: a function that traces one ATen operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tpusim.importers.pytorch.tensors import format_for
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F32
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

RuleFunction = Callable[..., Any]


class Rule:
    """Its function takes as many of the operator's arguments as it needs, in the schema's order.

    It may also take the keywords `out`, the type of the first result, and `node`. The translator
    casts and broadcasts what it gives to the types that PyTorch found.
    """

    def __init__(self, function: RuleFunction) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._count: int | None = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            self._count = None
        self._keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    def apply(self, node: fx.Node, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
        if schema := getattr(node.target, "_schema", None):
            rest = schema.arguments[len(args) :]
            args = [*args, *(keywords.get(x.name, x.default_value) for x in rest)]
        extras: dict[str, object] = {"node": node} if "node" in self._keywords else {}
        if "out" in self._keywords:
            value = node.meta["val"]
            first = value if isinstance(value, torch.Tensor) else value[0]
            extras["out"] = Shape(tuple(first.shape), format_for(first.dtype.to_real()))
        return self._function(*args[: self._count], **extras)


def rules(*functions: RuleFunction, **named: RuleFunction) -> dict[str, Rule]:
    """By the operator's name, or by `name__overload` where its overloads differ."""
    table = {function.__name__: function for function in functions} | named
    return {name: Rule(function) for name, function in table.items()}


def wide(x: ArrayLike) -> Array:
    """PyTorch computes on narrow floats in f32, and rounds once."""
    return as_array(x).astype(F32)
