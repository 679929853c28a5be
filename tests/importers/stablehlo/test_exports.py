"""What JAX exports gives the values that JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16, float8_e4m3fn

rng = np.random.default_rng(0)
X = rng.standard_normal((6, 40), np.float32)
W = rng.standard_normal((40, 5), np.float32)
IMAGES = rng.standard_normal((2, 6, 6, 3), np.float32)
FILTERS = rng.standard_normal((3, 3, 3, 4), np.float32)
IDS = np.int32([3, -1, 3, 9, 0])
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3.5, 1e-30, 3e30, 7, np.inf, -np.inf, np.nan])
TIES = np.float32([[1, np.nan, 3, np.nan], [2, 5, 5, 2], [-np.inf] * 4, [0, -0.0, np.inf, np.inf]])


def pooled_loss(w, x):
    y = lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME").sum()


def attention(x, w):
    scores = jnp.where(jnp.tri(6, dtype=bool), x @ x.T / 8, -jnp.inf)
    return jax.nn.gelu(jax.nn.standardize(jax.nn.softmax(scores) @ x) @ w, approximate=False)


def collatz(n):
    def step(state):
        return lax.cond(state[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, state[0]), state[1] + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def switches(x):
    return [lax.switch(i, [jnp.negative, jnp.square, jnp.abs], x) for i in jnp.arange(-1, 4)]


PROGRAMS = {
    "attention": (attention, X, W),
    "gradient of pooling": (jax.grad(pooled_loss, (0, 1)), FILTERS, IMAGES),
    "scan": (lambda x: lax.scan(lambda c, row: (jnp.tanh(c + row), c.sum()), x[0], x), X),
    "while and cond": (collatz, np.int32(6)),
    "switch": (switches, X),
    "embedding": (lambda x, i: (x[i], jnp.take(x, i, axis=1), x[i, i]), X, IDS),
    "updates": (lambda x, i: (x.at[i].add(1), x.at[:, i].set(2), x.at[1:3, 5].mul(3)), X, IDS),
    "a whole update": (lambda x: x.at[::2].max(0), X),
    "dynamic slices": (lambda x, i: lax.dynamic_update_slice(x, x[i[0], None, :9], i[3:]), X, IDS),
    "arg extremes": (
        lambda x: [f(x, axis) for f in (jnp.argmax, jnp.argmin) for axis in (0, 1)],
        TIES,
    ),
    "sorts": (lambda x: (jnp.sort(x), jnp.argsort(x, 0)), TIES),
    "top k": (lambda x: (lax.top_k(x, 3), lax.top_k(jnp.round(x) + 0.5, 30)), X),
    "scans": (
        lambda x: (x.cumsum(1), lax.cummax(x, 1, True), x.cumprod(0), lax.cumlogsumexp(x)),
        X,
    ),
    "empty parts": (lambda x: (jnp.concatenate([x[:0], x]), x[:, :0].sum(1), x[:, :0] @ W[:0]), X),
    "narrow constants": (
        lambda: (
            jnp.asarray(X.astype(bfloat16)),
            jnp.asarray(EDGES.astype(bfloat16)),
            jnp.asarray(W.astype(float8_e4m3fn)),
            jnp.asarray(X > 0),
        ),
    ),
    "rounding": (
        lambda x: (lax.round(x), jnp.round(x), jnp.sign(x), lax.reduce_precision(x * 1.1, 5, 3)),
        EDGES,
    ),
    "remainders": (lambda x: lax.rem(x[:, None], x[None]), EDGES),
    "casts": (lambda x: (x.astype(np.int8), x.astype(np.int32), x.astype(bool)), EDGES * 100),
    "bits": (lambda x: [lax.bitcast_convert_type(x, t) for t in (np.int8, np.int32)], X),
    "wider bits": (lambda x: lax.bitcast_convert_type(x, np.int32), np.int8([[1, -2, 3, -4]])),
    "special": (
        lambda x: (lax.erf(x), lax.erfc(x), jnp.arcsinh(x), jnp.cbrt(x), jnp.arctan2(x, x[::-1])),
        EDGES,
    ),
}
EXACT = ("remainders", "rounding", "narrow constants")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_matches_jax(matches_jax, name):
    function, *arrays = PROGRAMS[name]
    matches_jax(function, *map(np.asarray, arrays), tolerance=2e-5 if name not in EXACT else 0)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_integers_at_their_edges(matches_jax, dtype):
    def every(x, y):
        shifts = lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
        alone = lax.clz, lax.population_count, lax.sign, lax.abs, lax.bitwise_not
        return [f(x, y) for f in (lax.div, lax.rem, *shifts)] + [f(x) for f in alone]

    limits = np.iinfo(dtype)
    values = np.array([limits.min, -7, -2, -1, 0, 1, 2, 7, 8, 31, 32, limits.max], dtype)
    matches_jax(every, *np.meshgrid(values, values))


def test_a_dot_takes_the_precision_that_it_states(loaded, evaluator):
    def error(precision):
        text = jax.jit(lambda a, b: jnp.dot(a, b, precision=precision)).lower(X, W).as_text()
        return abs(evaluator(loaded(text), X, W)[0] - X.astype(float) @ W).max()

    assert error("BF16_BF16_F32") > 1e-3 > error("high") > 1e-5 > error("highest")
