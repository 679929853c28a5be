"""The rules of random numbers: JAX's keys, which match JAX bit for bit, and a TPU's generator."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax.core import ShapedArray

from tpusim.importers.jaxpr.jax_internals import JaxprEqnContext
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Traits, Translator, rules, without_parameters
from tpusim.importers.jaxpr.values import (
    PALLAS_KEY,
    STATEFUL_KEY,
    THREEFRY_KEY,
    JaxValue,
    Key,
    unpack_keys,
)
from tpusim.ir.builder import active
from tpusim.lang import prng
from tpusim.numerics.formats import UINT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import reshape
from tpusim.trace.numpy.float_bits import MAGNITUDE
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray

# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA

Avals = Sequence[ShapedArray]


def threefry(high: Array, low: Array, first: Array | int, second: Array | int) -> Key[Array]:
    schedule = (high, low, high ^ low ^ _PARITY)
    x, y = first + high, second + low
    for number in range(1, 6):
        for by in _ROTATIONS[(number - 1) % 2]:
            x, y = _round(x, y, by)
        x, y = x + schedule[number % 3], y + (schedule[(number + 1) % 3] + number)
    return Key(x, y)


def _round(x: Array, y: Array, rotation: int) -> Key[Array]:
    x = x + y
    return Key(x, (y << rotation | y >> 32 - rotation) ^ x)


def iota_2x32_shape(shape: Sequence[int], **_: object) -> tuple[int, Array]:
    """Each element's flat index, as a high and a low word."""
    if math.prod(shape) > MAGNITUDE:
        raise unsupported("drawing 2**31 random numbers at once", "split the key, and draw fewer")
    number: Array | int = 0
    for axis, size in enumerate(shape):
        number = number * size + hlo.iota(shape, axis)
    return 0, as_array(number, UINT32)


def _hash_counters(key: Key[Array], shape: Sequence[int], context: JaxprEqnContext) -> Key[Array]:
    """For each key, the hash of each element's flat index in an array of `shape`."""
    with context.manager:
        is_partitionable = jax.config.jax_threefry_partitionable
    if not is_partitionable:
        raise unsupported(
            "this way of counting random numbers", "leave jax_threefry_partitionable on"
        )
    high, low = (reshape(x, x.shape + (1,) * len(shape)) if x.ndim else x for x in key)
    return threefry(high, low, *iota_2x32_shape(shape))


def random_seed(
    seed: Array, avals_in: Avals, out: ShapedArray, translator: Translator, **_: object
) -> JaxValue | Key[Array | int]:
    low = seed.astype(np.int32)
    if out.dtype.name == THREEFRY_KEY:
        return Key(low >> 31 if avals_in[0].dtype == np.int64 else 0, low)
    if out.dtype.name in (PALLAS_KEY, STATEFUL_KEY):
        return Key(low, low)
    return unpack_keys(_by_implementation(out.dtype._impl.seed, translator, [seed], avals_in))


def random_split(
    key: Key[Array],
    shape: Sequence[int],
    avals_in: Avals,
    context: JaxprEqnContext,
    translator: Translator,
    **_: object,
) -> Key[Array]:
    if (dtype := avals_in[0].dtype).name == THREEFRY_KEY:
        return _hash_counters(key, shape, context)
    if dtype.name in (PALLAS_KEY, STATEFUL_KEY):
        raise unsupported("splitting a Pallas key", "make others with jax.random.fold_in")
    split = partial(dtype._impl.split, shape=shape)
    return unpack_keys(_by_implementation(split, translator, [key], avals_in))


def random_fold_in(
    key: Key[Array], number: Array, avals_in: Avals, translator: Translator, **_: object
) -> Key[Array]:
    if (dtype := avals_in[0].dtype).name == THREEFRY_KEY:
        return threefry(key.high, key.low, 0, number)
    if dtype.name in (PALLAS_KEY, STATEFUL_KEY):
        return _round(key.high, key.low + number, _ROTATIONS[0][0])
    return unpack_keys(_by_implementation(dtype._impl.fold_in, translator, [key, number], avals_in))


def random_bits(
    key: Key[Array],
    *,
    shape: Sequence[int],
    bit_width: int,
    avals_in: Avals,
    context: JaxprEqnContext,
    translator: Translator,
    num_streams: int = 1,
    **_: object,
) -> Array | Key[Array]:
    if num_streams == 2 and bit_width <= 32 and avals_in[0].dtype.name == THREEFRY_KEY:
        return _hash_counters(key, shape, context)
    if num_streams > 1:
        raise unsupported(f"drawing {num_streams} streams at once", "split the key, and draw each")
    if bit_width > 32:
        raise unsupported(f"drawing {bit_width} random bits", "draw float32 or int32, and cast")
    if (dtype := avals_in[0].dtype).name == THREEFRY_KEY:
        high, low = _hash_counters(key, shape, context)
        return high ^ low
    if dtype.name not in (PALLAS_KEY, STATEFUL_KEY):
        draw = partial(dtype._impl.random_bits, bit_width=bit_width, shape=shape)
        return _by_implementation(draw, translator, [key], avals_in)
    if not active().in_kernel or key.high.ndim:
        raise unsupported("this draw from a Pallas key", "draw in a kernel, from one key at a time")
    if dtype.name == PALLAS_KEY:
        prng_seed(key)
    return prng.prng_random_bits(shape)


def _by_implementation(
    function: Callable[..., jax.Array],
    translator: Translator,
    operands: Sequence[Array | Key[Array]],
    avals: Avals,
) -> Array:
    """One of the functions that define another kind of key, each of which takes one key's words."""
    arrays = [as_array(np.stack(x, -1)) if isinstance(x, Key) else x for x in operands]
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype if isinstance(operand, Key) else aval.dtype)
        for x, operand, aval in zip(arrays, operands, avals, strict=True)
    ]
    for _ in range(max(aval.ndim for aval in avals)):
        function = jax.vmap(function, [0 if aval.ndim else None for aval in avals])
    return as_array(translator.call(function, arrays, types)[0])


def random_wrap(words: Array, out: ShapedArray, **_: object) -> Key[Array]:
    return unpack_keys(reshape(words, (*out.shape, 2)))


def random_unwrap(key: Key[Array], out: ShapedArray, **_: object) -> DuckArray:
    return np.stack(key, -1).reshape(out.shape)


def prng_seed(*seeds: Array | Key[Array], **_: object) -> None:
    prng.prng_seed(
        *(word for seed in seeds for word in (seed if isinstance(seed, Key) else [seed]))
    )


RULES = rules(
    Traits.NONE,
    *(random_seed, random_split, random_fold_in, random_bits, random_wrap, random_unwrap),
    iota_2x32_shape,
    raw_bits=partial(random_bits, bit_width=32, num_streams=2),
    threefry2x32=without_parameters(threefry),
    prng_split=without_parameters(tuple),
    prng_join=without_parameters(Key),
) | rules(
    Traits.KERNEL_ONLY,
    prng_seed,
    prng_random_bits=lambda shape, **_: prng.prng_random_bits(shape),
)
