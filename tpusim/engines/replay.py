"""Plays a kernel's event log on demand. A run keeps no log, since that would grow with its grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.event_log import Sink
from tpusim.engines.fast import keep_in_step
from tpusim.engines.fast.timing_pass import Timing
from tpusim.ir import ops
from tpusim.ir.graph import Space


@dataclass(frozen=True, eq=False)
class Replay:
    program: Program
    spans: list[Span]
    arrays: tuple[NDArray[Any] | None, ...]  # copies of the inputs that can steer the kernel

    def play(self, sink: Sink) -> None:
        """Give `sink` the log, a batch at a time. A core's events of one kind come in order."""
        kernel, inputs = self.program.kernel, len(self.program.kernel.inputs)
        arrays: list[Any] = [*self.arrays, *[None] * len(kernel.outputs)]
        if any(array is None for array in self.arrays) or not _reads_computed_scalars(self.program):
            Timing(self.program, self.spans, arrays, sink=sink).advance()
            return
        from tpusim.engines.fast.value_pass import team

        arrays[inputs:] = [
            np.zeros(out.array.type.shape, out.array.type.dtype) for out in kernel.outputs
        ]
        share_aliases(kernel.aliases, arrays, inputs)
        timing = Timing(self.program, self.spans, arrays, lockstep=True, sink=sink)
        keep_in_step(timing, team(self.program, self.spans, arrays), prints=False)


def make_replay(
    program: Program, spans: list[Span], inputs: Sequence[NDArray[Any] | None]
) -> Replay:
    in_smem = {
        op.windows[0].buffer
        for op in program.symbols.ops
        if isinstance(op, ops.DmaStart) and op.windows[1].buffer.space is Space.SMEM
    }
    everything = _reads_computed_scalars(program)
    kept = [
        array.copy() if array is not None and (everything or operand.array in in_smem) else None
        for operand, array in zip(program.kernel.inputs, inputs, strict=True)
    ]
    return Replay(program, spans, tuple(kept))


def share_aliases(aliases: Sequence[tuple[int, int]], arrays: list[Any], inputs: int) -> None:
    """An aliased output starts as a copy of its input, and then stands for both."""
    for source, target in aliases:
        if (output := arrays[inputs + target]) is not None:
            output[...], arrays[source] = arrays[source], output


def _reads_computed_scalars(program: Program) -> bool:
    symbols = program.symbols
    return any(
        op.windows[0].buffer.space is not Space.SMEM or op.windows[0].buffer in symbols.opaque
        for op in symbols.ops
        if isinstance(op, ops.Load) and op.result.is_scalar
    )
