"""Traces a block, operation by operation, by the table of rules.

A tensor is a traced array, and a tuple is a tuple. A token or an empty tensor holds no data, and
is `None`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpusim.errors import Error
from tpusim.importers.stablehlo.module import Block, Operation, Tensor, Variable
from tpusim.ir.builder import sourced_from
from tpusim.ir.graph import Value
from tpusim.ir.source_locations import citing
from tpusim.trace.promotion import as_array


@dataclass(frozen=True)
class Rule:
    """`trace(walk, op, *operands)` gives the one result, or a list of them."""

    trace: Callable[..., Any]
    on_any_shape: bool = False  # it needs no fixed shape, so it may be part of a reducer


@dataclass(frozen=True)
class Walk:
    rules: dict[str, Rule]
    values: dict[Variable, Any] = field(default_factory=dict)
    numbers: dict[Value, Any] = field(default_factory=dict)  # of the scalar constants
    lifted: bool = False  # a region of scalars is being applied to whole arrays

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.parameters, arguments, strict=True))
        for op in block.operations:
            with sourced_from(op.source), citing(op.source):
                self.values.update(zip(op.results, self._results(op), strict=True))
        return [self.values[result] for result in block.results]

    def on_arrays(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Apply a region of scalars to arrays, element by element."""
        return replace(self, lifted=True).run(block, arguments)

    def plainly(self, x: Any) -> Any:
        """A scalar as its number, if it is a constant."""
        return self.numbers.get(x.value, x)

    def _results(self, op: Operation) -> list[Any]:
        types, rule = [result.type for result in op.results], self.rules[op.name]
        is_empty = [isinstance(kind, Tensor) and kind.is_empty for kind in types]
        if types and all(is_empty) and op.name not in _MAY_CHECK:
            return [None] * len(types)
        if self.lifted and (not rule.on_any_shape or any(kind.shape for kind in types)):
            raise Error(f"{op.name} is not supported in a region that combines scalars")
        made = rule.trace(self, op, *(self.values[operand] for operand in op.operands))
        results = made if isinstance(made, list) else [made]
        return [self._as_declared(*pair) for pair in zip(results, types, strict=True)]

    def _as_declared(self, result: Any, kind: Any) -> Any:
        if not isinstance(kind, Tensor) or result is None:
            return result
        result = as_array(result).astype(kind.format)
        if result.shape != kind.shape and not self.lifted:
            raise Error(f"the result has the shape {result.shape}, and its type says {kind.shape}")
        return result


_MAY_CHECK = ("func.call", "composite", "while", "if", "case")  # their bodies may hold a check
