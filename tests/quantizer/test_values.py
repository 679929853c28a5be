"""Quantised programs against the definition, written out in float64."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tpusim
from tpusim import nn, quantize

FORMATS = {
    "int8": (None, 127),
    "int4": (None, 7),
    "e4m3": (ml_dtypes.float8_e4m3fn, 448),
    "e5m2": (ml_dtypes.float8_e5m2, 57344),
    "fp4": (ml_dtypes.float4_e2m1fn, 6),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def narrowed(x, dtype, axis, block=None):
    """What `x` stands for, with a scale for each `block` along `axis`."""
    if dtype is None:
        return x.astype(np.float64)
    if block:
        parts = np.split(x, range(block, x.shape[axis], block), axis)
        return np.concatenate([narrowed(part, dtype, axis) for part in parts], axis)
    narrow, largest = FORMATS[dtype]
    scale = abs(x).max(axis, keepdims=True) / np.float32(largest)
    return ((x / scale).astype(narrow) if narrow else np.rint(x / scale)).astype(float) * scale


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def output(fn, *args, **options):
    return tpusim.run(fn, *args, precision="highest", **options).output


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("both", [False, True], ids=["weights", "both"])
@pytest.mark.parametrize("block", [None, 48])
def test_a_matmul_is_the_product_of_its_narrowed_operands(dtype, both, block):
    x, w, activations = normal(9, 200), normal(200, 70), dtype if both else None
    expected = narrowed(x, activations, 1, block) @ narrowed(w, dtype, 0, block)
    found = output(quantize(np.matmul, dtype, activations, block), x, w)
    # Blocks of both operands are widened to bf16.
    assert error(found, expected) < (4e-3 if both and block else 1e-6) < error(x @ w, expected)


def test_activations_alone_leave_the_weight_whole():
    x, w = normal(9, 200), normal(200, 70)
    found = output(quantize(np.matmul, activations="int8"), x, w)
    assert error(found, narrowed(x, "int8", 1) @ w) < 1e-6


@pytest.mark.parametrize("columns", [5, 300])
def test_a_weight_may_be_on_the_left(columns):
    w, x = normal(70, 200), normal(200, columns)
    found = output(quantize(lambda w, x: w @ abs(x), "int4", "int8"), w, x)
    assert error(found, narrowed(w, "int4", 1) @ narrowed(abs(x), "int8", 0)) < 1e-6


def test_a_weight_is_seen_through_views_and_may_be_captured():
    x, flat = normal(2, 5, 4, 40), normal(26 * 160)

    def project(x):
        return np.einsum("bthd,nhd->btn", x, flat.reshape(26, 4, 40)[2:])

    def project_argument(x, flat):
        return np.einsum("bthd,nhd->btn", x, flat.reshape(26, 4, 40)[2:])

    expected = x.reshape(2, 5, 160) @ narrowed(flat.reshape(26, 160)[2:], "int8", 1).T
    assert error(output(quantize(project, "int8"), x), expected) < 1e-6
    assert error(output(quantize(project_argument, "int8"), x, flat), expected) < 1e-6


def test_a_product_of_two_activations_is_narrow_only_with_activations():
    q, k, w = normal(2, 8, 64), normal(2, 16, 64), normal(16, 8)

    def scores(q, k, w):
        return (abs(q) @ abs(k).mT) @ w

    exact = abs(q) @ abs(k).mT
    assert error(output(quantize(scores, "int4"), q, k, w), exact @ narrowed(w, "int4", 0)) < 1e-6
    rough = narrowed(abs(q), "int4", 2) @ narrowed(abs(k), "int4", 2).mT
    found = output(quantize(scores, None, "int4"), q, k, w)
    assert error(found, narrowed(rough.astype(np.float32), "int4", 2) @ w) < 1e-5


def test_repeated_heads_have_the_scales_of_their_originals():
    def scores(q, k):
        return q @ np.repeat(k, 2, axis=0).mT

    q, k = normal(6, 4, 64), normal(3, 16, 64)
    expected = scores(narrowed(q, "int8", 2), narrowed(k, "int4", 2))
    assert error(output(quantize(scores, "int4", "int8"), q, k), expected) < 1e-6


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (40, 1), (16, 2), (16, 16)])
def test_a_convolution_has_a_scale_for_each_filter_and_image(channels, groups):
    x, w = normal(2, 8, 8, channels), normal(3, 3, channels // groups, 16)
    conv = partial(nn.conv, groups=groups)
    expected = conv(narrowed(x, "int8", (1, 2, 3)), narrowed(w, "int4", (0, 1, 2)))
    assert error(output(quantize(conv, "int4", "int8"), x, w), expected) < 1e-6


def test_a_convolutions_blocks_are_of_input_channels():
    x, w = normal(1, 8, 8, 40), normal(3, 3, 40, 16)
    parts = [narrowed(part, "int4", (0, 1, 2)) for part in np.split(w, [16, 32], 2)]
    found = output(quantize(nn.conv, "int4", block=16), x, w)
    assert error(found, nn.conv(x, np.concatenate(parts, 2))) < 1e-6


def test_a_tied_table_is_looked_up_whole_and_multiplied_narrow():
    table, ids = normal(50, 64), np.arange(8, dtype=np.int32)
    found = output(quantize(lambda t, ids: nn.embedding(t, ids) @ t.T, "int4"), table, ids)
    assert error(found, table[ids] @ narrowed(table, "int4", 1).T) < 1e-6


def test_a_loop_takes_each_layer_from_a_stack_and_a_branch_has_its_own():
    x, stack, w = normal(8, 64), normal(3, 64, 64) / 8, normal(64, 64)

    def model(x, stack, w):
        x = nn.fori_loop(0, 3, lambda i, x: x @ stack[i].T, x)
        return nn.cond(x.sum() < np.inf, lambda: x @ w, lambda: x)

    expected = model(x, narrowed(stack, "int4", 2), narrowed(w, "int4", 0))
    assert error(output(quantize(model, "int4"), x, stack, w), expected) < 1e-6


@pytest.mark.parametrize("dtype", ["int8", "e4m3", "fp4"])
@pytest.mark.parametrize("block", [None, 32])
def test_zeros_stay_zero_and_what_is_not_finite_spoils_only_its_row_or_column(dtype, block):
    x, w = normal(9, 200), normal(200, 70)
    x[0], x[1, 3], x[2, 150], x[3] = 0, np.nan, np.inf, x[3] * 1e30
    w[:, 0], w[7, 1], w[9, 2] = 0, np.nan, -np.inf
    found = output(quantize(np.matmul, dtype, dtype, block), x, w)
    with np.errstate(invalid="ignore"):
        expected = x @ w
    assert np.array_equal(np.isfinite(found), np.isfinite(expected))
    assert not found[expected == 0].any()


def test_a_sum_too_long_for_int32_does_not_wrap():
    x = np.ones((1, 140_000), np.float32)
    found = output(quantize(np.matmul, "int8", "int8"), x, x.T.copy())
    assert found.item() == pytest.approx(140_000, rel=1e-4)


def test_a_chip_that_lacks_the_format_widens_it_and_says_so():
    x, w, program = normal(9, 200), normal(200, 70), quantize(np.matmul, "int8", "int8")
    with pytest.warns(UserWarning, match="v7 does not multiply int8 by int8"):
        found = output(program, x, w, chip="v7")
    assert error(found, output(program, x, w)) < 1e-6


def test_on_plain_arrays_it_computes_the_same_in_numpy():
    def layer(x, params, *, gain=1):
        return {"y": gain * (x @ params["w"])}

    x, w = normal(9, 200), normal(200, 70)
    found = quantize(layer, "int4", "int8")(x, {"w": w}, gain=2)["y"]
    assert error(found, 2 * narrowed(x, "int8", 1) @ narrowed(w, "int4", 0)) < 1e-6


def test_both_engines_agree():
    program, args = quantize(np.matmul, "int4", "int8", 128), (normal(9, 200), normal(200, 70))
    fast, stepped = (tpusim.run(program, *args, engine=x) for x in ("fast", "stepped"))
    assert (fast.cycles, fast.output.tobytes()) == (stepped.cycles, stepped.output.tobytes())
