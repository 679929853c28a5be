"""Each primitive's graph, evaluated in NumPy, against JAX's own result."""

from functools import partial

import numpy as np
import pytest

from tests.graphs import evaluated, normal
from tests.importers.jax_reference import run_by_jax
from tpusim.importers.jaxpr import from_jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

X, Y, ROW = normal(4, 6), normal(4, 6, seed=1), normal(6)
CUBE, IMAGES, FILTERS = normal(3, 4, 5), normal(2, 4, 7, 6), normal(6, 2, 3, 2)
INTS = np.array([[-(2**31), -7, -6, -1, 0, 1], [2, 6, 7, 100, 12345678, 2**31 - 1]], np.int32)
DIVISORS = np.array([[3, -2, 3, 7, -5, 1], [-(2**31), 4, -7, 9, 77, -3]], np.int32)
IDS, WILD = np.array([3, 0, 3, 1], np.int32), np.array([-9, -1, 2, 4, 7], np.int32)
HALF, SEED = X.astype(jnp.bfloat16), np.int32(7)


def unsigned(function):
    def on_bits(*arrays):
        results = function(*(lax.bitcast_convert_type(x, jnp.uint32) for x in arrays))
        return [x.view(jnp.int32) if x.dtype == jnp.uint32 else x for x in results]

    return on_bits


def each(*functions):
    return lambda *arrays: [function(*arrays) for function in functions]


def named(module, names):
    return each(*(getattr(module, name) for name in names.split()))


def pooled(x, function=lax.max, initial=-np.inf, padding="SAME"):
    return lax.reduce_window(x, initial, function, (1, 1, 3, 2), (1, 1, 2, 2), padding)


def convolved(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), feature_group_count=2)


def squared(function, **options):
    return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), **options)


def recurrent(w, xs, **options):
    return lax.scan(lambda h, x: (jnp.tanh(h * w + x), h.sum() * x), xs[0], xs, **options)


def collatz(n):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, tangents: (straight_through(*xs), 3 * tangents[0]))


def keys_through_a_scan(seed):
    def step(key, other):
        key, drawn = jax.random.split(key)
        return key, (jax.random.uniform(drawn) + jax.random.uniform(other), drawn)

    key = jax.random.key(seed)
    _, (numbers, keys) = lax.scan(step, key, jax.random.split(key, 3))
    return numbers, jax.vmap(jax.random.normal)(keys[::-1])


