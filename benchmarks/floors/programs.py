"""Every op of the graph, and the composites and gradients that are made of them every day."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import add, matmul, methodcaller

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random

from benchmarks.floors.cases import Case, bf16, bytes_of, f32, int32, like
from tpusim import Shape, kernels, quantize, sparsecore
from tpusim import nn as layers
from tpusim.ir import ops
from tpusim.numerics import alu

# Each has 16 to 32 MB, so that the ends of a kernel's pipeline hardly show.
MATRIX, VECTOR, NARROW = f32(2048, 4096), f32(2**22), f32(2**20, 4)
RAGGED, IMAGES = f32(2001, 3001), bf16(64, 56, 56, 64)
SHAPES = (MATRIX, VECTOR, NARROW, RAGGED, IMAGES)
TOKENS, HEADS, LOGITS = bf16(8, 1024, 2048), bf16(8, 1024, 16, 128), f32(128, 50257)
KEY = Shape((2,), "uint32")

Function = Callable[..., object]


def gradient(function: Function) -> Function:
    """Takes the gradient of the result, and then the function's arguments."""
    return lambda dy, *xs: jax.vjp(function, *xs)[1](dy)


def elementwise() -> Iterator[Case]:
    for name, op in ops.UFUNCS.items():
        x = MATRIX if alu.has_function(name, on_floats=True) else like(MATRIX, "int32")
        function = getattr(np, name, None) or getattr(layers, name)
        yield Case(name, function, (x,) * op.arity, in_numpy=True)
    for x in SHAPES:
        yield Case("x + y", add, (x, x))
        yield Case("where", jnp.where, (like(x, "bool"), x, x))
        yield Case("gelu", nn.gelu, (x,))
        yield Case("cast to int8", methodcaller("astype", jnp.int8), (x,))
    for dtype in ("bf16", "f16", "e4m3", "int32"):
        x = like(MATRIX, dtype)
        yield Case(f"cast to {dtype}", methodcaller("astype", x.dtype), (MATRIX,))
        yield Case("cast to f32", methodcaller("astype", jnp.float32), (x,))
    integers = like(MATRIX, "int32")
    yield Case("bitcast", lambda x: x.view(jnp.int32), (MATRIX,))
    yield Case("x // y", jnp.floor_divide, (integers, integers))
    yield Case("x // 7", lambda x: x // 7, (integers,))
    yield Case("x % 128", lambda x: x % 128, (integers,))
    yield Case("x % y", jnp.remainder, (MATRIX, MATRIX))
    for function in (nn.silu, nn.softplus, jnp.round, jnp.isnan, jnp.arctan, jnp.tril):
        yield Case(function.__name__, function, (MATRIX,))
    yield Case("gelu's gradient", gradient(nn.gelu), (TOKENS, TOKENS))
    yield Case("Adam", adam, (MATRIX,) * 4)
    yield Case("RoPE, by halves", rope, (HEADS, f32(1024, 1, 64), f32(1024, 1, 64)))
    yield Case("RoPE, by pairs", paired_rope, (HEADS, f32(1024, 1, 64), f32(1024, 1, 64)))


def reductions() -> Iterator[Case]:
    for x in SHAPES:
        for axis in {0, x.ndim - 1}:
            for function in (jnp.sum, jnp.argmax, jnp.cumsum):
                yield Case(f"{function.__name__}, axis {axis}", partial(function, axis=axis), (x,))
        if x.ndim > 1:
            yield Case("max of all", jnp.max, (x,))
            yield Case("softmax", nn.softmax, (x,))
    for axis in (1, 2, (1, 2)):
        yield Case(f"sum, axis {axis}", partial(jnp.sum, axis=axis), (IMAGES,))
    for function in (jnp.var, nn.logsumexp, jnp.argmax):
        yield Case(function.__name__, partial(function, axis=-1), (LOGITS,))
    yield Case("any", partial(jnp.any, axis=-1), (like(MATRIX, "bool"),))
    yield Case("NumPy's cumsum", partial(np.cumsum, axis=-1), (MATRIX,), in_numpy=True)
    yield Case("softmax's gradient", gradient(nn.softmax), (MATRIX, MATRIX))
    batch_norm = partial(nn.standardize, axis=(0, 1, 2))
    for name, norm, x in (
        ("layer", nn.standardize, TOKENS),
        ("batch", batch_norm, IMAGES),
        ("group", group_norm, bf16(8, 64, 64, 320)),
    ):
        yield Case(f"{name} norm", norm, (x,))
        yield Case(f"{name} norm's gradient", gradient(norm), (x, x))
    for name, pool in (("max", max_pool), ("sum", sum_pool)):
        yield Case(f"{name} pool", pool, (IMAGES,))
        yield Case(f"{name} pool's gradient", gradient(pool), (bf16(64, 28, 28, 64), IMAGES))


def sorts() -> Iterator[Case]:
    rows, experts = f32(16384, 256), f32(65536, 64)
    yield Case("sort", jnp.sort, (rows,))
    yield Case("argsort", jnp.argsort, (int32(4096),))
    yield Case("NumPy's sort", np.sort, (rows,), in_numpy=True)
    for x, k in ((experts, 2), (experts, 8), (LOGITS, 40)):
        yield Case(f"top {k}", partial(lax.top_k, k=k), (x,))


def random_numbers() -> Iterator[Case]:
    for draw in (random.bits, random.uniform, random.normal):
        yield Case(f"random {draw.__name__}, 2048×4096", partial(draw, shape=MATRIX.shape), (KEY,))
    yield Case("dropout", lambda key, x: x * random.bernoulli(key, 0.9, x.shape), (KEY, TOKENS))
    yield Case("categorical", random.categorical, (KEY, LOGITS))


def data_movement() -> Iterator[Case]:
    for x in SHAPES:
        yield Case("pad", partial(jnp.pad, pad_width=[(1, 1)] + [(0, 0)] * (x.ndim - 1)), (x,))
        yield Case("x[1:]", lambda x: x[1:], (x,))
        yield Case("concatenate", lambda *xs: jnp.concatenate(xs, -1), (x, x))
        yield Case("flip", partial(jnp.flip, axis=-1), (x,))
        if x.ndim > 1:
            yield Case("transpose", lambda x: x.swapaxes(-1, -2), (x,))
            yield Case("flatten", jnp.ravel, (x,))
            yield Case("add a bias", add, (x, Shape(x.shape[-1:], x.dtype)))
    yield Case("x[:, ::2]", lambda x: x[:, ::2], (MATRIX,))
    yield Case("roll", partial(jnp.roll, shift=1, axis=-1), (MATRIX,))
    yield Case("stack", lambda *xs: jnp.stack(xs, -1), (MATRIX, MATRIX))
    yield Case("split heads", lambda x: x.reshape(8, 1024, 32, 64).swapaxes(1, 2), (TOKENS,))
    yield Case("to channels first", lambda x: x.transpose(0, 3, 1, 2), (IMAGES,))
    yield Case("repeat heads", partial(jnp.repeat, repeats=4, axis=2), (bf16(8, 1024, 4, 128),))
    yield Case("repeat columns", partial(jnp.repeat, repeats=2, axis=1), (MATRIX,))
    yield Case("tile", partial(jnp.tile, reps=(2, 2)), (MATRIX,))
    yield Case("broadcast", partial(jnp.broadcast_to, shape=MATRIX.shape), (f32(2048, 1),))
    yield Case("outer product", jnp.outer, (f32(2048), f32(4096)))
    yield Case("one_hot", partial(nn.one_hot, num_classes=1000), (int32(8192),))
    yield Case("add a table", lambda x: x + np.arange(4096, dtype=np.float32) ** 0.5, (MATRIX,))
    for method in ("nearest", "bilinear"):
        resize = partial(jax.image.resize, shape=(64, 112, 112, 64), method=method)
        yield Case(f"resize, {method}", resize, (IMAGES,))


def indexing() -> Iterator[Case]:
    half, start, ids = f32(1024, 4096), np.int32(100), int32(8192)
    table, rows = f32(32768, 1024), f32(8192, 1024)
    take = partial(lax.dynamic_slice_in_dim, slice_size=1024)
    yield Case("dynamic_slice", take, (MATRIX, start), 2 * bytes_of(half))
    update = partial(lax.dynamic_update_slice_in_dim, axis=0)
    yield Case("dynamic_update_slice", update, (MATRIX, half, start), 2 * bytes_of(MATRIX))
    yield Case("gather rows", lambda x, i: x[i], (table, ids), 2 * bytes_of(rows))
    yield Case("scatter-add rows", lambda x, i, y: x.at[i].add(y), (table, ids, rows))
    yield Case("segment_sum", partial(jax.ops.segment_sum, num_segments=64), (rows, ids))
    pick = partial(jnp.take_along_axis, axis=-1)
    yield Case("take_along_axis", pick, (rows, int32(8192, 1)))
    bags = (table, ids, int32(1025))
    yield Case("lookup", sparsecore.lookup, bags, bytes_of(rows) * 9 / 8, in_numpy=True)
    for step, arrays in ((sparsecore.sgd, 1), (_adagrad, 2)):
        given = *bags, f32(1024, 1024), *[table] * (arrays - 1)
        moved, donated = bytes_of(rows) * (2 * arrays + 1 / 8), {"donate": (0, 4)[:arrays]}
        yield Case(step.__name__.strip("_"), step, given, moved, in_numpy=True, options=donated)


def _adagrad(*operands: Shape) -> object:
    return sparsecore.adagrad(*operands[:-1], accumulator=operands[-1])


def products() -> Iterator[Case]:
    for left, right in (
        (bf16(4096, 4096), bf16(4096, 4096)),
        (bf16(2001, 3001), bf16(3001, 1001)),
        (bf16(8, 4096), bf16(4096, 4096)),
        (bf16(4096, 4096), bf16(4096)),
        (bf16(2**18, 32), bf16(32, 32)),
        (bf16(1024, 64, 64), bf16(1024, 64, 64)),
        (f32(16384, 16, 16), f32(16384, 16, 16)),
        (VECTOR, VECTOR),
    ):
        yield Case(f"a product with {right}", matmul, (left, right))
    yield Case("a layer's gradient", gradient(matmul), (TOKENS, TOKENS, bf16(2048, 2048)))
    yield Case("attention", nn.dot_product_attention, (HEADS,) * 3)
    for name, weights, groups in (
        ("1×1", bf16(1, 1, 64, 64), 1),
        ("3×3", bf16(3, 3, 64, 64), 1),
        ("depthwise", bf16(3, 3, 1, 64), 64),
    ):
        layer = partial(convolve, feature_group_count=groups)
        yield Case(f"{name} convolution", layer, (IMAGES, weights))
        yield Case(f"{name} convolution's gradient", gradient(layer), (IMAGES, IMAGES, weights))


def model_layers() -> Iterator[Case]:
    experts = bf16(4096, 1024), bf16(8, 1024, 1024), int32(8)
    yield Case("ragged dot", lax.ragged_dot, experts)
    backward = lambda dy, x, w, n: gradient(partial(lax.ragged_dot, group_sizes=n))(dy, x, w)  # noqa: E731
    yield Case("ragged dot's gradient", backward, (experts[0], *experts))
    x, w = bf16(8, 4096), bf16(4096, 4096)
    yield Case("int8 weights", quantize(matmul, "int8"), (x, w), w.size, in_numpy=True)


def control_flow() -> Iterator[Case]:
    branch = lambda flag, x: lax.cond(flag, jnp.exp, jnp.tanh, x)  # noqa: E731
    yield Case("cond", branch, (np.True_, MATRIX))
    loop = lambda n, x: lax.fori_loop(0, n, lambda _, x: jnp.tanh(x), x)  # noqa: E731
    yield Case("a loop of 4 passes", loop, (np.int32(4), MATRIX), 4 * 2 * bytes_of(MATRIX))
    yield Case("the library's softmax", kernels.softmax, (MATRIX,), in_numpy=True)


def cases() -> Iterator[Case]:
    families = elementwise, reductions, sorts, random_numbers, data_movement, indexing, products
    for family in (*families, model_layers, control_flow):
        yield from family()


_pool = partial(
    lax.reduce_window, window_dimensions=(1, 3, 3, 1), window_strides=(1, 2, 2, 1), padding="SAME"
)
max_pool = partial(_pool, init_value=-np.inf, computation=lax.max)
sum_pool = partial(_pool, init_value=0.0, computation=lax.add)
convolve = partial(
    lax.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
)


def adam(weights, gradients, mean, variance):
    mean, variance = 0.9 * mean + 0.1 * gradients, 0.999 * variance + 0.001 * gradients**2
    return weights - 1e-3 * mean / (jnp.sqrt(variance) + 1e-8), mean, variance


def group_norm(x):
    return nn.standardize(x.reshape(*x.shape[:-1], 32, -1), (1, 2, 4)).reshape(x.shape)


def rope(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def paired_rope(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)
