"""The compiled loop behind `casts.cast`: decode, change the kind of number, clamp, encode."""

import ml_dtypes
import numpy as np

from tpusim.jit import jit, pointer
from tpusim.numerics import codec
from tpusim.numerics.codec import Words, address_of, as_float, as_word, decode_run, encode_run
from tpusim.numerics.formats import BOOL_CODE, INT8, Format, HostArray

_RUN_WORDS = 2048  # stays in the L1 cache from one step to the next


def convert(
    array: HostArray, source: Format, result: HostArray, target: Format, saturate: bool
) -> None:
    """Fill `result` from `array`. Both are contiguous and of one size."""
    limit = 0.0
    if saturate and target.is_float:
        limit = float(ml_dtypes.finfo(target.dtype).max)  # type: ignore[no-untyped-call]
    _convert(
        (array.ctypes.data, source.code, source.itemsize, source.is_float),
        (result.ctypes.data, target.code, target.itemsize, target.is_float),
        array.size,
        np.float32(limit),
        saturate and target is INT8,
        np.empty(_RUN_WORDS, np.int32),
    )


@jit
def _convert(
    source: tuple[int, int, int, bool],
    target: tuple[int, int, int, bool],
    size: int,
    float_limit: np.float32,
    clamp_to_int8: bool,
    scratch: Words,
) -> None:
    source_address, source_code, source_itemsize, from_float = source
    target_address, target_code, target_itemsize, to_float = target
    words = pointer(address_of(scratch, 0), np.int32)
    for start in range(0, size, _RUN_WORDS):
        count = min(_RUN_WORDS, size - start)
        decode_run(source_code, source_address + start * source_itemsize, scratch, 0, count)
        if from_float and target_code == BOOL_CODE:
            for i in range(count):
                words[i] = codec.flushed(as_float(words[i])) != 0
        elif from_float and not to_float:
            for i in range(count):
                words[i] = codec.float_to_int(as_float(words[i]))
        elif to_float and not from_float:
            for i in range(count):
                words[i] = as_word(np.float32(words[i]))
        if float_limit:
            for i in range(count):
                value = as_float(words[i])
                value = float_limit if value > float_limit else value
                words[i] = as_word(-float_limit if value < -float_limit else value)
        elif clamp_to_int8:
            for i in range(count):
                words[i] = min(max(words[i], np.int32(-128)), np.int32(127))
        encode_run(target_code, scratch, 0, target_address + start * target_itemsize, count)
