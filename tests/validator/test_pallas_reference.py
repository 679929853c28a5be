"""`validate` of a Pallas kernel takes its reference from Pallas' interpreter."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import tpusim
from tests.graphs import normal

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention  # noqa: E402
from jax.experimental.pallas.ops.tpu.matmul import matmul  # noqa: E402

from tpusim.importers.jaxpr.rule_table import RULES  # noqa: E402

X = normal(16, 128)


def program_of(body, shape=X.shape):
    return tpusim.from_jax(pl.pallas_call(body, jax.ShapeDtypeStruct(shape, X.dtype)))


def softmax(x_ref, out_ref):
    out_ref[...] = jax.nn.softmax(x_ref[...]) * pltpu.get_tpu_info().generation


@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_a_kernel_needs_no_reference(engine):
    validation = tpusim.validate(program_of(softmax), X, chip="v6e", engine=engine)
    assert validation.ok and "Pallas' interpreter, agrees" in validation.end_to_end


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_a_dot_may_round_as_the_mxu_does(dtype):
    a, b = (normal(2, 256, 256) * 3).astype(dtype)
    program = partial(tpusim.from_jax(matmul), block_shape=(128, 128), block_k=128)
    assert tpusim.validate(program, a, b).ok


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_flash_attention(dtype):
    q, k, v = (normal(3, 1, 1, 256, 128) / 2).astype(dtype)
    assert tpusim.validate(partial(tpusim.from_jax(flash_attention), causal=True), q, k, v).ok


def test_a_parallel_axis_may_have_a_traced_size():
    def first_blocks(count, x):
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        specs = dict(in_specs=[rows], out_specs=rows, input_output_aliases={0: 0})
        parallel = pltpu.CompilerParams(dimension_semantics=["parallel"])
        return pl.pallas_call(softmax, x, grid=(count,), compiler_params=parallel, **specs)(x)

    assert tpusim.validate(tpusim.from_jax(first_blocks), np.int32(1), X).ok


def test_a_kernel_that_is_imported_wrongly_fails():
    with mock.patch.dict(RULES, exp=RULES["exp2"]):
        validation = tpusim.validate(program_of(softmax), X)
    assert not validation.ok and "Pallas' interpreter" in validation.problem


def reshaping(x_ref, out_ref):
    out_ref[...] = x_ref.reshape(16, 128)[...]


def drawing(x_ref, out_ref):
    pltpu.prng_seed(1)
    out_ref[...] = pltpu.prng_random_bits(X.shape).astype(X.dtype)


@pytest.mark.parametrize(("body", "gap"), [(reshaping, "reshape a ref"), (drawing, "PRNG")])
def test_it_says_when_the_interpreter_cannot_give_one(body, gap):
    with pytest.raises(tpusim.Error, match=rf"{gap} \(.*reference.py:\d+\); pass reference="):
        tpusim.validate(program_of(body), X.reshape(2, 8, 128))
