"""The scope and the line of an op that comes from JAX."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu.matmul import matmul as shipped_matmul

import tpusim
from tpusim import Shape, kernels

X = jax.ShapeDtypeStruct((128, 128), jnp.float32)
HERE = Path(__file__).name


def products(fn, *args):
    rows = tpusim.compile(tpusim.from_jax(fn), *args)._rows.values()
    return [row for row in rows if "dot_general" in row.members]


def layer(w, x):
    with jax.named_scope("block"), jax.named_scope("dense"):
        return jnp.tanh(jnp.einsum("...i,ij->...j", x, w))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, jax.checkpoint, partial(jax.vmap, in_axes=(None, 0))],
    ids=["plain", "jit", "checkpoint", "vmap"],
)
def test_transformations_leave_only_the_names_and_the_direction(wrap):
    def loss(w, x):
        with jax.named_scope("model"):
            return wrap(layer)(w, x).sum()

    scope = "model/block/dense"
    assert {row.scope for row in products(loss, X, X)} == {scope}
    assert {row.scope for row in products(jax.grad(loss), X, X)} - {scope} == {f"{scope}/backward"}


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_gradient_is_marked_though_no_scope_is_around_the_call(wrap):
    rows = products(jax.grad(lambda w, x: wrap(layer)(w, x).sum()), X, X)
    assert {row.scope for row in rows} - {"block/dense"} == {"block/dense/backward"}


def test_an_einsum_without_subscripts_keeps_its_scope():
    product = jax.named_scope("mix")(lambda x: jnp.einsum(x, [0, 1], x, [1, 2]))
    assert [row.scope for row in products(product, X)] == ["mix"]


def test_flax_layers_have_their_paths_and_the_users_lines():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        def __call__(self, x):
            return self.encode(x)

        @nn.compact
        def encode(self, x):
            return nn.Dense(128, name="head")(nn.relu(nn.Dense(128)(x)))

    parameters = jax.eval_shape(Net().init, jax.random.key(0), X)
    rows = products(Net().apply, parameters, X)
    assert [row.scope for row in rows] == ["Net.encode/Dense_0", "Net.encode/head"]
    assert all(row.source.startswith(HERE) for row in rows)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_librarys_line_stands_in_where_the_user_has_none(wrap):
    dense = pytest.importorskip("flax.linen").Dense(128)
    parameters = jax.eval_shape(dense.init, jax.random.key(0), X)
    apply = wrap(dense.apply)
    assert products(apply, parameters, X)[0].source.startswith("linear.py")
    assert products(lambda *args: apply(*args), parameters, X)[0].source.startswith(HERE)
    assert tpusim.run(tpusim.from_jax(apply), parameters, X).to_dict()["name"] == "Dense"


def test_an_error_inside_a_library_cites_the_users_line():
    dense = pytest.importorskip("flax.linen").Dense(8)
    with pytest.raises(tpusim.Error, match=f"^{HERE}"):
        products(lambda x: dense.apply({}, x), X)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: kernels.matmul(x, x),
        tpusim.from_jax(lambda x: shipped_matmul(x, x, block_shape=(128, 128), block_k=128)),
    ],
)
def test_a_librarys_kernel_is_called_from_the_users_line_and_has_its_own(program):
    result = tpusim.run(program, Shape((128, 128), "f32"))
    assert result.ops[0].source.startswith(HERE)
    busiest = max(result.profile.lines, key=lambda line: line.breakdown["mxu"])
    assert busiest.location.startswith("matmul.py")


def forward(self, x):
    return self.encode(x)


def through_layers(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def nnx_model():
    nnx = pytest.importorskip("flax.nnx")

    class Block(nnx.Module):
        def __init__(self):
            self.up = nnx.Linear(128, 128, use_bias=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jnp.tanh(self.up(x))

    class Net(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([Block(), Block()])

        __call__, encode = forward, through_layers

    return Net()


def equinox_model():
    eqx = pytest.importorskip("equinox")

    class Block(eqx.Module):
        up: eqx.nn.Linear

        def __call__(self, x):
            return jnp.tanh(jax.vmap(self.up)(x))

    class Net(eqx.Module):
        layers: list

        __call__, encode = forward, through_layers

    return Net([Block(eqx.nn.Linear(128, 128, False, key=jax.random.key(n))) for n in range(2)])


@pytest.mark.parametrize("make", [nnx_model, equinox_model])
def test_modules_that_do_not_know_their_names_have_their_paths(make):
    model = make()
    call = type(model).__call__
    for program, args in [(model, ()), (model.encode, ()), (lambda net, x: net(x), (model,))]:
        rows = products(program, *args, X)
        assert [row.scope for row in rows] == ["Net/layers.0/up", "Net/layers.1/up"]
        assert all(row.source.startswith(HERE) for row in rows)
    with pytest.raises(tpusim.Error, match=f"^{HERE}"):
        products(model, jax.ShapeDtypeStruct((8, 8), jnp.float32))
    assert type(model).__call__ is call
