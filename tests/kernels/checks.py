"""Checks a kernel twice: against its own reference, and against independent NumPy code."""

from functools import partial

import numpy as np

import tpusim


def normal(shape, dtype="bf16", seed=0):
    return tpusim.cast(np.random.default_rng(seed).standard_normal(shape), dtype)


def f64(array):
    return np.asarray(array).astype(np.float64)


def checked(kernel, args, expected, tolerance=1e-5, *, chip="v5e", **keywords):
    """The kernel's result. `tolerance` is relative to the largest element, or to 1."""
    verdict = tpusim.validate(partial(kernel, **keywords), *args, chip=chip)
    assert verdict.ok and not verdict.unchecked
    output = verdict.result.output
    assert output.shape == expected.shape
    most = tolerance * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(f64(output), expected, rtol=0, atol=most, equal_nan=False)
    return verdict.result
