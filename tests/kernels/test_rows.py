"""Softmax and the norms."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.kernels.checks import checked, f64, normal
from tests.strategies import assert_engines_agree
from tpusim import kernels

CRAMPED = tpusim.chip("v5e", vmem_limit_bytes=1 << 17)
# Each kernel's plain form, its most weights, and how often it reads rows too long for VMEM.
FORMULAS = {
    "softmax": (lambda x: np.exp(x) / np.exp(x).sum(-1)[..., None], 0, 3),
    "layer_norm": (
        lambda x, g=1, b=0: (
            g * (x - x.mean(-1)[..., None]) / (x.var(-1) + 1e-5)[..., None] ** 0.5 + b
        ),
        2,
        3,
    ),
    "rms_norm": (lambda x, g=1: g * x / ((x**2).mean(-1) + 1e-6)[..., None] ** 0.5, 1, 2),
}


@pytest.mark.parametrize("name", FORMULAS)
@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([1, 3, 8, 19]), max_size=2),
    st.sampled_from([2, 100, 128, 1100]),
    st.sampled_from(["f32", "bf16"]),
    st.integers(0, 2),
    st.sampled_from([None, 8]),
    st.sampled_from(["v4", CRAMPED]),
)
def test_any_shape(name, leading, n, dtype, weights, bm, chip):
    formula, most, _ = FORMULAS[name]
    args = [normal((*leading, n), dtype), *(normal(n, dtype, 1 + i) for i in range(weights))]
    args, tolerance = args[: 1 + most], 1e-5 if dtype == "f32" else 2**-8
    expected = formula(*map(f64, args))
    result = checked(getattr(kernels, name), args, expected, tolerance, chip=chip, bm=bm)
    assert result.output.dtype == args[0].dtype


@pytest.mark.parametrize("name", FORMULAS)
def test_rows_are_read_once_if_they_fit(name):
    x, kernel = normal((8, 2048), "f32"), getattr(kernels, name)
    roomy, cramped = tpusim.run(kernel, x), assert_engines_agree(kernel, x, chip=CRAMPED)
    assert roomy.traffic["hbm_read"] == cramped.traffic["hbm_write"] == x.nbytes
    assert cramped.traffic["hbm_read"] == FORMULAS[name][2] * x.nbytes


def test_softmax_of_huge_and_masked_scores():
    x = np.float32([[1e30, 1e30, -np.inf], [-1e4, -np.inf, -2e4]])
    np.testing.assert_array_equal(tpusim.run(kernels.softmax, x).output, [[0.5, 0.5, 0], [1, 0, 0]])


def test_layer_norm_with_a_large_mean_and_only_a_beta():
    x, beta = np.float32([[10_001, 9_999]]), np.float32([10, 20])
    output = tpusim.run(partial(kernels.layer_norm, beta=beta, eps=3), x).output
    np.testing.assert_allclose(output, [[10.5, 19.5]])
