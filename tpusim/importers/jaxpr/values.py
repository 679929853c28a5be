"""What stands for a jaxpr's variables while it is traced again.

Most are `Array`s, and a kernel's refs are `Ref`s. A uint32 is the int32 with the same bits, a
random key is a pair of those, and an array with no elements stays a NumPy array.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from tpusim.errors import Error
from tpusim.ir.builder import active
from tpusim.numerics.formats import FORMATS, Format, format_of
from tpusim.trace.data_movement import broadcast_to, reshape
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array

_NARROWED = ("float64", "int64", "uint32")
_FORMATS = {fmt.dtype.name: fmt for fmt in FORMATS} | {name: format_of(name) for name in _NARROWED}

# The dtypes that only an argument may have, and what stands in for each.
STAND_INS = {"float16": "float32", **dict.fromkeys(("uint8", "int16", "uint16", "uint64"), "int32")}
# Such an argument may pass through these on its way to a cast.
LAYOUTS = {"reshape", "squeeze", "transpose", "rev", "slice", "broadcast_in_dim", "concatenate"}


class Key(NamedTuple):
    """The two words of each Threefry key in an array."""

    high: Any
    low: Any


class Reshaped(Array):
    """A block that remembers the block, or the scalar, that it only lays out anew.

    JAX drops a reduced axis and then puts it back. On the machine each step would be a transpose,
    so the second starts again from `origin`, and the compiler drops the first.
    """

    def __init__(self, array: Array, origin: Array) -> None:
        super().__init__(array.value)
        self.origin = origin


def origin_of(x: Array) -> Array:
    return x.origin if isinstance(x, Reshaped) else x


def reshaped(x: Array, shape: Any) -> Array:
    """`x` in a shape with as many elements or, if it is one scalar throughout, in any shape."""
    origin = origin_of(x)
    result = reshape(origin, shape) if origin.ndim else broadcast_to(origin, shape)
    return Reshaped(result, origin) if active().in_kernel and result.ndim else result


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_unsigned(aval: Any) -> bool:
    return isinstance(aval, ShapedArray) and aval.dtype.name == "uint32"


def is_empty(x: Any) -> bool:
    return 0 in getattr(x, "shape", ())


def format_for(dtype: Any) -> Format:
    if dtype.name not in _FORMATS:
        raise Error(
            f"the machine has no dtype {dtype.name}; use float32, bfloat16, float8_e4m3fn, "
            "float8_e5m2, int32, int8 or bool"
        )
    return _FORMATS[dtype.name]


def as_held(aval: Any) -> Any:
    return (
        aval.update(dtype=np.dtype(STAND_INS[aval.dtype.name]))
        if aval.dtype.name in STAND_INS
        else aval
    )


def require_threefry(dtype: Any) -> None:
    if dtype.name != "key<fry>":
        raise Error(f"random keys of type {dtype.name} are not supported; use threefry2x32 keys")


def from_constant(constant: Any, aval: Any) -> Any:
    if not hasattr(aval, "dtype") or isinstance(constant, jax.Ref):
        raise Error(f"a program cannot capture {aval}; pass it an array")
    if is_key(aval.dtype):
        require_threefry(aval.dtype)
        words = np.asarray(jax.random.key_data(constant)).view(np.int32)
        return conformed(Key(words[..., 0], words[..., 1]), aval)
    array = np.asarray(constant, aval.dtype)
    if array.dtype == np.uint32:
        array = array.view(np.int32)
    return conformed(array, aval)


def conformed(x: Any, aval: Any) -> Any:
    """A rule's result, with the type that JAX gives it."""
    if is_empty(aval):
        return np.empty(aval.shape, np.int32 if is_key(aval.dtype) else aval.dtype)
    if is_key(aval.dtype):
        require_threefry(aval.dtype)
        return Key(*(broadcast_to(word, aval.shape) for word in x))
    fmt = format_for(aval.dtype)
    if isinstance(x, Array) and x.type.format is fmt and x.shape == aval.shape:
        return x
    return Array(as_value(x, fmt, aval.shape))


def zeros(aval: Any) -> Any:
    return conformed(Key(0, 0) if is_key(aval.dtype) else 0, aval)
