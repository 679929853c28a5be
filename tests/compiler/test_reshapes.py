"""Any reshape runs, whatever it does to the tiles."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim


def assert_runs(fn, shape, **options):
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(tpusim.run(fn, x, **options).output, fn(x), strict=True)


@pytest.mark.parametrize(
    ("old", "new", "chip"),
    [
        ((32, 32, 32, 3), (32, -1), "v5e"),
        ((32, 32, 32, 3), (32, -1), "v4"),
        ((370, 11, 1, 36, 1), (6, 66, 370), "v5e"),
        ((32, 32), (2,) * 10, "v5e"),
    ],
)
def test_one_that_scatters_its_tiles(old, new, chip):
    assert_runs(lambda x: np.maximum(x.reshape(new), 9), old, chip=chip)


@pytest.mark.parametrize("fuse", [True, False])
def test_arrays_of_more_dimensions_than_a_dma_has(fuse):
    assert_runs(lambda x: x.T * 2 + x.max(1).T[..., None, :], (2, 3, 2, 3, 2, 3, 4), fuse=fuse)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_any_reshape(data):
    primes = data.draw(st.lists(st.sampled_from([2, 2, 3, 3, 5, 7]), min_size=5, max_size=7))

    def some_shape():
        sizes = [1] * data.draw(st.integers(1, 8))
        for prime in primes:
            sizes[data.draw(st.integers(0, len(sizes) - 1))] *= prime
        return sizes

    new = some_shape()
    assert_runs(lambda x: x.reshape(new), some_shape())
