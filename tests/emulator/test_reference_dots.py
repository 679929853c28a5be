"""Under pytest, a dot outside a kernel adds its products as the chip's MXU does."""

import numpy as np
import pytest

from tpusim.emulator.emulate import emulating
from tpusim.runtime.options import check_options

jax = pytest.importorskip("jax")
jnp = jax.numpy


def by_passes(depth, dtype):
    """Each 128 products sum to 1, but the first to 2**24, which absorbs a 1 and keeps a 2."""
    left = np.full((8, depth), 1 / 128, np.float32)
    left[:, :128], left[:, 0] = 0, 2**24
    return jnp.asarray(left, dtype), jnp.ones((depth, 8), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("chip", "gained"), [("v5e", 0), ("v6e", 4)])
def test_the_sums_of_passes_are_added_in_order(chip, gained, dtype):
    with emulating(check_options(chip), rounds_dots=True):
        product = jnp.dot(*by_passes(768 + 64, dtype), preferred_element_type=jnp.float32)
    np.testing.assert_array_equal(product, np.full((8, 8), 2**24 + gained))


def test_every_product_is_added_once_in_a_shard_map():
    left, right = np.random.default_rng(0).integers(-8, 8, (2, 3, 300, 8)).astype(np.float32)
    spec, mesh = jax.P("x"), jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    dot = jax.shard_map(lambda a, b: a.mT @ b, mesh=mesh, in_specs=spec, out_specs=spec)
    with emulating(check_options(), rounds_dots=True):
        np.testing.assert_array_equal(jax.jit(dot)(left, right), left.transpose(0, 2, 1) @ right)