CASES = {
    "unary": (named(lax, "neg abs sign floor ceil exp exp2 expm1 tanh sin cos erf square"), X),
    "positive": (lambda x: named(lax, "log log1p sqrt rsqrt lgamma digamma")(abs(x) + 0.1), X),
    "composed": (named(lax, "logistic cbrt tan atan sinh cosh asinh erfc is_finite"), X),
    "inverse": (lambda x: [*named(lax, "asin acos atanh erf_inv")(x / 9), lax.acosh(x + 9)], X),
    "binary": (named(lax, "add sub mul div rem max min atan2 nextafter lt le gt ge eq ne"), X, Y),
    "powers": (lambda x, y, n: [abs(x) ** y, x**3, x**-2, x**0, x**11, x[0, :4] ** n], X, Y, IDS),
    "rounding": (lambda x: each(jnp.round, lax.round, jnp.trunc)(jnp.round(x * 2) / 2), X),
    "integers": (named(jnp, "floor_divide mod bitwise_and bitwise_or bitwise_xor"), INTS, DIVISORS),
    "truncating": (named(lax, "div rem"), INTS, DIVISORS),
    "by constants": (
        lambda x: [f(x, n) for f in (lax.div, lax.rem) for n in (1, 2, 3, -3, 2**31 - 1)],
        INTS,
    ),
    "shifts": (
        lambda x: named(lax, "shift_left shift_right_logical shift_right_arithmetic")(x, x & 31),
        INTS,
    ),
    "bits": (named(lax, "population_count clz bitwise_not"), INTS),
    "bools": (lambda x, y: named(jnp, "add multiply logical_xor maximum")(x > 0, y > 0), X, Y),
    "casts": (lambda x: [(x * 90).astype(t) for t in (jnp.int8, int, bool, jnp.bfloat16)], X),
    "bitcasts": (lambda x: [x.view(jnp.int32), lax.reduce_precision(x, 5, 3)], X),
    "bf16": (lambda x: [x * 2 + 1, x.sum(0), x.T @ x, jnp.maximum(x, 0)], HALF),
    "int8 dot": (
        lambda x: jnp.dot(x, x.T, preferred_element_type=jnp.int32),
        (X * 40).astype(np.int8),
    ),
    "select": (lambda x, n: [lax.select_n(n % 3, *x.T[:3]), jnp.clip(x, -0.5, 0.2)], X, IDS),
    "unsigned": (unsigned(named(lax, "div rem lt ge max min mul sub")), INTS, DIVISORS),
    "unsigned reductions": (unsigned(named(jnp, "max min argmax sort sum float32")), INTS),
    "to unsigned": (lambda x: (abs(x) * 1.5e9).astype(jnp.uint32).view(jnp.int32), X),
    "layout": (
        lambda x: [x.T, x.reshape(6, 10, order="F"), x[::-1, 1:, ::2], jnp.tile(x, (2, 1, 2))],
        CUBE,
    ),
    "joins": (
        lambda x: [*jnp.split(x, [1, 3]), jnp.stack(jnp.unstack(x), 1), jnp.roll(x, 2, 1)],
        X,
    ),
    "pads": (lambda x: [lax.pad(x, 1.5, [(1, -1, 0), (-2, 2, 2)]), jnp.pad(x, 2, "reflect")], X),
    "constants": (lambda x: [x + np.arange(6.0), jnp.tril(x), jnp.eye(3), x.size], X),
    "empty": (
        lambda x: [jnp.concatenate([x[:0], x]), x[:0].sum(0), x[:, :0] @ x[:0], jnp.pad(x[:0], 1)],
        X,
    ),
    "reductions": (named(jnp, "sum prod max min mean var argmax argmin any all"), X),
    "along axes": (lambda x: [x.sum((0, 2)), x.argmax(1), jax.nn.logsumexp(x, 0)], CUBE),
    "bitwise reductions": (
        lambda x: [f(x, (1,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)],
        INTS,
    ),
    "own reducer": (lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.hypot(a, b), (1,)), X),
    "cumulative": (named(lax, "cumsum cumprod cummax cummin cumlogsumexp"), X),
    "sorting": (lambda x: [jnp.sort(x), jnp.argsort(jnp.round(x), 0), *lax.top_k(x, 2)], X),
    "searching": (lambda x, y: [jnp.searchsorted(jnp.sort(x), y), jnp.median(y)], ROW, Y),
    "einsum": (lambda x, y: [jnp.einsum("bij,ik->kbj", x, y), x @ x.mT, y[0] @ y[1]], CUBE, X),
    "gathers": (
        lambda x, n: [x[n], x[:, n], x[n, n], jnp.take(x, n, 0), x.at[n].get(mode="clip")],
        X,
        WILD,
    ),
    "along": (lambda x, n: [jnp.take_along_axis(x, n[:, None], 1), x[n[0]], jnp.diag(x)], X, IDS),
    "dynamic": (
        lambda x, n: [
            lax.dynamic_slice(x, (n[0], n[3]), (2, 3)),
            lax.dynamic_update_slice(x, x[:2, :2], (n[3], n[0])),
        ],
        X,
        IDS,
    ),
    "scatters": (
        lambda x, n: [
            getattr(x.at[n], name)(x[:1] + 2) for name in ("add", "subtract", "min", "max", "set")
        ],
        X,
        WILD,
    ),
    "static scatters": (lambda x: [x.at[1:3, 2].set(0), x.at[:].mul(2), x.at[::2].add(1)], X),
    "applied": (lambda x, n: x.at[n].apply(jnp.sin), X, IDS),
    "segments": (lambda x, n: [jax.ops.segment_sum(x, n, 5), jnp.bincount(n, length=4)], X, IDS),
    "convolution": (convolved, IMAGES, FILTERS),
    "convolution's gradient": (squared(convolved, argnums=(0, 1)), IMAGES, FILTERS),
    "pools": (
        lambda x: [pooled(x), pooled(x, lax.add, 0.0), pooled(x, lax.mul, 1.0, "VALID")],
        IMAGES,
    ),
    "pools' gradients": (
        each(squared(pooled), squared(partial(pooled, function=lax.add, initial=0.0))),
        IMAGES,
    ),
    "pool's tangent": (lambda x: jax.jvp(pooled, (x,), (x * x,)), IMAGES),
    "scan": (recurrent, ROW, X),
    "scan in reverse": (partial(recurrent, reverse=True, unroll=3), ROW, X),
    "scan unrolled": (partial(recurrent, reverse=True, unroll=True), ROW, X),
    "scan of nothing": (lambda x: lax.scan(lambda c, r: (c + r, ()), x[0], x[:0])[0], X),
    "scan's gradient": (squared(lambda *a: recurrent(*a)[1], argnums=(0, 1)), ROW, X),
    "while": (collatz, SEED),
    "while under vmap": (jax.vmap(collatz), IDS + 4),
    "fori": (lambda x, n: lax.fori_loop(1, n, lambda i, c: c * 0.5 + i, x), X, SEED),
    "switch": (
        lambda x, n: [lax.switch(i, [jnp.sin, jnp.exp, lambda x: x], x) for i in (*n, n[0] - 9)],
        X,
        IDS,
    ),
    "cond's gradient": (squared(lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.exp, x)), X),
    "custom_vjp": (each(clipped_gradient, squared(clipped_gradient)), X),
    "custom_jvp": (each(straight_through, squared(straight_through)), X),
    "remat": (squared(jax.checkpoint(lambda x: jnp.sin(jnp.tanh(x) @ x.T))), X),
    "hessian": (jax.hessian(lambda x: jax.nn.logsumexp(x * x)), ROW),
    "activations": (named(jax.nn, "relu gelu silu softplus softmax log_softmax elu mish"), X),
    "attention": (lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True), IMAGES),
    "random": (
        lambda n: [
            draw(jax.random.fold_in(jax.random.PRNGKey(n), 5), shape=(3, 5))
            for draw in (
                jax.random.uniform,
                jax.random.normal,
                jax.random.bernoulli,
                partial(jax.random.randint, minval=-3, maxval=1000),
            )
        ],
        SEED,
    ),
    "sampling": (
        lambda x: [
            jax.random.categorical(jax.random.key(3), x),
            jax.random.permutation(jax.random.key(3), x),
        ],
        X,
    ),
    "keys in a scan": (keys_through_a_scan, SEED),
}
QUICK = ("binary", "by constants", "unsigned", "empty", "gathers", "scan", "switch", "remat")


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_the_graph_computes_what_jax_does(name):
    function, *arrays = CASES[name]
    program = from_jax(lambda *arrays: jax.tree.leaves(function(*arrays)))
    ours = jax.tree.leaves(evaluated(program, *arrays))
    theirs = run_by_jax(function, *arrays)
    for number, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), number
        if jnp.issubdtype(x.dtype, jnp.floating):
            slack = 2e-5 if x.dtype == np.float32 else 1e-2
            np.testing.assert_allclose(
                np.float32(x), np.float32(y), slack, slack, err_msg=str(number)
            )
        else:
            np.testing.assert_array_equal(x, y, str(number))


def test_code_for_several_platforms_takes_the_tpus_branch():
    def function(x):
        return lax.platform_dependent(x, cpu=jnp.sin, tpu=jnp.negative, default=jnp.cos)

    assert np.array_equal(evaluated(from_jax(function), X), -X)
