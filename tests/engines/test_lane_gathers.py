"""Gathers and rolls by run-time amounts, against NumPy."""

import numpy as np
import pytest

import tpusim
from tests.engines.test_bits import check
from tests.strategies import random_bits
from tpusim import lang as tl
from tpusim.numerics.formats import BF16, F32, INT4


@pytest.mark.parametrize(
    ("shape", "picks", "axis", "fmt"),
    [
        ((8, 128), (8, 128), 1, F32),
        ((8, 128), (8, 128), 0, F32),
        ((9, 300), (9, 130), 1, BF16),
        ((2, 20, 130), (2, 35, 130), 1, INT4),
        ((1, 5), (11, 200), 1, F32),
        ((3, 9, 5), (4, 9, 1), 0, F32),
        ((200,), (7,), 0, F32),
    ],
)
def test_gather_wraps_its_indices(shape, picks, axis, fmt):
    x, length = random_bits(shape, fmt), shape[axis]
    indices = np.random.default_rng(0).integers(-2 * length, 2 * length, picks, np.int32)
    expected = np.take_along_axis(x, indices % length, axis)
    check(lambda x, indices: [np.take_along_axis(x, indices, axis)], [expected], x, indices)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9, 128), 1), ((3, 100), 1), ((9, 384), 1), ((2, 5, 130), 1), ((40, 3), 0), ((256,), 0)],
)
def test_rotate(shape, axis):
    x, shifts = random_bits(shape, BF16), np.int32([0, 1, 7, 8, 129, 383, -3, -(2**31)])

    def function(x, shifts):
        return [np.roll(x, shifts[i], axis) for i in range(len(shifts))]

    check(function, [np.roll(x, int(shift), axis) for shift in shifts], x, shifts)


@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_only_the_picked_elements_pass_on_their_poison(engine):
    def body(x_ref, indices_ref, out, scratch):
        scratch[:, :128] = x_ref[...]
        out[...] = np.take_along_axis(scratch[...], indices_ref[...], 1)

    x = np.ones((8, 128), np.float32)
    kernel = tl.kernel(body, x, scratch_shapes=[tl.VMEM((8, 256), "f32")])
    options = dict(engine=engine, strict=True)
    assert tpusim.run(kernel, x, np.full(x.shape, 127), **options).output.all()
    with pytest.raises(tpusim.Error, match=r"written|uninitiali"):
        tpusim.run(kernel, x, np.full(x.shape, 128), **options)
