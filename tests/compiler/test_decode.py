"""A decoder layer's step over a donated KV cache, written plainly in JAX, against its floor."""

import math
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import graph_of, normal
from tpusim import Shape
from tpusim.compiler.graph.passes.repeated_batches import share_repeated_batches
from tpusim.ir import ops

BATCH, TOKENS, HEADS, GROUPS, WIDTH, MODEL, HIDDEN = 64, 2048, 32, 8, 128, 4096, 14336
WEIGHTS = {
    **dict.fromkeys("qo", (MODEL, MODEL)),
    **dict.fromkeys(("gate", "up"), (MODEL, HIDDEN)),
    "down": (HIDDEN, MODEL),
}


def layer(w, keys, values, x, at, *, axes, repeats):
    """`axes` names the cache's: batch, tokens, groups of heads and width."""
    import jax
    import jax.numpy as jnp

    def normed(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    h, width = normed(x), keys.shape[-1]
    sequences = jnp.arange(BATCH) if at.ndim else slice(None)
    place = (sequences, at) if axes == "btgd" else (sequences, slice(None), at)
    k, v = caches = [
        cache.at[place].set((h @ w[name]).reshape(BATCH, GROUPS, width).astype(cache.dtype))
        for cache, name in ((keys, "k"), (values, "v"))
    ]
    k, v = (jnp.repeat(c, repeats, axes.index("g")).astype(x.dtype) for c in (k, v))
    q = (h @ w["q"]).reshape(BATCH, GROUPS * repeats, -1, width)
    scores = jnp.einsum(f"bgrd,{axes}->bgrt", q, k).astype(jnp.float32) / math.sqrt(width)
    seen = jnp.arange(TOKENS) <= at.reshape(-1, 1, 1, 1)
    attention = jax.nn.softmax(jnp.where(seen, scores, -1e30)).astype(x.dtype)
    x += jnp.einsum(f"bgrt,{axes}->bgrd", attention, v).reshape(BATCH, MODEL) @ w["o"]
    h = normed(x)
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], caches


@pytest.mark.parametrize(
    ("axes", "dtype", "repeats", "positions", "fuse"),
    [
        ("btgd", "bf16", 1, (), "xla"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("btgd", "bf16", 1, (), "full"),
                ("bgtd", "bf16", 1, (), "xla"),
                ("bgtd", "int8", 1, BATCH, "full"),
                ("btgd", "int8", 1, BATCH, "full"),
                ("btgd", "bf16", HEADS // GROUPS, (), "xla"),
            ]
        ),
    ],
)
def test_a_step_reads_the_weights_and_the_cache_once(axes, dtype, repeats, positions, fuse):
    assert 1 < times_the_floor(axes, dtype, repeats, positions, fuse) < 1.5


@pytest.mark.slow
def test_both_caches_of_narrow_heads_shed_their_padding():
    assert 1 < times_the_floor("bgtd", "bf16", 1, (), "full", width=64) < 1.25


@pytest.mark.slow
def test_narrow_keys_that_stay_padded_are_not_transposed_in_memory():
    """A scatter takes its array as written, so half of what the step reads of it is padding."""
    assert 1 < times_the_floor("bgtd", "bf16", 1, BATCH, "full", width=64) < 1.55


def times_the_floor(axes, dtype, repeats, positions, fuse, width=WIDTH):
    pytest.importorskip("jax")
    sizes = {"b": BATCH, "t": TOKENS, "g": GROUPS, "d": width}
    cache = Shape([sizes[axis] for axis in axes], dtype)
    shapes = WEIGHTS | dict.fromkeys("kv", (MODEL, GROUPS * width))
    weights = {name: Shape(shape, "bf16") for name, shape in shapes.items()}
    program = tpusim.from_jax(partial(layer, axes=axes, repeats=repeats))
    args = weights, cache, cache, Shape((BATCH, MODEL), "bf16"), np.full(positions, 77, np.int32)
    result = tpusim.run(program, *args, donate=(1, 2), fuse=fuse)
    read_bytes = sum(x.size * x.format.itemsize for x in (*weights.values(), cache, cache))
    return result.seconds * tpusim.chip("v5e").hbm_bandwidth / read_bytes


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("spec", ["bhqd,bthd->bhqt", "bthd,qhbd->bhtq", "hbtd,bthd->bht"])
def test_repeated_heads_become_rows_of_one_product(spec, dtype):
    sizes = {"b": 2, "h": 6, "q": 4, "t": 5, "d": 7}
    sides = spec.partition("-")[0].split(",")
    side = sides.index("bthd")

    def attend(q, k):
        k = np.repeat(k, 3, axis=2).astype(np.float32)
        return np.einsum(spec, *((q, k) if side else (k, q)))

    q = (4 * normal(*map(sizes.get, sides[1 - side]))).round()
    k = (4 * normal(2, 5, 2, 7, seed=1)).round().astype(dtype)
    shared = share_repeated_batches(graph_of(attend, q, k))
    (dot,) = (op for op in shared.ops if isinstance(op, ops.DotGeneral))
    assert dot.operands[1].type.size == k.size
    np.testing.assert_array_equal(tpusim.run(attend, q, k).output, attend(q, k))


def test_a_batch_of_single_tokens_shares_the_weights():
    def feed_forward(x, gate, up, down):
        return ((x @ gate.T) * np.tanh(x @ up.T)).astype(x.dtype) @ down.T

    weights = [tpusim.Shape(shape, "bf16") for shape in ((4096, 1024),) * 2 + ((1024, 4096),)]
    apart, packed = (
        tpusim.run(feed_forward, tpusim.Shape(shape, "bf16"), *weights, fuse="xla")
        for shape in ((32, 1, 1024), (32, 1024))
    )
    assert apart.traffic["hbm_read"] < 1.1 * 2 * sum(w.size for w in weights)
    assert apart.cycles < 1.1 * packed.cycles
