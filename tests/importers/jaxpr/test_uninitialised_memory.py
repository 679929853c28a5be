"""JAX programs that leave memory unwritten, as production kernels do."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim.importers.jaxpr import from_jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402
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


def test_under_emulate_jax_may_yet_drop_garbage():
    def body(x_ref, out_ref, spare_ref):
        spare_ref[...] = x_ref[...]
        out_ref[:4] = spare_ref[:4]

    def forgetful(x_ref, out_ref):
        out_ref[...] += x_ref[...]

    rows, first = (pl.BlockSpec((8, 128), lambda i, n=n: (n * i, 0)) for n in (1, 0))
    parallel = pltpu.CompilerParams(dimension_semantics=["parallel"])
    specs = dict(grid=2, in_specs=[rows], out_specs=[rows, first], compiler_params=parallel)
    with tpusim.emulate("v4", strict=True):
        output, spare = pl.pallas_call(body, [X, X[:8]], **specs)(X)
    np.testing.assert_array_equal(output, np.where(np.arange(16)[:, None] % 8 < 4, X, np.nan))
    assert np.isnan(spare).all()
    with pytest.warns(tpusim.PortabilityWarning, match="uninitialised"), tpusim.emulate("v4"):
        assert np.isnan(pl.pallas_call(forgetful, X)(X)).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[lax.empty((1,), "int32")][0],
        lambda x: lax.cond(lax.empty((8,), x.dtype)[0] > 1, lambda: -x[0], lambda: x[0]),
    ],
)
@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_an_empty_index_or_condition_is_zero_with_a_warning(function, engine):
    with pytest.warns(tpusim.PortabilityWarning, match="uninitialised memory"):
        result = tpusim.run(tpusim.from_jax(function), X, engine=engine)
    np.testing.assert_array_equal(result.output, X[0])
