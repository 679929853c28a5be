"""JAX's `shard_map` and collectives, against JAX itself on eight devices."""

import numpy as np
import pytest

import tpusim
from tests.spmd import lockstep
from tests.spmd.jax_programs import PROGRAMS, jax


def assert_same(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a.astype(float), np.asarray(b, float), 1e-5, 1e-5)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_match_jax(name):
    fn, *args = PROGRAMS[name]
    assert_same(lockstep.run(tpusim.from_jax(fn), *args), jax.jit(fn)(*args))
