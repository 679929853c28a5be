"""A small transformer in plain JAX, with a scan over its layers, and ways to shard it."""

import numpy as np

from tests.spmd.jax_programs import constrain, jax, jnp, lax, mesh_of, put

MESH = mesh_of(data=4, model=2)
LAYERS, BATCH, TOKENS, WIDTH, HEADS, VOCABULARY = 2, 8, 8, 16, 4, 32


def weights(fsdp=None, model=None):
    """Megatron's sharding along `model`, with the other dimension along `fsdp`."""
    rng, head = np.random.default_rng(0), WIDTH // HEADS

    def weight(shape, *spec):
        return put(rng.normal(0, 0.3, shape).astype(np.float32), *spec, mesh=MESH)

    layers = {
        **{name: weight((LAYERS, WIDTH, HEADS, head), None, fsdp, model) for name in "qkv"},
        "out": weight((LAYERS, HEADS, head, WIDTH), None, model, None, fsdp),
        "up": weight((LAYERS, WIDTH, 4 * WIDTH), None, fsdp, model),
        "down": weight((LAYERS, 4 * WIDTH, WIDTH), None, model, fsdp),
        "norm": weight((LAYERS, WIDTH), None, fsdp),
    }
    return {"layers": layers, "table": weight((VOCABULARY, WIDTH), model, fsdp)}


def tokens():
    ids = np.random.default_rng(1).integers(0, VOCABULARY, (BATCH, TOKENS), np.int32)
    return put(ids, "data", mesh=MESH)


def attention(x, w):
    q, k, v = (jnp.einsum("btd,dhe->bthe", x, w[name]) for name in "qkv")
    scores = jnp.einsum("bthe,bshe->bhts", q, k)
    scores = jnp.where(jnp.tril(jnp.ones((TOKENS, TOKENS), bool)), scores, -1e9)
    mixed = jnp.einsum("bhts,bshe->bthe", jax.nn.softmax(scores), v)
    return jnp.einsum("bthe,hed->btd", mixed, w["out"])


def mlp(x, w):
    return jax.nn.gelu(x @ w["up"]) @ w["down"]


def layer(x, w):
    x = x + attention(x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * w["norm"], w)
    return x + mlp(x, w), None


def loss(w, ids):
    x = constrain(w["table"][ids], "data", mesh=MESH)
    x, _ = lax.scan(layer, x, w["layers"])
    logits = jax.nn.log_softmax(x @ w["table"].T)
    return -jnp.take_along_axis(logits, jnp.roll(ids, -1, 1)[..., None], -1).mean()


def train(w, ids):
    return jax.tree.map(lambda a, b: a - 0.1 * b, w, jax.grad(loss)(w, ids))
