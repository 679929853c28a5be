"""The host's arrays for a launch: stand-ins for inputs that are shapes, and memory for outputs."""

from collections.abc import Sequence

import numpy as np

from tpusim import host
from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.compiler.vliw.program import Program
from tpusim.engines.kernel_launch import Arrays
from tpusim.engines.replay import replayed_inputs
from tpusim.ir import Shape, Space
from tpusim.numerics.formats import HostArray


def with_stand_ins(launch: Launch, given: Arrays, *, is_fusion: bool) -> Arrays:
    """Where a gather's or a scatter's indices are shapes, uniform ones stand in. A slice whose
    start is a shape starts at 0, and a ragged dot's rows are spread evenly over its groups."""
    inputs, lengths, arrays = launch.kernel.inputs, launch.lengths, list(given)
    for place, length in enumerate(lengths, -len(lengths)):
        if arrays[place] is None:
            count = inputs[place].array.type.size
            host.require_memory(4 * count, "drawing indices")
            arrays[place] = np.random.default_rng(0).integers(length, size=count, dtype=np.int32)
    if launch.ragged_rows and arrays[2] is None:
        groups = inputs[2].array.type.size
        ends = np.arange(groups + 1) * launch.ragged_rows // groups
        arrays[2] = np.diff(ends).astype(np.int32)
    for place, operand in enumerate(inputs if is_fusion else ()):
        if arrays[place] is None and operand.block.space is Space.SMEM:
            arrays[place] = zeros(operand.array.type)
    return [reshaped(x, operand.array.type) for x, operand in zip(arrays, inputs, strict=True)]


def overwritable(
    program: Program, inputs: Arrays, callers: Sequence[HostArray]
) -> dict[int, HostArray]:
    """For aliased outputs, the inputs that the host too can update with no copy. The program is
    done with them all, but the caller keeps its own, and a replay may need the old elements."""
    replayed = replayed_inputs(program)
    return {
        target: array
        for source, target in program.kernel.aliases
        if (array := inputs[source]) is not None
        and array.flags.carray
        and not replayed[source]
        and not any(np.may_share_memory(array, x) for x in callers)
    }


def zeros(kind: Shape) -> HostArray:
    host.require_memory(kind.size * kind.format.itemsize, f"an array of {kind}")
    return np.zeros(kind.shape, kind.dtype)


def reshaped(array: HostArray | None, kind: Shape) -> HostArray | None:
    return None if array is None else array.reshape(kind.shape)
