"""What a processing element does in a cycle: one multiply-add a lane, and perhaps a switch."""

import numpy as np

from tpusim.jit import inlined
from tpusim.mxu.runs import copy_run, fma_run
from tpusim.mxu.state import ACTIVE, HOLD_SUMS, HOLD_WEIGHTS, MOVING, SHADOW, Floats
from tpusim.numerics.codec import as_float, as_word, canonical, flushed


@inlined
def multiply_add(
    mode: int, pes: Floats, lane: int, k: int, first: int, stop: int, activations: Floats
) -> None:
    """Clock one lane of PE(k, first) to PE(k, stop − 1), before the row above is clocked."""
    held, above, moving = pes[ACTIVE, k + 1], pes[MOVING + lane, k], pes[MOVING + lane, k + 1]
    if mode == HOLD_WEIGHTS:
        fma_run(moving, activations, held, above, first, stop)
        return
    copy_run(above, first, moving, first, stop - first)
    if mode == HOLD_SUMS:
        fma_run(held, activations, moving, held, first, stop)
    else:
        # An unsigned index needs no test for wrapping round, which lets the loop vectorise.
        for c in range(np.uint64(first), np.uint64(stop)):
            held[c] = as_float(as_word(held[c]) + np.int32(activations[c] * moving[c]))


@inlined
def switch(mode: int, pes: Floats, k: int, c: int) -> None:
    """Take up the next weight from the shadow register, or leave the finished sum there."""
    source, target = (SHADOW, ACTIVE) if mode == HOLD_WEIGHTS else (ACTIVE, SHADOW)
    pes[target, k + 1, c] = pes[source, k + 1, c]
    pes[source, k + 1, c] = 0


@inlined
def emit(value: np.float32) -> np.int32:
    """The word for a sum that leaves the mesh: zero or a subnormal is +0, and NaN is canonical."""
    return np.int32(canonical(flushed(value) + np.float32(0)))
