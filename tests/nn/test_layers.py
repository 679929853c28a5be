"""Each layer, on plain arrays and on the machine, against JAX's."""

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import nn

jax = pytest.importorskip("jax")
lax = jax.lax

X, IMAGE, Q, KV = normal(9, 140), normal(2, 9, 8, 6), normal(4, 5, 16), normal(2, 5, 16)
IDS = np.int32([8, 0, 3, 3])


def jax_conv(x, w, stride, padding, **more):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, stride, padding, dimension_numbers=layout, **more)


def jax_attention(*qkv):
    heads_inside = (x.transpose(1, 0, 2) for x in qkv)
    return jax.nn.dot_product_attention(*heads_inside, is_causal=True).transpose(1, 0, 2)


LAYERS = {
    **{
        name: (getattr(nn, name), getattr(jax.nn, name), X)
        for name in ("relu", "sigmoid", "silu", "gelu", "softmax", "log_softmax")
    },
    "erf": (nn.erf, lax.erf, X),
    "layer_norm": (nn.layer_norm, jax.nn.standardize, X),
    "batch_norm": (nn.batch_norm, lambda x: jax.nn.standardize(x, (0, 1, 2)), IMAGE),
    "attention": (lambda *qkv: nn.attention(*qkv, causal=True), jax_attention, Q, KV, -KV),
    "strided conv": (
        lambda x, w: nn.conv(x, w, stride=2),
        lambda x, w: jax_conv(x, w, (2, 2), "SAME"),
        *(IMAGE, normal(3, 3, 6, 5)),
    ),
    "grouped and dilated conv": (
        lambda x, w: nn.conv(x, w, padding="valid", dilation=2, groups=3),
        lambda x, w: jax_conv(x, w, (1, 1), "VALID", rhs_dilation=(2, 2), feature_group_count=3),
        *(IMAGE, normal(2, 3, 2, 9)),
    ),
    "max_pool": (
        lambda x: nn.max_pool(x, 3, stride=2, padding="same"),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        IMAGE,
    ),
    "avg_pool": (
        lambda x: nn.avg_pool(x, 2),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4,
        IMAGE,
    ),
    "embedding": (nn.embedding, lambda x, ids: x[ids], X, IDS),
    "scatter_add": (nn.scatter_add, lambda x, ids, new: x.at[ids].add(new), X, IDS, X[:4]),
    "dynamic slices": (
        lambda x, at: nn.dynamic_update_slice(x, nn.dynamic_slice(x, at[:2], (3, 7)), at[2:]),
        lambda x, at: lax.dynamic_update_slice(x, lax.dynamic_slice(x, at[:2], (3, 7)), at[2:]),
        *(X, IDS),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_means_what_it_does_in_jax(name):
    ours, theirs, *args = LAYERS[name]
    expected = theirs(*map(jax.numpy.asarray, args))
    for found in (ours(*args), tpusim.run(ours, *args, precision="highest").output):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
