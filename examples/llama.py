"""Llama-3-8B from its shapes alone: a forward pass, and a training step of one layer.

    python -m examples.llama

The training step takes its gradients from JAX, so it needs the `jax` extra.
"""

from typing import Any

import numpy as np

import tpusim
from tpusim import Shape, nn

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 32, 4096, 14336, 32, 8, 128, 128256
TOKENS, CHIP = 2048, "v5p"
LEARNING_RATE = 1e-4
Rope = tuple[np.ndarray, np.ndarray]


def layer_shapes() -> dict[str, Shape]:
    sizes = {
        **dict.fromkeys(("attention_norm", "mlp_norm"), (WIDTH,)),
        **dict.fromkeys(("q", "out"), (WIDTH, WIDTH)),
        **dict.fromkeys(("k", "v"), (WIDTH, KV_HEADS * HEAD_DIM)),
        **dict.fromkeys(("gate", "up"), (WIDTH, HIDDEN)),
        "down": (HIDDEN, WIDTH),
    }
    return {name: Shape(size, "bf16") for name, size in sizes.items()}


def inputs(layers: int = LAYERS, tokens: int = TOKENS) -> tuple[Any, ...]:
    """For `forward`: the weights, the ids, and the cosines and sines of the rotary embedding."""
    model = {
        "tokens": Shape((VOCAB, WIDTH), "bf16"),
        "layers": [layer_shapes() for _ in range(layers)],
        "norm": Shape((WIDTH,), "bf16"),
        "head": Shape((WIDTH, VOCAB), "bf16"),
    }
    return model, Shape((tokens,), "int32"), (Shape((tokens, HEAD_DIM), "f32"),) * 2


def forward(model: dict[str, Any], ids: np.ndarray, rope: Rope) -> np.ndarray:
    x = nn.embedding(model["tokens"], ids)
    for weights in model["layers"]:
        x = layer(weights, x, rope)
    return nn.linear(nn.rms_norm(x, model["norm"]), model["head"])


def layer(
    w: dict[str, np.ndarray], x: np.ndarray, rope: Rope, xp: Any = np, layers: Any = nn
) -> np.ndarray:
    """`xp` and `layers` are NumPy and `tpusim.nn`, or their counterparts in JAX."""

    def heads(name: str) -> np.ndarray:
        return layers.linear(normed, w[name]).reshape(len(x), -1, HEAD_DIM).transpose(1, 0, 2)

    def rotate(y: np.ndarray) -> np.ndarray:
        swapped = xp.concatenate([-y[..., HEAD_DIM // 2 :], y[..., : HEAD_DIM // 2]], axis=-1)
        return (y * rope[0] + swapped * rope[1]).astype(y.dtype)

    normed = layers.rms_norm(x, w["attention_norm"])
    attended = layers.attention(rotate(heads("q")), rotate(heads("k")), heads("v"), causal=True)
    x = x + layers.linear(attended.transpose(1, 0, 2).reshape(x.shape), w["out"])
    normed = layers.rms_norm(x, w["mlp_norm"])
    gated = layers.silu(layers.linear(normed, w["gate"])) * layers.linear(normed, w["up"])
    return x + layers.linear(gated, w["down"])


def time_training_step(tokens: int = TOKENS) -> tpusim.Result:
    """Forward, backward to the weights and the input, and a step of SGD."""
    import jax
    import jax.numpy as jnp

    class Layers:
        linear, silu = staticmethod(jnp.matmul), staticmethod(jax.nn.silu)

        @staticmethod
        def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
            squares = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
            return (x * jax.lax.rsqrt(squares + 1e-6) * scale).astype(x.dtype)

        @staticmethod
        def attention(*qkv: jax.Array, causal: bool) -> jax.Array:
            q, k, v = (x.transpose(1, 0, 2) for x in qkv)
            return jax.nn.dot_product_attention(q, k, v, is_causal=causal).transpose(1, 0, 2)

    def loss(weights: Any, x: jax.Array, rope: Any) -> jax.Array:
        return jnp.square(layer(weights, x, rope, jnp, Layers).astype(jnp.float32)).mean()

    def step(weights: Any, x: jax.Array, rope: Any) -> Any:
        gradients, x_gradient = jax.grad(loss, (0, 1))(weights, x, rope)
        return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), x_gradient

    x, rope = Shape((tokens, WIDTH), "bf16"), inputs(0, tokens)[2]
    return tpusim.run(tpusim.from_jax(step), layer_shapes(), x, rope, chip=CHIP)


def main() -> None:
    for name, result in (
        ("forward pass", tpusim.run(forward, *inputs(), chip=CHIP)),
        ("training step of one layer", time_training_step()),
    ):
        print(
            f"{name}, {TOKENS:,} tokens on {CHIP}: {result.seconds * 1e3:.1f} ms, "
            f"{result.utilization:.0%} of peak, {len(result.kernels)} kernels"
        )


if __name__ == "__main__":
    main()
