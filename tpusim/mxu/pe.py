"""What a processing element does in a cycle: one multiply-add a lane, and perhaps a switch."""

import numpy as np

from tpusim.jit import inlined
from tpusim.mxu.mesh_state import ACTIVE, HOLD_SUMS, HOLD_WEIGHTS, MOVING, SHADOW, Bf16Bits, Floats
from tpusim.mxu.vector_runs import copy_run, fma_run
from tpusim.numerics.words import as_float, as_word, canonical, flushed


@inlined
def pass_sums(
    sums: Floats, weights: Bf16Bits, rings: Bf16Bits, k: int, head: int, first: int, stop: int
) -> None:
    """Where weights stay, clock one lane of PE(k, first) to PE(k, stop − 1).

    `sums` are those that the row above held, and become this row's.
    """
    row = np.uint64(k)  # an unsigned index needs no test for wrapping round
    fma_run(sums, rings[row], head + k, weights[row], sums, first, stop)


@inlined
def hold_sums(
    mode: int, pes: Floats, rings: Bf16Bits, lane: int, k: int, head: int, first: int, stop: int
) -> None:
    """The same, where sums stay. The row above must not have been clocked yet."""
    held, above, moving = pes[ACTIVE, k + 1], pes[MOVING + lane, k], pes[MOVING + lane, k + 1]
    copy_run(above, first, moving, first, stop - first)
    if mode == HOLD_SUMS:
        fma_run(held, rings[k], head + k, moving, held, first, stop)
        return
    activations = rings[k, head + k :]
    for c in range(np.uint64(first), np.uint64(stop)):
        product = as_float(np.int32(activations[c]) << 16) * moving[c]
        held[c] = as_float(as_word(held[c]) + np.int32(product))


@inlined
def switch(mode: int, pes: Floats, weights: Bf16Bits, k: int, c: int) -> None:
    """Take up the next weight from the shadow register, or leave the finished sum there."""
    if mode == HOLD_WEIGHTS:
        weights[k, c], pes[SHADOW, k + 1, c] = as_word(pes[SHADOW, k + 1, c]) >> 16, 0
    else:
        pes[SHADOW, k + 1, c], pes[ACTIVE, k + 1, c] = pes[ACTIVE, k + 1, c], 0


@inlined
def output_word(value: np.float32) -> np.int32:
    """The word for a sum that leaves the mesh: zero or a subnormal is +0, and NaN is canonical."""
    return np.int32(canonical(flushed(value) + np.float32(0)))
