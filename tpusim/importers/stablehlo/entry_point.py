"""A module's main function, on a flat list of traced arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

from tpusim.importers.stablehlo.interpreter import Walk
from tpusim.importers.stablehlo.module import Block, tensors
from tpusim.importers.stablehlo.rule_table import RULES
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir.types import Shape
from tpusim.trace.tracer import Array


def input_types(main: Block) -> list[Shape]:
    """Tuples are flattened. Tokens and empty tensors are left out, as they are of the results."""
    kinds = tensors([parameter.type for parameter in main.parameters])
    return [Shape(*kind) for kind in kinds if not kind.is_empty]


def trace(main: Block, inputs: Sequence[Array]) -> list[Array]:
    def walked(*arrays: Array) -> list[Array]:
        arguments = _nested([parameter.type for parameter in main.parameters], iter(arrays))
        return list(_flat(Walk(RULES).run(main, arguments)))

    return with_ordered_zeros(walked, inputs)


def _nested(kind: Any, inputs: Iterator[Array]) -> Any:
    if isinstance(kind, list):
        return tuple(_nested(part, inputs) for part in kind)
    return None if kind is None or kind.is_empty else next(inputs)


def _flat(values: Sequence[Any]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, tuple):
            yield from _flat(value)
        elif value is not None:
            yield value
