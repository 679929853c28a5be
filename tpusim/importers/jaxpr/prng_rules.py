"""The rules of JAX's random number primitives, which match JAX bit for bit."""

import math
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from tpusim.importers.jaxpr.jax_internals import JaxprEqnContext
from tpusim.importers.jaxpr.translator import Traits, rules, unsupported, without_parameters
from tpusim.importers.jaxpr.values import Key, unpack_keys
from tpusim.trace import hlo
from tpusim.trace.data_movement import reshape
from tpusim.trace.numpy.float_bits import MAGNITUDE
from tpusim.trace.tracer import Array

# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(high: Array, low: Array, first: Array | int, second: Array | int) -> Key[Array]:
    schedule = (high, low, high ^ low ^ _PARITY)
    x, y = first + high, second + low
    for number in range(1, 6):
        for by in _ROTATIONS[(number - 1) % 2]:
            x = x + y
            y = (y << by | y >> 32 - by & 2**by - 1) ^ x
        x, y = x + schedule[number % 3], y + (schedule[(number + 1) % 3] + number)
    return Key(x, y)


def _hash_counters(key: Key[Array], shape: Sequence[int], context: JaxprEqnContext) -> Key[Array]:
    """For each key, the hash of each element's flat index in an array of `shape`."""
    if not context.threefry_partitionable or math.prod(shape) > MAGNITUDE:
        raise unsupported(
            "this way of counting random numbers",
            "leave jax_threefry_partitionable on, and draw under 2**31 at a time",
        )
    number: Array | int = 0
    for axis, size in enumerate(shape):
        number = number * size + hlo.iota(shape, axis)
    high, low = (reshape(x, x.shape + (1,) * len(shape)) if x.ndim else x for x in key)
    return threefry(high, low, 0, number)


def random_seed(seed: Array, avals_in: Sequence[ShapedArray], **_: object) -> Key[Array | int]:
    low = seed.astype(np.int32)
    return Key(low >> 31 if avals_in[0].dtype == np.int64 else 0, low)


def random_bits(
    key: Key[Array], *, shape: Sequence[int], bit_width: int, context: JaxprEqnContext, **_: object
) -> Array:
    if bit_width != 32:
        raise unsupported(f"drawing {bit_width} random bits", "draw float32 or int32, and cast")
    high, low = _hash_counters(key, shape, context)
    return high ^ low


RULES = rules(
    Traits.SIGNLESS,
    random_seed,
    random_bits,
    random_wrap=without_parameters(unpack_keys),
    random_unwrap=lambda key, **_: np.stack(key, -1),
    random_split=lambda key, shape, context, **_: _hash_counters(key, shape, context),
    random_fold_in=lambda key, number, **_: threefry(key.high, key.low, 0, number),
    threefry2x32=without_parameters(threefry),
)
