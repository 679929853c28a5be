"""The order in which a reduction combines its elements, which follows the shape of a vreg.

Element `i` is accumulated, in order, into partial result `i % width`. The partials are then
combined by halving: `i` with `i + width / 2`, and so on down to one. The width is 128 along the
last axis, 8 along the one before it, and 1 along the others.
"""

import numpy as np

from tpusim.jit import inlined, pointer
from tpusim.numerics.alu import FLOAT_CODES, Function, evaluate_run
from tpusim.numerics.words import as_operand

_IDENTITIES = {  # for f32, int32 and uint32; adding −0 changes nothing, not even a zero's sign
    "add": (-0.0, 0, 0),
    "multiply": (1.0, 1, 1),
    "maximum": (-np.inf, -(2**31), 0),
    "minimum": (np.inf, 2**31 - 1, -1),
}


def identity_word(function: Function) -> int:
    on_floats, signed, unsigned = _IDENTITIES[function.name]
    if function.on_floats:
        return int(np.float32(on_floats).view(np.int32))
    return unsigned if function.unsigned else signed


def accumulator_count(axis: int, ndim: int) -> int:
    return {-1: 128, -2: 8}.get(axis - ndim, 1)


@inlined
def reduce_words(
    code: int, out: int, source: int, length: int, width: int, inner: int, scratch: int
) -> None:
    """Reduce `length` rows of `inner` words to one. `scratch` holds `width` such rows.

    `out`, `source` and `scratch` are addresses. A partial that no element reaches is left out,
    which gives the same bits as the identity that the machine puts there.
    """
    chunk, total = width * inner, length * inner
    for i in range(min(chunk, total)):
        pointer(scratch, np.int32)[i] = pointer(source, np.int32)[i]
    for start in range(chunk, total, chunk):
        evaluate_run(code, scratch, scratch, source + 4 * start, scratch, min(chunk, total - start))
    while chunk > inner:
        total, chunk = min(total, chunk), chunk // 2
        evaluate_run(code, scratch, scratch, scratch + 4 * chunk, scratch, max(total - chunk, 0))
    for i in range(inner if length == 1 and code < FLOAT_CODES else 0):  # no ALU has flushed it
        pointer(scratch, np.int32)[i] = as_operand(pointer(scratch, np.int32)[i])
    for i in range(inner):
        pointer(out, np.int32)[i] = pointer(scratch, np.int32)[i]
