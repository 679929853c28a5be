"""Recognises a model that traces as it did before, so that it need not be compiled again.

A program may read anything, so it is traced at each run. But a model's graph refers to its weights
and does not hold their values, so it is small, and quick to compare with an earlier one.
"""

from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from tpusim.ir import Region, Value, ops
from tpusim.numerics.formats import HostArray
from tpusim.trace.arguments import Program
from tpusim.trace.context import Target

_KEPT = 2  # for each program, and only for as long as it lives
_MAX_COMPARED_BYTES = 1 << 20

_recent: WeakKeyDictionary[Program, dict[Hashable, Region]] = WeakKeyDictionary()


def earlier_twin(program: Program, region: Region, target: Target) -> Region:
    """The same graph from an earlier run of the program, or else this one."""
    if not any(isinstance(op, ops.Weight) for op in region.ops):
        return region
    with suppress(TypeError):  # a program that takes no weak references is not remembered
        known = _recent.setdefault(program, {})
        key = target, _signature(region, {})
        known[key] = region = known.pop(key, region)
        for stale in list(known)[:-_KEPT]:
            known.pop(stale, None)
    return region


def forget_traces() -> None:
    _recent.clear()


def _signature(region: Region, numbers: dict[Value, int]) -> Hashable:
    def numbered(values: tuple[Value, ...]) -> tuple[int, ...]:
        return tuple([numbers.setdefault(value, len(numbers)) for value in values])

    rows: list[object] = [numbered(region.parameters), *(x.type for x in region.parameters)]
    for op in region.ops:
        attributes = [getattr(op, name) for name in op.attribute_names]
        rows += [type(op), op.source, numbered(op.operands), numbered(op.results)]
        is_copy = isinstance(op, ops.Literal)
        rows += [_array_key(x, is_copy) if isinstance(x, np.ndarray) else x for x in attributes]
        rows += [_signature(inner, numbers) for inner in op.regions]
    return *rows, numbered(region.results)


def _array_key(array: HostArray, is_copy: bool) -> Hashable:
    """A small copy is known by its values. Any other array is known by its memory, which the
    earlier graph keeps alive, and reads afresh at each run."""
    is_copy = is_copy or (array.flags.owndata and not array.flags.writeable)
    if is_copy and array.nbytes <= _MAX_COMPARED_BYTES:
        return array.tobytes()
    return array.ctypes.data, array.strides
