"""Masks, flipped indices and chaos are no excuse for a fault, and no ground for a false alarm."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tests.planted import SPOILERS
from tpusim import kernels, nn

rng = np.random.default_rng(7)
X, W = rng.standard_normal((64, 128), np.float32), rng.standard_normal((128, 128), np.float32) / 11
CAUSAL = np.tri(64, 128, dtype=bool)


def untracked(reference):
    return lambda *arrays: reference(*map(np.asarray, arrays))


either_reference = pytest.mark.parametrize("wrap", [lambda f: f, untracked])


def top_1(z):
    return np.where(z == z.max(1, keepdims=True), z, 0)


@either_reference
@pytest.mark.parametrize(
    "wrong", [partial(np.argmin, axis=1), lambda z: z.argmax(1) + 1, lambda z: z.argmax(1) * 0]
)
def test_a_wrong_argmax_of_computed_values_fails(wrong, wrap):
    def reference(x, w):
        return (np.tanh(x @ w) @ w).argmax(1)

    assert tpusim.validate(reference, X, W, reference=wrap(reference)).ok
    program = lambda x, w: wrong(np.tanh(x @ w) @ w)  # noqa: E731
    assert not tpusim.validate(program, X, W, reference=wrap(reference)).ok


@either_reference
@pytest.mark.parametrize(
    "finish",
    [
        top_1,
        lambda z: np.where(CAUSAL, z, -1e30),
        lambda z: np.where(CAUSAL, z, np.finfo(np.float32).min),
        lambda z: z + np.where(CAUSAL, 0, -1e9).astype(np.float32),
    ],
    ids=["gate", "mask", "lowest", "added mask"],
)
def test_a_gate_or_a_mask_hides_no_fault(finish, wrap):
    def check(spoil):
        reference = wrap(lambda x, w: finish(x @ w))
        return tpusim.validate(lambda x, w: finish(spoil(x @ w)), X, W, reference=reference)

    assert check(lambda z: z).ok
    assert [name for name, spoil in SPOILERS.items() if check(spoil).ok] == []


@either_reference
def test_one_small_element_that_is_1_per_cent_off_fails(wrap):
    product = X @ W
    gains = np.ones_like(product)
    gains.flat[np.abs(np.abs(product) - 0.1).argmin()] = 1.01
    program = lambda x, w: kernels.matmul(x, w) * gains  # noqa: E731
    assert not tpusim.validate(program, X, W, reference=wrap(np.matmul)).ok


def test_a_chaotic_loop_passes():
    def recurrent(x, w):
        return nn.fori_loop(0, 40, lambda _, h: np.tanh(3 * (h @ w)), x)

    start = rng.uniform(0.1, 0.9, (8, 512)).astype(np.float32)
    assert tpusim.validate(
        lambda s: nn.fori_loop(0, 60, lambda _, s: 3.9 * s * (1 - s), s), start
    ).ok
    assert tpusim.validate(recurrent, X[:8], W, reference=recurrent).ok


def residual(x, w):
    for _ in range(5):
        x = x + x @ w
    return x


@pytest.mark.parametrize(
    "function",
    [lambda x, w: x @ w + x @ w.T, lambda x, w: (x @ w).astype(np.float32).sum(1), residual],
)
def test_jaxs_own_bf16_dots_are_no_narrow_accumulator(function):
    pytest.importorskip("jax")
    args = X.astype(bfloat16), W.astype(bfloat16)
    assert tpusim.validate(tpusim.from_jax(function), *args, reference=function).ok


@either_reference
def test_a_kernel_may_give_bf16_on_the_way_to_an_f32_loss(wrap):
    def loss(x, w):
        return np.square(kernels.matmul(x, w, out_dtype="bf16").astype(np.float32)).mean(1)

    reference = wrap(lambda x, w: np.square(x @ w).mean(1))
    assert tpusim.validate(loss, X.astype(bfloat16), W.astype(bfloat16), reference=reference).ok


def test_partial_sums_that_are_accumulated_in_bf16_without_a_loop_fail():
    def by_parts(x, w):
        return sum((x[:, k : k + 4] @ w[k : k + 4]).astype(bfloat16) for k in range(0, 128, 4))

    args = X.astype(bfloat16), W.astype(bfloat16)
    assert "loses more" in tpusim.validate(by_parts, *args, reference=np.matmul).problem


def test_a_jax_reference_may_use_jaxs_own_methods():
    pytest.importorskip("jax")
    program = tpusim.from_jax(lambda x: x.at[0].add(1.0))
    assert tpusim.validate(program, X, reference=program).ok


@pytest.mark.parametrize("x", [np.full_like(X, 0.7), abs(X) * 0.88])
@pytest.mark.parametrize("total", [4.5, 7.5])
def test_cancellation_hides_no_scale(x, total):
    def slope(x, w, scale=1):
        return (1 - np.tanh(x @ w) ** 2) * scale

    w = np.full_like(W, total / 128 / 0.7)
    for scale in (1, 1.01, -1):
        verdict = tpusim.validate(partial(slope, scale=scale), x, w, reference=slope)
        assert verdict.ok == (scale == 1)
