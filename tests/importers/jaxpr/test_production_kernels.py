"""Every kernel that ships with JAX matches its reference, on both engines, unwarned."""

import pytest

pytest.importorskip("jax")

from benchmarks.conformance.jax_kernels import WORKLOADS
from benchmarks.conformance.slice_kernels import JAX_WORKLOADS
from benchmarks.conformance.workloads import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_one_core(name):
    check(WORKLOADS[name], "v6e")


@pytest.mark.parametrize("name", ["splash attention, with gradients", "gmm"])
def test_on_two_cores(name):
    check(WORKLOADS[name], "v5p")


@pytest.mark.parametrize("name", JAX_WORKLOADS)
def test_on_a_slice(name):
    check(JAX_WORKLOADS[name], "v6e")
