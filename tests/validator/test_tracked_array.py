"""References beyond a bare dot: float32 arithmetic passes, and a small fault does not."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from tpusim.validator.dot_bounds import PRECISIONS, MxuModel
from tpusim.validator.references import tracked_results
from tpusim.validator.verdict import check_outputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

f32 = np.float32
rng = np.random.default_rng(0)


def normal(*shape):
    """Float32 values that bf16 holds, so that NumPy's products are the MXU's."""
    return f32(rng.normal(size=shape).astype(bfloat16))


def check(output, reference, *args, precision="highest"):
    return check_outputs([output], reference, args, MxuModel(128, PRECISIONS[precision]))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def gelu(a, b, bias):
    x = np.einsum("...mk,nk->...mn", a, b) + bias
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def conv(x, w):
    x = np.pad(x, ((1, 1), (1, 1), (0, 0)))
    out = np.zeros((6, 6, 4), f32)
    for i, j in np.ndindex(3, 3):
        out += x[i : i + 6, j : j + 6] @ w[i, j]
    return out


def attention(q, k, v, masked=-np.inf):
    k, v = (np.repeat(x, len(q) // len(k), axis=0) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    return softmax(np.where(np.tri(q.shape[1], dtype=bool), scores, masked)) @ v


def paged(q, pages, table, lengths):
    out = np.zeros_like(q)
    for i, length in enumerate(lengths):
        keys = pages[table[i]].reshape(-1, q.shape[-1])[:length]
        out[i][:] = softmax(np.where(np.arange(length) < length - 1, keys @ q[i], -1e30)) @ keys
    return out


def grouped(x, w, sizes):
    ends = np.cumsum(sizes)
    return np.concatenate([x[end - int(sizes[g]) : end] @ w[g] for g, end in enumerate(ends)])


def moves(x):
    left, right = np.split(np.pad(x * 3, 1, constant_values=0.1), 2, axis=1)
    both = np.stack([left.T, np.flip(right, 0).transpose(1, 0)])
    return np.broadcast_to(both[:, None], (2, 3, *both.shape[1:])).reshape(6, -1)


X, QKV = normal(8, 32), (normal(4, 9, 16), normal(2, 9, 16), normal(2, 9, 16))
CASES = {
    "relu": (lambda a, b: np.maximum(np.dot(a, b.T) - 1, 0), X, normal(5, 32)),
    "gelu": (gelu, normal(2, 8, 32), normal(5, 32), normal(5)),
    "silu past overflow": (lambda x: x / (1 + np.exp(-x)), X * 64),
    "tensordot": (lambda a, b: np.tensordot(a, b, ([0, 2], [0, 2])), *QKV[1:]),
    "conv": (conv, normal(6, 6, 8), normal(3, 3, 8, 4)),
    "softmax": (softmax, X * 32),
    "layer norm": (lambda x: (x - x.mean(0)) / np.sqrt(np.var(x, axis=0) + 1e-5), X),
    "rms norm": (lambda x: x * np.reciprocal(np.mean(np.square(x), 1)[:, None] ** 0.5), X),
    "attention": (attention, *QKV),
    "attention, finite mask": (lambda *qkv: attention(*qkv, np.finfo(f32).min), *QKV),
    "paged": (paged, X[:2], normal(5, 4, 32), np.int32([[3, 0], [1, 4]]), np.int32([7, 5])),
    "grouped": (grouped, X, normal(3, 32, 4), np.int32([3, 0, 5])),
    "elementwise": (lambda x: np.log(abs(-x) + 2) * np.exp2(x.clip(-1, 1)) - x.min(), X),
    "logic": (lambda x: np.where((x * 3 > 0.7) & ~(x == 1), x / 3, x), X),
    "moves": (moves, X),
}


@pytest.mark.parametrize("name", CASES)
def test_a_reference_is_tracked_and_its_bound_is_tight(name):
    reference, *args = CASES[name]
    output = reference(*args)
    assert output.dtype == f32
    mxu = MxuModel(128, PRECISIONS["highest"])
    (expected,) = tracked_results([output], reference, args, args, mxu)
    assert not expected.is_exact
    verdict = check(output, reference, *args)
    assert verdict.ok and verdict.unchecked == 0
    worst = np.unravel_index(np.abs(output).argmax(), output.shape)
    output[worst] *= 1.001
    verdict = check(output, reference, *args)
    assert not verdict.ok and verdict.worst_index == worst


def test_online_softmax_with_bf16_weights_passes_as_attention():
    q, k, v = normal(1, 64, 16), normal(1, 64, 16), normal(1, 64, 16)

    def flash(rescales):
        top, total, out = f32(-np.inf), f32(0), f32(0)
        for start in range(0, 64, 16):
            block = slice(start, start + 16)
            scores = np.where(np.tri(64)[:, block], q @ k[:, block].mT * 0.25, -np.inf)
            new_top = np.maximum(top, scores.max(-1, keepdims=True))
            weights, fade = np.exp(scores - new_top), np.exp(top - new_top)
            top, total = new_top, total * fade + weights.sum(-1, keepdims=True)
            out = out * (fade if rescales else 1) + f32(weights.astype(bfloat16)) @ v[:, block]
        return out / total

    assert check(flash(True), attention, q, k, v, precision="default").ok
    assert not check(flash(True), attention, q, k, v, precision="highest").ok
    assert not check(flash(False), attention, q, k, v, precision="default").ok


@pytest.mark.parametrize("dtype", [np.int8, float8_e4m3fn])
def test_a_scaled_narrow_matmul(dtype):
    a, b, scale = (X * 20).astype(dtype), (X.T * 9).astype(dtype), rng.random(8, f32)
    output = f32(a) @ f32(b) * scale
    assert check(output, lambda a, b, scale: (a @ b) * scale, a, b, scale).ok
    assert not check(output * f32(1.001), lambda a, b, scale: (a @ b) * scale, a, b, scale).ok


def test_each_bf16_op_may_round():
    x = X.astype(bfloat16)
    assert check(x * x + x, lambda x: x * x + x, x).ok
    assert not check(x * x + x, lambda x: x.astype(f32) * x + x, x).ok


def test_a_cast_of_an_exact_value_must_be_the_nearest():
    x = rng.random(50, f32)
    assert check(x.astype(bfloat16), lambda x: x.astype(bfloat16), x).bound_used == 0
    assert not check(x, lambda x: x.astype(bfloat16).astype(f32), x).ok


def test_a_step_goes_either_way_only_near_its_edge():
    x = f32([1 / 3, 0.5])  # 3x is just above 1 in float64, and 1 in float32
    assert check(x * 3 > 1, lambda x: x * 3 > 1, x).ok
    assert check(np.where(x * 3 > 1, x, -x), lambda x: np.where(x * 3 > 1, x, -x), x).ok
    assert not check(np.array([True, False]), lambda x: x * 3 > 1, x).ok
    assert check(np.int8([1, 2]), lambda x: np.ceil(x * 3).astype(np.int8), x).ok
    assert not check(np.int8([1, 1]), lambda x: np.ceil(x * 3).astype(np.int8), x).ok


def test_a_pole_within_the_bound_leaves_an_element_unchecked():
    x = f32([1 / 3, 0.5])
    verdict = check(1 / (x * 3 - 1), lambda x: 1 / (x * 3 - 1), x)
    assert not verdict.ok and verdict.unchecked == 1


def test_a_reference_cannot_change_the_inputs():
    def reference(x):
        x += 1
        return x.sum()

    x = np.ones(4, f32)
    assert check(f32(8), reference, x).ok
    assert x.tolist() == [1] * 4


def test_a_computed_infinity_becomes_nan_in_e4m3():
    def reference(x):
        return (x * 3).astype(float8_e4m3fn).astype(f32)

    x = f32([np.inf, 1])
    assert check(f32([np.nan, 3]), reference, x).ok
    assert not check(f32([np.inf, 3]), reference, x).ok


def test_a_computed_exponent_may_round_to_an_integer():
    x = f32([1 / 3])
    assert check(f32([-2]), lambda x: (-2.0) ** (x * 3), x).bound_used == 0
    assert check(f32([1]), lambda x: np.nan ** (x * 3 - 1), x).bound_used == 0
    assert check(f32([1]), lambda x: (x * 3) ** np.nan, x).bound_used == 0
