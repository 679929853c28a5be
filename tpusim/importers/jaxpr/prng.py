"""JAX's random numbers, bit for bit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.importers.jaxpr.elementwise import plain
from tpusim.importers.jaxpr.interpreter import RULES, SIGN_BLIND, Rule, unsupported
from tpusim.importers.jaxpr.values import Key
from tpusim.trace import hlo
from tpusim.trace.data_movement import reshape
from tpusim.trace.numpy.float_bits import MAGNITUDE
from tpusim.trace.promotion import as_array

# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(high: Any, low: Any, x: Any, y: Any) -> Key:
    schedule = (high, low, high ^ low ^ _PARITY)
    x, y = x + high, y + low
    for number in range(1, 6):
        for by in _ROTATIONS[(number - 1) % 2]:
            x = x + y
            y = (y << by | y >> 32 - by & 2**by - 1) ^ x
        x, y = x + schedule[number % 3], y + (schedule[(number + 1) % 3] + number)
    return Key(x, y)


def _counted(key: Key, shape: Sequence[int], context: Any) -> Key:
    """For each key, the hash of each element's number in an array of `shape`."""
    if not context.threefry_partitionable or math.prod(shape) > MAGNITUDE:
        raise unsupported(
            "this way of counting random numbers",
            "leave jax_threefry_partitionable on, and draw under 2**31 at a time",
        )
    number: Any = 0
    for axis, size in enumerate(shape):
        number = number * size + hlo.iota(shape, axis)
    high, low = (reshape(x, x.shape + (1,) * len(shape)) if x.ndim else x for x in key)
    return threefry(high, low, 0, number)


def random_seed(seed: Any, given: Sequence[Any], **_: Any) -> Key:
    low = as_array(seed).astype(np.int32)
    return Key(low >> 31 if given[0].dtype == np.int64 else 0, low)


def random_bits(key: Key, *, shape: Sequence[int], bit_width: int, context: Any, **_: Any) -> Any:
    if bit_width != 32:
        raise unsupported(f"drawing {bit_width} random bits", "draw float32 or int32, and cast")
    high, low = _counted(key, shape, context)
    return high ^ low


_RULES: dict[str, Rule] = {
    "random_seed": random_seed,
    "random_wrap": lambda words, **_: Key(words[..., 0], words[..., 1]),
    "random_unwrap": lambda key, **_: np.stack(key, -1),
    "random_split": lambda key, shape, context, **_: _counted(key, shape, context),
    "random_fold_in": lambda key, number, **_: threefry(key[0], key[1], 0, number),
    "random_bits": random_bits,
    "threefry2x32": plain(threefry),
}
RULES.update(_RULES)
SIGN_BLIND.update(_RULES)
