"""Every one-chip kernel in `jax.experimental.pallas.ops.tpu`, beside a plain reference."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import example_kernel, megablox
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import matmul as tiled
from jax.experimental.pallas.ops.tpu import paged_attention as paged
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm as transposed_gmm
from jax.experimental.pallas.ops.tpu.random import philox as philox_kernels
from jax.experimental.pallas.ops.tpu.random import threefry as threefry_kernels

from benchmarks.conformance.workloads import Call, Inputs, Workload, in_f32, with_gradient

_SCALE = 128**-0.5


def example(inputs: Inputs) -> Call:
    n = inputs.choose(128, 1024)
    x = inputs.normal(n, n, dtype=np.float32)
    return Call(example_kernel.double, [x], lambda x: x + x, f"{n}×{n}", 0)


def matmul(inputs: Inputs) -> Call:
    n, block = inputs.choose((256, 128), (8192, 1024))
    function = partial(tiled.matmul, block_shape=(block, block), block_k=block)
    return Call(function, [inputs.normal(n, n) for _ in "ab"], in_f32(jnp.dot), f"{n}³")


def _causal_attention(q, k, v):
    scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), q @ k.mT, -jnp.inf)
    return jax.nn.softmax(scores) @ v


def _attention_call(inputs: Inputs, function, *shape: int) -> Call:
    args = [inputs.normal(*shape, 128, scale=scale) for scale in (_SCALE, 1, 1)]
    size = f"{shape[-2]} heads, {shape[-1]} tokens, causal"
    return Call(function, args, in_f32(_causal_attention), size)


def flash_attention(inputs: Inputs) -> Call:
    heads, tokens, block = inputs.choose((1, 256, 128), (32, 4096, 512))
    sizes = flash.BlockSizes(block, block, block, 1, *[block] * 7)
    function = partial(flash.flash_attention, causal=True, block_sizes=sizes)
    return _attention_call(inputs, function, 1, heads, tokens)


def splash_attention(inputs: Inputs) -> Call:
    heads, tokens, block = inputs.choose((2, 256, 128), (32, 4096, 512))
    mask = splash.MultiHeadMask([splash.CausalMask((tokens, tokens))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(*[block] * 8))
    return _attention_call(inputs, kernel, heads, tokens)


def paged_attention(inputs: Inputs) -> Call:
    batch, heads, groups, page, pages = inputs.choose((4, 16, 2, 16, 8), (64, 32, 8, 64, 32))
    lengths, table = inputs.ragged_batch()[1], inputs.pages(batch, pages)
    q = inputs.normal(batch, heads, 128, scale=_SCALE)
    k, v = (inputs.normal(groups, table.size, page, 128) for _ in "kv")

    def reference(q, k, v, lengths, table):
        k, v = (x[:, table].reshape(groups, batch, -1, 128) for x in (k, v))
        scores = jnp.einsum("bghd,gbtd->bght", q.reshape(batch, groups, -1, 128), k)
        scores = jnp.where(jnp.arange(k.shape[2]) < lengths[:, None, None, None], scores, -jnp.inf)
        return jnp.einsum("bght,gbtd->bghd", jax.nn.softmax(scores), v).reshape(q.shape)

    function = partial(paged.paged_attention, pages_per_compute_block=pages // 4)
    size = f"{batch} sequences of up to {page * pages} tokens"
    return Call(function, [q, k, v, lengths, table], in_f32(reference), size)


def ragged_paged_attention(inputs: Inputs, module=ragged) -> Call:
    heads, groups, page, pages = inputs.choose((4, 2, 16, 8), (32, 8, 64, 32))
    offsets, lengths = inputs.ragged_batch()
    table, tokens = inputs.pages(len(lengths), pages), int(offsets[-1])
    q = inputs.normal(tokens, heads, 128, scale=_SCALE)
    cache = inputs.normal(table.size, page, 2 * groups, 128)
    args = [q, cache, lengths, table, offsets, np.int32([len(lengths)])]
    blocks = dict(num_kv_pages_per_block=pages // 2, num_queries_per_block=inputs.choose(16, 32))
    function = partial(module.ragged_paged_attention, **blocks)
    size = f"{tokens} tokens of {len(lengths)} sequences"
    return Call(function, args, in_f32(module.ref_ragged_paged_attention), size)


def grouped_product(lhs, rhs, sizes):
    return jnp.einsum("mg,gmn->mn", _membership(sizes), lhs @ rhs)


def _membership(sizes):
    return jax.nn.one_hot(np.repeat(np.arange(len(sizes)), sizes), len(sizes))


def gmm(inputs: Inputs) -> Call:
    m, k, n, groups, tile = inputs.choose((256, 256, 128, 3, 128), (8192, 4096, 14336, 8, 512))
    args = [inputs.normal(m, k), inputs.normal(groups, k, n), inputs.group_sizes(m, groups)]

    def function(lhs, rhs, sizes):
        return megablox.gmm(lhs, rhs, sizes, jnp.bfloat16, (tile, tile, tile))

    return Call(function, args, in_f32(grouped_product), f"{m}×{k}×{n}, {groups} groups")


def tgmm(inputs: Inputs) -> Call:
    m, k, n, groups, tile = inputs.choose((256, 256, 128, 3, 128), (8192, 4096, 14336, 8, 512))
    args = [inputs.normal(k, m), inputs.normal(m, n), inputs.group_sizes(m, groups)]

    def reference(lhs, rhs, sizes):
        return jnp.einsum("km,mg,mn->gkn", lhs, _membership(sizes), rhs)

    function = partial(transposed_gmm, tiling=(tile, tile, tile))
    return Call(function, args, in_f32(reference), f"{m}×{k}×{n}, {groups} groups")


def threefry(inputs: Inputs) -> Call:
    shape = inputs.choose((256, 256), (8192, 8192))

    def reference(key):
        return jax.random.bits(jax.random.wrap_key_data(key, impl="threefry2x32"), shape)

    function = partial(threefry_kernels.plthreefry_random_bits, bit_width=32, shape=shape)
    return Call(function, [inputs.key()], reference, "{}×{} words".format(*shape), 0)


def philox(inputs: Inputs) -> Call:
    shape = inputs.choose((256, 256), (8192, 8192))

    def reference(key):
        counts = jnp.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
        zeros = jnp.zeros_like(counts)
        first, second, *_ = philox_kernels.philox_4x32(zeros, counts, zeros, zeros, *key)
        return first ^ second

    function = partial(philox_kernels.philox_random_bits, bit_width=32, shape=shape)
    return Call(function, [inputs.key()], reference, "{}×{} words".format(*shape), 0)


def _and_backward(workload: Workload, count: int) -> Workload:
    def both(inputs: Inputs) -> Call:
        call = workload(inputs)
        function, reference = (with_gradient(f, count) for f in (call.function, call.reference))
        return replace(call, function=function, reference=reference)

    return both


WORKLOADS: dict[str, Workload] = {
    "example": example,
    "matmul": matmul,
    "flash attention": flash_attention,
    "flash attention, with gradients": _and_backward(flash_attention, 3),
    "splash attention": splash_attention,
    "splash attention, with gradients": _and_backward(splash_attention, 3),
    "paged attention": paged_attention,
    "ragged paged attention": ragged_paged_attention,
    "gmm": gmm,
    "gmm, with gradients": _and_backward(gmm, 2),
    "tgmm": tgmm,
    "threefry": threefry,
    "philox": philox,
}
