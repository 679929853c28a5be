"""The values of a jaxpr's variables during translation.

Most are `Array`s, and a kernel's refs are `Ref`s. A random key is a pair of uint32 arrays, and an
array with no elements stays a NumPy array.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray

from tpusim.errors import Error
from tpusim.importers.jaxpr.jax_internals import AbstractRef
from tpusim.ir import Shape, Value
from tpusim.ir.builder import active
from tpusim.numerics.formats import F32, FORMATS, INT32, UINT32, Format, HostArray
from tpusim.trace.data_movement import broadcast_to, reshape
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array, ShapeLike, Traced

NARROWED = {"float64": F32, "int64": INT32, "uint64": UINT32}
DMA_SEMAPHORE = "dma_sem"  # the dtype of one that passes between kernels
_FORMATS = {fmt.dtype.name: fmt for fmt in FORMATS} | NARROWED | {DMA_SEMAPHORE: INT32}

# The dtypes of keys. Pallas' seed a TPU's generator, and its stateful ones draw on as it stands.
THREEFRY_KEY, PALLAS_KEY, STATEFUL_KEY = "key<fry>", "key<pl>", "key<_pl_stateful>"

Word = TypeVar("Word", covariant=True)
Words = TypeVar("Words", Array, HostArray)


class Key(NamedTuple, Generic[Word]):
    """An array of random keys, as one array for each of their two 32-bit words."""

    high: Word
    low: Word


JaxValue = Traced | Key[Traced] | HostArray


class Reshaped(Array):
    """A block in a kernel that remembers the block, or the scalar, that it was reshaped from.

    JAX drops a reduced axis and then puts it back. On the machine each step would be a transpose,
    so the second starts again from `origin`, and the compiler drops the first.
    """

    def __init__(self, array: Array, origin: Array) -> None:
        super().__init__(array.value)
        self.origin = origin


def origin_of(x: Array) -> Array:
    return x.origin if isinstance(x, Reshaped) else x


def reshaped(x: Array, shape: ShapeLike) -> Array:
    """Reshape the origin of `x`, or broadcast it if it is a scalar."""
    origin = origin_of(x)
    result = reshape(origin, shape) if origin.ndim else broadcast_to(origin, shape)
    return Reshaped(result, origin) if active().in_kernel and result.ndim else result


def is_key(dtype: object) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def key_words(keys: jax.Array) -> HostArray:
    """The words of concrete keys, along a last axis."""
    require_two_words(keys)
    return np.asarray(jax.random.key_data(keys)).reshape(*keys.shape, 2)


def wrap_keys(words: HostArray, dtype: jax.typing.DTypeLike) -> jax.Array:
    """The inverse of `key_words`."""
    shape = (*words.shape[:-1], *dtype._impl.key_shape)
    return jax.random.wrap_key_data(words.astype(np.uint32).reshape(shape), impl=dtype._impl)


def unpack_keys(words: Words) -> Key[Words]:
    return Key(words[..., 0], words[..., 1])


def require_two_words(keys: ShapedArray | jax.ShapeDtypeStruct | jax.Array) -> None:
    if keys.dtype.itemsize != 8 and (name := keys.dtype.name) != STATEFUL_KEY:
        raise Error(f"random keys of type {name} are not supported; use threefry2x32 keys")


def is_empty(x: object) -> bool:
    return 0 in getattr(x, "shape", ())


def format_for(aval: ShapedArray) -> Format:
    return _format_of(aval.dtype)


@cache  # NumPy works out a dtype's name in Python
def _format_of(dtype: np.dtype[np.generic]) -> Format:
    if dtype.name not in _FORMATS:
        raise _no_dtype(dtype)
    return _FORMATS[dtype.name]


def dtype_errors(avals: Iterable[AbstractValue]) -> list[Error]:
    """An error for each array or ref whose NumPy dtype the machine lacks."""
    dtypes = [getattr(aval, "dtype", None) for aval in avals if not is_empty(aval)]
    return [_no_dtype(x) for x in dtypes if isinstance(x, np.dtype) and x.name not in _FORMATS]


def _no_dtype(dtype: np.dtype[np.generic]) -> Error:
    fix = "keep the real and imaginary parts as two arrays of float32"
    if not jax.dtypes.issubdtype(dtype, np.complexfloating):
        is_float = jax.dtypes.issubdtype(dtype, np.floating)
        fix = f"use one of {', '.join(x.dtype.name for x in FORMATS if x.is_float == is_float)}"
    return Error(f"the machine has no dtype {dtype}; {fix}")


def from_constant(constant: jax.typing.ArrayLike, aval: AbstractValue) -> JaxValue:
    if not hasattr(aval, "dtype") or isinstance(constant, jax.Ref):
        raise Error(f"a program cannot capture {aval}; pass it an array")
    if is_key(aval.dtype):
        return cast_to_aval(unpack_keys(key_words(constant)), aval)
    return cast_to_aval(np.asarray(constant, aval.dtype), aval)


def cast_to_aval(x: Any, aval: ShapedArray) -> JaxValue:
    """Cast and broadcast a rule's result to the type that JAX declares for it."""
    if isinstance(aval, AbstractRef):
        return cast(JaxValue, x)
    if is_empty(aval):
        return np.empty(aval.shape, np.uint32 if is_key(aval.dtype) else aval.dtype)
    if is_key(aval.dtype):
        require_two_words(aval)
        return Key(*(Array(as_value(word, UINT32, aval.shape)) for word in x))
    fmt = format_for(aval)
    if isinstance(x, Array) and x.type.format is fmt and x.shape == aval.shape:
        return x
    return Array(as_value(x, fmt, aval.shape))


def zeros(aval: ShapedArray) -> JaxValue:
    return cast_to_aval(Key(0, 0) if is_key(aval.dtype) else 0, aval)


def placeholder(aval: ShapedArray) -> JaxValue:
    """Unlike zeros it is not a constant, so no branch that depends on it is left out."""
    if is_empty(aval):
        return zeros(aval)
    array = Array(Value(Shape(aval.shape, UINT32 if is_key(aval.dtype) else format_for(aval))))
    return Key(array, array) if is_key(aval.dtype) else array
