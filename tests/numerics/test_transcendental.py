"""What the transcendentals promise beyond the bound on their error, which test_alu.py checks."""

import zlib

import numpy as np
import pytest

from tests.numerics.test_alu import APPROXIMATE, results, worst_ulps
from tpusim.numerics import alu


def words(values):
    return np.asarray(values, np.float32).ravel().view(np.int32)


def apply(name, x, y=None):
    a, b = words(x), words(x if y is None else y)
    return results(alu.function(name, True), a, b, b).view(np.float32)


def test_powers_of_two_are_exact():
    exponents = np.arange(-126, 128)
    np.testing.assert_array_equal(apply("exp2", exponents), 2.0**exponents)
    np.testing.assert_array_equal(apply("log2", 2.0**exponents), exponents)
    assert apply("exp", [0, -0.0]).tolist() == apply("cos", [0, -0.0]).tolist() == [1, 1]


def test_whole_powers_are_exact_where_they_fit():
    x, y = np.meshgrid(np.arange(-255.0, 256), np.arange(4.0))
    np.testing.assert_array_equal(apply("power", x, y), (x**y).ravel())


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_reach_one_and_never_pass_it(name):
    assert abs(apply(name, np.linspace(-12, 12, 1_000_000))).max() == 1


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_accuracy_holds_next_to_the_zeros(name):
    quarter_turns = np.r_[np.arange(1, 700_000), np.geomspace(7e5, 2**47, 300_000).round()]
    assert worst_ulps(alu.function(name, True), [words(quarter_turns * (np.pi / 2))] * 3) < 0.51


def test_exp_overflows_and_vanishes_where_the_truth_does():
    for edge in (np.log(2.0**128), np.log(2.0**-126)):
        x = words(edge) + np.arange(-50, 50, dtype=np.int32)
        with np.errstate(all="ignore"):
            truth = np.exp(x.view(np.float32).astype(np.float64)).astype(np.float32)
        ours = apply("exp", x.view(np.float32))
        np.testing.assert_array_equal(ours == 0, truth < 2.0**-126)
        np.testing.assert_array_equal(ours == np.inf, truth == np.inf)


def test_the_bits_are_the_same_on_every_host():
    """A recorded checksum, which changes only with a definition."""
    x = np.arange(-(2**31), 2**31, 40_009).astype(np.int32)
    y = words(np.arange(len(x)) % 101 / 8 - 6)
    outputs = np.array([results(entry, x, y, y) for entry in APPROXIMATE], "<i4")
    assert zlib.crc32(outputs.tobytes()) == 2977838206
