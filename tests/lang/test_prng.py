"""A core's random stream: its definition, its state and its statistics."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import lang as tl
from tpusim.lang import prng_random_bits, prng_seed


def draws(seeds, shape, steps=1):
    def body(out):
        tl.when(tl.program_id(0) == 0)(lambda: prng_seed(*seeds))
        out[...] = prng_random_bits(shape)

    spec = tl.BlockSpec((None, *shape), lambda i: (i, *[0] * len(shape)))
    return tl.kernel(body, tpusim.Shape((steps, *shape), "int32"), grid=steps, out_specs=spec)


def test_the_stream_is_the_documented_one_and_goes_on_over_grid_steps():
    cipher = pytest.importorskip("jax.extend.random").threefry2x32_p

    def hashed(row, low, high):
        words = np.broadcast_arrays(*(np.int64(x).astype(np.uint32) for x in (low, high, row, 0)))
        return np.bitwise_xor(*map(np.asarray, cipher.bind(*words))).astype(np.int32)

    key = 0, 0
    for seed in (7, -3):
        key = [hashed(row, key[0] ^ seed, key[1]) for row in (-1, -2)]
    for block in assert_engines_agree(draws((7, -3), (2, 9, 130), steps=3)).output:
        rows, columns = np.indices((18, 130))
        np.testing.assert_array_equal(
            block.reshape(18, 130), hashed(rows, key[0] ^ columns, key[1])
        )
        key = [hashed(row, *key) for row in (-1, -2)]


def test_bits_are_fair_and_independent_across_places_steps_and_seeds():
    words = np.stack([tpusim.run(draws([seed], (64, 256), 4)).output for seed in (0, 1)])
    pairs = [np.bitwise_xor(np.delete(words, 0, x), np.delete(words, -1, x)) for x in range(4)]
    for sample in (words, *pairs):
        ones = np.unpackbits(sample.reshape(-1, 1).view(np.uint8), axis=1).mean(0)
        assert abs(ones - 0.5).max() < 4.5 * 0.5 / np.sqrt(sample.size)
    counts = np.bincount(words.view(np.uint8).ravel())
    assert 170 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 350  # χ², 255 degrees
    assert len(np.unique(words)) > words.size - 12  # two collisions are expected


def test_a_draw_needs_a_seed():
    def body(out):
        out[...] = prng_random_bits(out.shape)

    with pytest.raises(tpusim.Error, match="prng_seed"):
        tpusim.run(tl.kernel(body, tpusim.Shape((8, 128), "int32")), strict=True)


@pytest.mark.parametrize("seeds", [(), (1.5,), (np.arange(2),)])
def test_seeds_are_integer_scalars(seeds):
    with pytest.raises(tpusim.Error, match="integer scalars"):
        tpusim.run(draws(seeds, (8, 128)))


def test_validate_interprets_the_same_stream():
    kernel = draws([5], (8, 128), steps=2)
    expected = tpusim.run(kernel).output
    assert tpusim.validate(lambda x: kernel() + x, np.int32([0]), reference=lambda x: expected).ok
