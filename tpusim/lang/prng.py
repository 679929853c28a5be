"""A core's random numbers. Its state is a key of two words, which each draw replaces."""

import math
from collections.abc import Iterable

from tpusim.errors import Error
from tpusim.ir import Buffer, Shape, Space
from tpusim.ir.builder import active
from tpusim.lang.packing import on_words
from tpusim.lang.refs import Ref
from tpusim.numerics.formats import INT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

# A kernel that draws before it seeds reads this unwritten, and the fault gives its name.
_KEY = Buffer("(the key that prng_seed sets)", Shape(2, INT32), Space.SMEM, "temporary")


def prng_seed(*seeds: ArrayLike) -> None:
    """Start this core's random stream from some integer scalars. It goes on over grid steps."""
    key, words = _key(), list(map(as_array, seeds))
    if not words or any(x.shape or x.type.format.is_float for x in words):
        raise Error(f"prng_seed takes one or more integer scalars, not {[x.type for x in words]}")
    low = high = as_array(0)
    for word in words:
        low, high = _next_key(low ^ word.astype(INT32.dtype), high)
    key[0], key[1] = low, high


def prng_random_bits(shape: int | Iterable[int]) -> Array:
    """The next int32 block of this core's random stream."""
    key, kind = _key(), Shape(shape, INT32)
    low, high = key[0], key[1]
    key[0], key[1] = _next_key(low, high)
    if not kind.ndim:
        return on_words("random", 0, low, high)
    rows, columns = math.prod(kind.shape[:-1]), kind.shape[-1]
    column_keys = hlo.iota((1, columns), 1) ^ low
    return reshape(on_words("random", hlo.iota((rows, columns), 0), column_keys, high), kind.shape)


def _key() -> Ref:
    if not active().in_kernel:
        raise Error("a core's random numbers are drawn inside a kernel's body")
    return Ref(_KEY)


def _next_key(low: Array, high: Array) -> tuple[Array, Array]:
    """From two rows of the stream that no block has."""
    return on_words("random", -1, low, high), on_words("random", -2, low, high)
