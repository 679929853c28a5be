"""The compiled loop behind `casts.cast`: decode, change the kind of number, clamp, encode."""

import ml_dtypes
import numpy as np

from tpusim.jit import jit, pointer
from tpusim.numerics.codec import decode_run, encode_run
from tpusim.numerics.formats import BOOL, BOOL_CODE, UINT32_CODE, Format, HostArray
from tpusim.numerics.words import (
    Words,
    address_of,
    as_float,
    as_operand,
    as_word,
    float_to_int,
    float_to_uint,
    flushed,
)

_RUN_WORDS = 2048  # stays in the L1 cache from one step to the next


def convert(
    array: HostArray, source: Format, result: HostArray, target: Format, saturate: bool, exact: bool
) -> None:
    """Fill `result` from `array`. Both are contiguous and of one size.

    With `exact`, each word has a bit pattern in the target, NaNs and subnormals included.
    """
    limit, bounds = 0.0, (0, 0)
    if saturate and target.is_float:
        limit = float(ml_dtypes.finfo(target.dtype).max)  # type: ignore[no-untyped-call]
    elif saturate and target is not BOOL and not (source.is_float and target.bits == 32):
        bounds = target.minimum, target.maximum
    _convert(
        (array.ctypes.data, source.code, source.itemsize, source.is_float),
        (result.ctypes.data, target.code, target.itemsize, target.is_float),
        array.size,
        exact,
        np.float32(limit),
        bounds,
        np.empty(_RUN_WORDS, np.int32),
    )


@jit
def _convert(
    source: tuple[int, int, int, bool],
    target: tuple[int, int, int, bool],
    size: int,
    exact: bool,
    float_limit: np.float32,
    integer_bounds: tuple[int, int],
    scratch: Words,
) -> None:
    source_address, source_code, source_itemsize, from_float = source
    target_address, target_code, target_itemsize, to_float = target
    words, (low, high) = pointer(address_of(scratch, 0), np.int32), integer_bounds
    value_mask = 0xFFFFFFFF if source_code == UINT32_CODE else -1
    for start in range(0, size, _RUN_WORDS):
        count = min(_RUN_WORDS, size - start)
        decode_run(source_code, source_address + start * source_itemsize, scratch, 0, count)
        if from_float and target_code == BOOL_CODE:
            for i in range(count):
                words[i] = flushed(as_float(words[i])) != 0
        elif from_float and target_code == UINT32_CODE:
            for i in range(count):
                words[i] = float_to_uint(as_float(words[i]))
        elif from_float and not to_float:
            for i in range(count):
                words[i] = float_to_int(as_float(words[i]))
        elif to_float and source_code == UINT32_CODE:
            for i in range(count):
                words[i] = as_word(np.float32(np.uint32(words[i])))
        elif to_float and not from_float:
            for i in range(count):
                words[i] = as_word(np.float32(words[i]))
        elif to_float and not exact:
            for i in range(count):
                words[i] = as_operand(words[i])
        if float_limit:
            for i in range(count):
                value = as_float(words[i])
                value = float_limit if value > float_limit else value
                words[i] = as_word(-float_limit if value < -float_limit else value)
        elif high:
            for i in range(count):
                whole = words[i] & value_mask
                words[i] = low if whole < low else high if whole > high else whole
        encode_run(target_code, scratch, 0, target_address + start * target_itemsize, count)
