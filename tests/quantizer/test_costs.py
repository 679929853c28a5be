"""Narrow weights cost their own bytes and no more; scaling activations costs time."""

import jax
import numpy as np
import pytest

import tpusim
from tpusim import Error, Shape, nn, quantize

K = 2048


def bf16(*shape):
    return Shape(shape, "bf16")


def linear(x, w):
    return (x @ w.T).astype(x.dtype)


def layers(x, stack):
    return jax.lax.scan(lambda h, w: (h @ w.T, None), x, stack)[0]


def moved(result):
    return result.traffic["hbm_read"] + result.traffic["hbm_write"]


def test_decode_is_as_fast_as_with_weights_that_the_user_narrowed():
    x, w = bf16(1, 4096), bf16(8192, 4096)
    whole = tpusim.run(linear, x, w).cycles
    for dtype, speedup in (("int8", 1.85), ("e4m3", 1.75), ("int4", 3.4)):
        by_hand = tpusim.run(
            lambda x, w, s: (x @ w * s).astype(x.dtype),
            *(x, Shape((4096, 8192), dtype), Shape((1, 8192), "f32")),
        )
        assert tpusim.run(quantize(linear, dtype), x, w).cycles == by_hand.cycles < whole / speedup


@pytest.mark.parametrize("block", [None, 32, pytest.param(96, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fn", "x", "w", "reads"),
    [
        (linear, bf16(8, 4000), bf16(1024, 4000), 1),
        (lambda x, w: linear(linear(x, w), w), bf16(8, K), bf16(K, K), 2),
        (tpusim.from_jax(layers), Shape((1, K), "f32"), Shape((2, K, K), "f32"), 1),
        (nn.conv, bf16(1, 4, 4, 768), bf16(3, 3, 768, 512), 1),
    ],
    ids=["ragged K", "shared", "scan", "convolution"],
)
def test_dmas_move_only_the_narrow_weights_and_their_scales(fn, x, w, reads, block):
    stored = w.size / 2 + (4 * w.size / 32 if block else 0)
    compiled = tpusim.compile(program := quantize(fn, "int4", block=block), x, w)
    assert compiled.memory["HBM"] < 1.15 * stored and not compiled.memory["VMEM"] > w.size / 8
    assert reads * w.size / 2 < moved(tpusim.run(program, x, w)) < 1.15 * reads * stored


def test_xla_too_widens_blocks_inside_a_tall_matmul():
    program = quantize(linear, "int4", block=128)
    assert len(tpusim.run(program, bf16(8192, 512), bf16(512, 512), fuse="xla").kernels) == 1


def test_a_model_that_overflows_hbm_fits_with_narrow_weights():
    def model(x, weights):
        for w in weights:
            x = linear(x, w)
        return x

    args = bf16(1, 2**15), [bf16(2**15, 2**15)] * 9
    with pytest.raises(Error, match="of HBM"):
        tpusim.compile(model, *args)
    assert tpusim.compile(quantize(model, "int8"), *args).memory["HBM"] < 9.01 * 2**30


def test_narrow_activations_speed_up_the_mxu_and_their_scaling_is_timed():
    x = w = bf16(K, K)
    whole, narrow = (tpusim.run(fn, x, w) for fn in (linear, quantize(linear, "int8", "int8")))
    given = tpusim.run(np.matmul, *[Shape((K, K), "int8")] * 2)
    assert narrow.flops == whole.flops
    assert narrow.breakdown["mxu"] == pytest.approx(whole.breakdown["mxu"] / 2, rel=0.05)
    assert narrow.breakdown["vector"] > given.breakdown["vector"]
    assert len(narrow.kernels) == 2 and narrow.cycles < 0.8 * whole.cycles


def test_only_the_experts_that_have_rows_are_read_and_those_narrow():
    sizes, w = np.int32([5, 0, 3, 0]), bf16(4, 1024, 1024)
    result = tpusim.run(
        quantize(tpusim.from_jax(jax.lax.ragged_dot), "int8"), bf16(8, 1024), w, sizes
    )
    assert moved(result) == pytest.approx(w.size / 2, rel=0.05)


def test_keys_that_a_group_of_queries_shares_are_scaled_and_read_once():
    def scores(q, k):
        return q @ np.repeat(k, 4, axis=0).mT

    k = bf16(2, K, 128)
    result = tpusim.run(quantize(scores, "int8"), bf16(8, 1, 128), k)
    assert result.traffic["hbm_read"] < 1.2 * k.size


def test_a_weight_that_the_chip_computes_is_scaled_on_the_chip():
    def model(x, a, b):
        return quantize(np.matmul, "int8")(x, a @ b)

    with pytest.warns(UserWarning, match="scaling it is timed"):
        result = tpusim.run(model, *[bf16(128, 128)] * 3)
    assert any("reduce" in row.members for row in result.ops)
