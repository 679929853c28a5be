"""The hash behind the random numbers: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011)."""

import numpy as np

from tpusim.jit import inlined

_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


@inlined
def _round(x: np.int32, y: np.int32, rotation: int) -> tuple[np.int32, np.int32]:
    total = np.int32(x + y)
    return total, np.int32((y << rotation | (y & 0xFFFFFFFF) >> 32 - rotation) ^ total)


@inlined
def _four_rounds(
    x: np.int32, y: np.int32, key0: np.int32, key1: np.int32, number: int
) -> tuple[np.int32, np.int32]:
    """And the injection of the key that follows them. `number` counts these from 1."""
    first, second, third, fourth = _ROTATIONS[1 - number % 2]
    x, y = _round(x, y, first)
    x, y = _round(x, y, second)
    x, y = _round(x, y, third)
    x, y = _round(x, y, fourth)
    return np.int32(x + key0), np.int32(y + key1 + number)


@inlined
def threefry(key0: np.int32, key1: np.int32, counter0: np.int32, counter1: np.int32) -> np.int32:
    """The XOR of the cipher's two words. The rounds are written out, so that loops vectorise."""
    key2 = np.int32(key0 ^ key1 ^ _PARITY)
    x, y = _four_rounds(np.int32(counter0 + key0), np.int32(counter1 + key1), key1, key2, 1)
    x, y = _four_rounds(x, y, key2, key0, 2)
    x, y = _four_rounds(x, y, key0, key1, 3)
    x, y = _four_rounds(x, y, key1, key2, 4)
    x, y = _four_rounds(x, y, key2, key0, 5)
    return np.int32(x ^ y)
