"""The TPU kernels that ship with JAX, unmodified, against Pallas' interpreter."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits, normal
from tests.strategies import assert_engines_agree
from tpusim.importers.jaxpr import from_jax

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.experimental.pallas.ops.tpu import flash_attention as flash  # noqa: E402
from jax.experimental.pallas.ops.tpu import splash_attention as splash  # noqa: E402
from jax.experimental.pallas.ops.tpu.matmul import matmul  # noqa: E402
from jax.experimental.pallas.ops.tpu.paged_attention import (  # noqa: E402
    paged_attention,
    quantization_utils,
)

slow = pytest.mark.slow
Q, K, V = normal(3, 1, 2, 256, 128) / 2
LENGTHS = np.array([20, 0, 64, 33], np.int32)
PAGES = np.random.default_rng(0).permutation(16).reshape(4, 4).astype(np.int32)


def assert_interpreted(function, *arrays, within=2e-5, like=None, **options):
    result = tpusim.run(from_jax(function), *arrays, precision="highest", **options)
    theirs = jax.tree.leaves(from_jax(like or function)(*arrays))
    for ours, expected in zip(jax.tree.leaves(result.output), theirs, strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(np.float32(ours), np.float32(expected), within, within)
    return result


@slow
@pytest.mark.parametrize(
    ("dtype", "within"), [(np.float32, 1e-4), (jnp.bfloat16, 2**-7), (np.int8, 0)]
)
def test_matmul(dtype, within):
    a, b = (normal(*shape).astype(dtype) for shape in ((256, 384), (384, 256)))
    assert_interpreted(partial(matmul, block_shape=(128, 128), block_k=128), a, b, within=within)


def test_matmul_costs_what_the_same_kernel_does_in_the_kernel_language():
    tl = tpusim.lang

    def body(a, b, out, total):
        @tl.when(tl.program_id(2) == 0)
        def _():
            total[...] = np.zeros_like(total)

        total[...] = total[...] + a[...] @ b[...]
        out[...] = total[...].astype(out.dtype)

    a = normal(256, 256, dtype=jnp.bfloat16)
    twin = tl.kernel(
        body,
        a,
        grid=(2, 2, 2),
        in_specs=[
            tl.BlockSpec((128, 128), lambda i, j, k: (i, k)),
            tl.BlockSpec((128, 128), lambda i, j, k: (k, j)),
        ],
        out_specs=tl.BlockSpec((128, 128), lambda i, j, k: (i, j)),
        scratch_shapes=[tl.VMEM((128, 128), np.float32)],
        dimension_semantics=["parallel", "parallel", "arbitrary"],
    )
    imported = partial(from_jax(matmul), block_shape=(128, 128), block_k=128)
    ours, theirs = (tpusim.run(program, a, a, chip="v4") for program in (imported, twin))
    assert 0 <= ours.cycles - theirs.cycles <= 16  # JAX casts each flag to an int and back
    assert_same_bits(ours.output, theirs.output)


@slow
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(causal):
    assert_interpreted(partial(flash.flash_attention, causal=causal, sm_scale=0.3), Q, K, V)


@slow
def test_flash_attention_in_bf16_in_one_step_with_narrow_heads():
    sizes = flash.BlockSizes(block_q=128, block_k_major=256, block_k=256, block_b=1)
    arrays = (x[..., :64].astype(jnp.bfloat16) for x in (Q, K, V))
    assert_interpreted(partial(flash.flash_attention, block_sizes=sizes), *arrays, within=2**-7)


@slow
def test_flash_attention_with_a_bias_and_segments():
    segments = (np.arange(256, dtype=np.int32) // 100)[None]
    bias = normal(1, 2, 256, 256)
    assert_interpreted(flash.flash_attention, Q, K, V, bias, flash.SegmentIds(segments, segments))


@slow
def test_flash_attentions_gradient():
    def loss(q, k, v):
        return (flash.flash_attention(q, k, v, causal=True, sm_scale=0.2) ** 2).sum()

    assert_interpreted(jax.grad(loss, (0, 1, 2)), Q, K, V, within=1e-4)


def paged_inputs(heads):
    return [normal(4, heads, 128) / 8, *normal(2, 2, 16, 16, 128), LENGTHS, PAGES]


@slow
@pytest.mark.parametrize(
    ("heads", "chip", "options"),
    [
        (16, "v5e", {}),
        (4, "v6e", {"attn_logits_soft_cap": 2.0}),
        (16, "v4", {"megacore_mode": "kv_head"}),
    ],
)
def test_paged_attention(heads, chip, options):
    function = partial(paged_attention, pages_per_compute_block=2, **options)
    one_core = partial(function, megacore_mode=None)  # the interpreter can deadlock on two
    assert_interpreted(function, *paged_inputs(heads), like=one_core, chip=chip)


@slow
def test_paged_attention_on_int8_pages():
    q, k, v, *rest = paged_inputs(16)
    k, v = (quantization_utils.quantize_to_int8(jnp.asarray(x)) for x in (k, v))
    function = partial(paged_attention, pages_per_compute_block=2)
    assert_interpreted(function, q, k, v, *rest, within=2**-7)


def test_paged_attention_is_plain_attention_on_both_engines():
    q, k, v, *rest = arrays = paged_inputs(16)
    k[...], v[...] = (x.astype(jnp.bfloat16) for x in (k, v))  # as the kernel reads them
    program = partial(from_jax(paged_attention), pages_per_compute_block=2)
    fast = assert_engines_agree(program, *arrays, precision="highest")
    shapes = (tpusim.Shape(x.shape, x.dtype) for x in (q, k, v))
    assert tpusim.run(program, *shapes, *rest, precision="highest").cycles == fast.cycles
    for row in np.flatnonzero(LENGTHS):
        keys, values = (x[:, PAGES[row]].reshape(2, -1, 128)[:, : LENGTHS[row]] for x in (k, v))
        weights = np.exp(q[row].reshape(2, 8, 128) @ keys.mT)
        expected = weights @ values / weights.sum(-1, keepdims=True)
        np.testing.assert_allclose(fast.output[row], expected.reshape(16, 128), atol=1e-5)


@slow
def test_splash_attention_and_its_gradient():
    mask = splash.MultiHeadMask(
        [splash.CausalMask((256, 256)), splash.LocalMask((256, 256), (40, 0), 0)]
    )
    attention = splash.make_splash_mha_single_device(mask)
    function = jax.value_and_grad(lambda *arrays: (attention(*arrays) ** 2).mean(), (0, 1, 2))
    assert_interpreted(function, Q[0], K[0], V[0])
