"""Engine equivalence over the whole language, with NumPy as the reference for shared code."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.graphs import assert_same_bits
from tests.random_kernels import kernels
from tests.strategies import assert_engines_agree

pytestmark = pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")


def check_correct(case):
    drawn, chip = case
    kernel = drawn.kernel()
    with mock.patch.dict(os.environ, TPUSIM_THREADS="1"):
        result = assert_engines_agree(kernel, *drawn.arrays, chip=chip)
    with mock.patch.dict(os.environ, TPUSIM_THREADS="3"):
        threaded = tpusim.run(kernel, *drawn.arrays, chip=chip)
    assert_same_bits(result.output, threaded.output)
    for ours, expected in zip(result.output, drawn.expected(), strict=True) if drawn.exact else ():
        np.testing.assert_array_equal(ours.astype(np.float32), expected.astype(np.float32))
    if not drawn.is_data_dependent:
        table, *rest = drawn.arrays
        shapes = [tpusim.Shape(x.shape, x.dtype) for x in rest]
        assert tpusim.run(kernel, table, *shapes, chip=chip).breakdown == result.breakdown


def check_buggy(case):
    """The bug need not reach a result. If it does, both engines say so in the same words."""
    drawn, chip = case
    kernel, outcomes = drawn.kernel(), []
    for engine in ("fast", "stepped"):
        try:
            result = tpusim.run(kernel, *drawn.arrays, chip=chip, engine=engine)
            outcomes.append((result.cycles, [out.tobytes() for out in result.output]))
        except tpusim.Error as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("examples", [30, pytest.param(300, marks=pytest.mark.slow)])
def test_correct_kernels(examples):
    cases = st.one_of(kernels(), kernels(exact=False))
    settings(max_examples=examples)(given(cases)(check_correct))()


@pytest.mark.parametrize("examples", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_buggy_kernels(examples):
    settings(max_examples=examples)(given(kernels(buggy=True))(check_buggy))()
