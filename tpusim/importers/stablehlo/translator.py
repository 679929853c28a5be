"""Translates a block to the IR, by tracing each operation with its rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tpusim.errors import Error
from tpusim.importers.stablehlo.module import Block, Devices, Operation, Tensor, Type, Variable
from tpusim.importers.stablehlo.placements import placed
from tpusim.ir import Value
from tpusim.ir.builder import sourced_from
from tpusim.ir.source_locations import located_errors
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

# A tensor, a tuple, or `None` for what holds no data: a token or an empty tensor.
HloValue: TypeAlias = Array | tuple["HloValue", ...] | None

# These run even if all their results are empty, since their bodies may hold a check.
_MAY_CHECK = ("func.call", "composite", "while", "if", "case")


class Rule(NamedTuple):
    """`function(translator, op, *operands)` returns the one result, or a list of them."""

    function: Callable[..., object]
    vectorizes: bool = False  # it works on operands of any shape, so it may be part of a reducer


@dataclass(frozen=True)
class Translator:
    rules: Mapping[str, Rule]
    devices: Devices
    values: dict[Variable, HloValue] = field(default_factory=dict)
    scalars: dict[Value, np.generic] = field(default_factory=dict)  # the scalar constants
    vectorized: bool = False  # a region of scalars is being applied to whole arrays

    def run(self, block: Block, arguments: Sequence[HloValue]) -> list[Any]:
        self._define(block.parameters, arguments)
        for op in block.operations:
            with sourced_from(op.source), located_errors(op.source):
                self._define(op.results, self._apply(op))
        results = [self.values[result] for result in block.results]
        return list(map(self._placed, results, block.result_shardings or repeat("")))

    def run_vectorized(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        """Apply a region of scalars to arrays, elementwise."""
        return replace(self, vectorized=True).run(block, arguments)

    def constant_or_traced(self, x: Array) -> ArrayLike:
        """A scalar's number if it is a constant, and otherwise the scalar itself."""
        return self.scalars.get(x.value, x)

    def _define(self, variables: Sequence[Variable], values: Sequence[HloValue]) -> None:
        for variable, x in zip(variables, values, strict=True):
            self.values[variable] = self._placed(x, variable.sharding)

    def _placed(self, x: HloValue, sharding: str) -> HloValue:
        if sharding and isinstance(x, Array) and not self.vectorized:
            return placed(x, sharding, self.devices)
        return x

    def _apply(self, op: Operation) -> list[HloValue]:
        types, rule = [result.type for result in op.results], self.rules[op.name]
        is_empty = [isinstance(kind, Tensor) and kind.is_empty for kind in types]
        if types and all(is_empty) and op.name not in _MAY_CHECK:
            return [None] * len(types)
        if self.vectorized and (not rule.vectorizes or any(x.tensor.shape for x in op.results)):
            raise Error(f"{op.name} is not supported in a region that combines scalars")
        returned = rule.function(self, op, *(self.values[operand] for operand in op.operands))
        results = returned if isinstance(returned, list) else [returned]
        return [self._cast_to_type(*pair) for pair in zip(results, types, strict=True)]

    def _cast_to_type(self, result: Any, kind: Type) -> Any:
        if isinstance(kind, Tensor) and result is not None:
            result = as_array(result).astype(kind.format)
            if (shape := result.shape) != kind.shape and not self.vectorized:
                raise Error(f"the result has the shape {shape}, and its type says {kind.shape}")
        return result
