"""JAX programs that leave memory unwritten, as production kernels do."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim.importers.jaxpr import from_jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas.ops.tpu import megablox  # noqa: E402

X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128) % 13


def test_adding_into_an_empty_array_draws_a_warning():
    def add_in(x_ref, total_ref, out_ref):
        out_ref[...] = total_ref[...] + x_ref[...]

    def program(x):
        call = pl.pallas_call(add_in, X, input_output_aliases={1: 0})
        return call(x, lax.empty(x.shape, x.dtype))

    line = add_in.__code__.co_firstlineno + 1
    says = rf"uninitialised memory.* add_in reads it from total_ref at \w+.py:{line}\b"
    with pytest.warns(tpusim.PortabilityWarning, match=says):
        result = assert_engines_agree(from_jax(program), X)
    np.testing.assert_array_equal(result.output, X)


@pytest.mark.parametrize("rows", [15, 16])
def test_an_empty_array_that_a_loop_fills(rows):
    def program(x):
        empty = lax.empty(x.shape, x.dtype)
        return lax.fori_loop(0, rows, lambda i, y: y.at[i].set(2 * x[i]), empty)

    if rows == len(X):
        result = assert_engines_agree(from_jax(program), X, strict=True)
    else:
        with pytest.warns(tpusim.PortabilityWarning, match=r"within \[15:16, 0:128\]"):
            result = assert_engines_agree(from_jax(program), X)
    np.testing.assert_array_equal(result.output[:rows], 2 * X[:rows])


def test_rows_that_are_in_no_group_are_garbage_until_they_are_masked():
    lhs, rhs = np.tile(X, (16, 1)), np.stack([np.eye(128, dtype=np.float32) * n for n in (1, 2)])
    sizes, rows = np.int32([40, 60]), np.arange(256)[:, None]

    def grouped(*arrays):
        return megablox.gmm(*arrays, jnp.float32, (128, 128, 128))

    with pytest.warns(tpusim.PortabilityWarning, match="uninitialised"):
        output = tpusim.run(from_jax(grouped), lhs, rhs, sizes).output
    expected = lhs * np.select([rows < 40, rows < 100], [1, 2], np.nan)
    np.testing.assert_array_equal(output, expected)
    masked = from_jax(lambda *arrays: jnp.where(rows < 100, grouped(*arrays), 0))
    output = tpusim.run(masked, lhs, rhs, sizes, strict=True).output
    np.testing.assert_array_equal(output, np.nan_to_num(expected))
