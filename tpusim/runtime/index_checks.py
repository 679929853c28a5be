"""Warns of an index that NumPy would refuse, and that the machine clamps or ignores."""

from collections.abc import Callable, Iterator

import numpy as np

from tpusim.ir import IndexingSource, Op, Value, ops
from tpusim.ir.source_locations import warn
from tpusim.numerics.formats import HostArray
from tpusim.trace.numpy.indexing import out_of_bounds


def check_indices(fusion: Op, read: Callable[[Value], HostArray | None]) -> None:
    """`read` gives None for an unknown value."""
    for op, index, size in _indices(fusion):
        if (found := read(index)) is not None:
            # Tracing has added the size to a negative index.
            for wrong in np.asarray(found)[(found < 0) | (found >= size)][:1].tolist():
                warn(out_of_bounds(wrong - size * (wrong < 0), size), op.source)


def _indices(fusion: Op) -> Iterator[tuple[Op, Value, int]]:
    """Each operand that indexes as NumPy does, with the op that uses it and its axis's size."""
    (body,) = fusion.regions
    for op in body.ops:
        if isinstance(op, ops.Indexed) and isinstance(op.source, IndexingSource):
            for index, size in zip(op.indices, op.operands[0].type.shape, strict=False):
                if index in body.parameters:
                    yield op, fusion.operands[body.parameters.index(index)], size
