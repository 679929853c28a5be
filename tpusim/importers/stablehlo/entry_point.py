"""Calls a module's main function on a flat list of traced arrays."""

from collections.abc import Iterator, Sequence

from tpusim.importers.stablehlo.module import Block, Devices, Type, Variable, tensors
from tpusim.importers.stablehlo.replicas import is_per_device, on_each_device
from tpusim.importers.stablehlo.rule_table import RULES
from tpusim.importers.stablehlo.translator import HloValue, Translator
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir.types import Shape
from tpusim.trace.donation import donate
from tpusim.trace.tracer import Array


def input_types(main: Block) -> list[Shape]:
    """Tuples are flattened. Tokens and empty tensors are left out, as they are of the results."""
    return _types(main.parameters)


def _types(variables: Sequence[Variable]) -> list[Shape]:
    kinds = tensors([variable.type for variable in variables])
    return [Shape(*kind) for kind in kinds if not kind.is_empty]


def trace(main: Block, inputs: Sequence[Array]) -> list[Array]:
    def on_devices(devices: Devices, arrays: Sequence[Array]) -> list[Array]:
        leaves = iter(arrays)
        arguments = [_unflatten(parameter.type, leaves) for parameter in main.parameters]
        return list(_flatten(Translator(RULES, devices).run(main, arguments)))

    def translated(*arrays: Array) -> list[Array]:
        if not is_per_device(main):
            return on_devices(main.devices, arrays)
        ranks = [kind.ndim for kind in _types(main.results)]
        return on_each_device(main, on_devices, arrays, input_types(main), ranks)

    leaves = iter(inputs)
    for parameter in main.parameters:
        arrays = list(_flatten([_unflatten(parameter.type, leaves)]))
        donate(arrays if parameter in main.donated else ())
    return with_ordered_zeros(translated, inputs)


def _unflatten(kind: Type, inputs: Iterator[Array]) -> HloValue:
    if isinstance(kind, list):
        return tuple(_unflatten(part, inputs) for part in kind)
    return None if kind is None or kind.is_empty else next(inputs)


def _flatten(values: Sequence[HloValue]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, tuple):
            yield from _flatten(value)
        elif value is not None:
            yield value
