"""`x.view(dtype)`: the same bytes in another dtype, as they lie in NumPy's memory."""

import operator
from functools import reduce

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import BOOL, UINT32, UNSIGNED
from tpusim.trace.data_movement import bitcast
from tpusim.trace.promotion import as_array, named_format
from tpusim.trace.tracer import Array, DTypeLike, DuckArray


def view(x: Array, dtype: DTypeLike) -> Array:
    """Another item size scales the last axis, low bytes first. A 4-bit element fills a byte."""
    source, target = x.type.format, named_format(dtype)
    if source is target or (source.bits == target.bits and BOOL not in (source, target)):
        return bitcast(x, target)
    old, new = source.itemsize, target.itemsize
    if old != new and (not x.ndim or x.shape[-1] * old % new):
        raise Error(f"cannot view {x.type} as {target}: its last axis must hold whole elements")
    words = (x if source is BOOL else bitcast(x, UNSIGNED[source.bits])).astype(UINT32)
    if new < old:
        parts: DuckArray = np.stack([words >> 8 * at for at in range(0, old, new)], axis=-1)
        words = as_array(parts).reshape(*x.shape[:-1], -1)
    elif (count := new // old) > 1:
        words = reduce(operator.or_, (words[..., i::count] << 8 * old * i for i in range(count)))
    bits = words.astype(UNSIGNED[target.bits])
    return bits.astype(BOOL) if target is BOOL else bitcast(bits, target)
