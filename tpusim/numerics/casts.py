"""Whole arrays: into the dtypes that the machine takes, and from one format to another."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tpusim.errors import Error
from tpusim.host import in_threads, require_memory
from tpusim.numerics.formats import INT32, Format, HostArray, format_of, keeps_words

SMALLEST_NORMAL = 2.0**-126  # of f32 and bf16

_CHUNK_ELEMENTS = 1 << 20  # a thread's share at a time: under a millisecond


def admit(array: ArrayLike) -> HostArray:
    """`array` as the machine takes it: C-contiguous, aligned, native, and in one of its formats.

    Wider floats become float32 and wider integers int32. Nothing is copied without need.
    """
    array = _as_array(array)
    fmt = format_of(array.dtype)
    if array.dtype == fmt.dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    require_memory(array.size * fmt.itemsize, f"a {fmt} array of shape {array.shape}")
    if fmt is INT32 and array.size and not np.can_cast(array.dtype, np.int32):
        for extreme in (int(array.min()), int(array.max())):
            if not -(2**31) <= extreme < 2**31:
                raise Error(
                    f"the {array.dtype.name} value {extreme} does not fit in int32, the machine's "
                    "widest integer; scale the array down or convert it to float32"
                )
    with np.errstate(all="ignore"):
        return array.astype(fmt.dtype, order="C")


def cast(array: ArrayLike, dtype: DTypeLike | Format, *, saturate: bool = False) -> HostArray:
    """A new array of `dtype`, with the values that the machine's own cast gives.

    Floats round to nearest even, and truncate on their way to an integer. With `saturate`, a value
    out of range becomes the nearest finite one, instead of overflowing or wrapping.
    """
    array = _as_array(array)
    source, target = format_of(array.dtype), format_of(dtype)
    require_memory(array.size * target.itemsize, f"a {target} array of shape {array.shape}")
    result = np.empty(array.shape, target.dtype)
    if array.size:
        in_threads(lambda pair: _cast_chunk(*pair, source, target, saturate), _split(array, result))
    return result


def from_words(words: HostArray, fmt: Format) -> HostArray:
    """A new array of the elements whose words these are: the inverse of a cast to `fmt.wide`."""
    from tpusim.numerics.convert import convert  # imports Numba

    result = np.empty(words.shape, fmt.dtype)
    convert(np.ascontiguousarray(words), fmt.wide, result, fmt, saturate=False, exact=True)
    return result


def flushed(array: HostArray) -> HostArray:
    """Flush each float below f32's normal range to a zero of its sign. Copies only if need be."""
    if array.dtype not in (np.float32, np.float64):
        return array
    tiny = (np.abs(array) < SMALLEST_NORMAL) & (array != 0)
    return np.where(tiny, np.copysign(array.dtype.type(0), array), array) if tiny.any() else array


def _as_array(array: ArrayLike) -> HostArray:
    try:
        return np.asarray(array)
    except (TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise Error(f"not an array ({reason}); pass a NumPy array of numbers") from None


def _split(array: HostArray, result: HostArray) -> list[tuple[HostArray, HostArray]]:
    """Matching views of both arrays, each at most a chunk. Those of `result` are contiguous."""
    if array.size <= _CHUNK_ELEMENTS:
        return [(array, result)]
    step = _CHUNK_ELEMENTS // (array.size // len(array))
    if step == 0:
        return [pair for rows in zip(array, result, strict=True) for pair in _split(*rows)]
    return [(array[i : i + step], result[i : i + step]) for i in range(0, len(array), step)]


def _cast_chunk(
    chunk: HostArray, result: HostArray, source: Format, target: Format, saturate: bool
) -> None:
    chunk = admit(chunk)
    if source is target and not (saturate and source.is_float):
        result[...] = chunk
        return
    from tpusim.numerics.convert import convert  # imports Numba

    convert(chunk, source, result, target, saturate, keeps_words(source, target))
