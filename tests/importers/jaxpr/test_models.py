"""Models from Flax and Equinox run as their users pass them."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import Shape, from_jax

jax = pytest.importorskip("jax")
nn, nnx, eqx = map(pytest.importorskip, ("flax.linen", "flax.nnx", "equinox"))

KEY, X, IDS = jax.random.key(0), normal(4, 8), np.int32([[3, 1, 4], [1, 5, 9]])


def assert_gives(expected, fn, *args, **keywords):
    result = tpusim.run(partial(from_jax(fn), **keywords), *args, precision="highest")
    for ours, theirs in zip(*map(jax.tree.leaves, (result.output, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)
    return result


def timed(fn, *args):
    result = tpusim.run(from_jax(fn), *args)
    assert result.output is None
    return result.cycles


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.tied, self.activation = self.first, nnx.relu

    def __call__(self, x):
        return self.tied(self.activation(self.norm(self.first(x))))


def mlp():
    return eqx.nn.MLP(8, 8, 8, 1, key=KEY)


@pytest.mark.slow
def test_a_linen_module_takes_its_variables_in_any_way():
    model, variables = Linen(), Linen().init(KEY, X)
    given = model.apply, variables, X
    forms = [given, (*given, False), (model, variables, X), (model.bind(variables), X)]
    forms += [(partial(model.apply, variables), X), (Linen.apply, model, variables, X)]
    cycles = [assert_gives(model.apply(variables, X), *form).cycles for form in forms]
    assert max(cycles) < 1.01 * min(cycles)


def test_abstract_variables_cost_what_real_ones_do():
    model, abstract = Linen(), jax.eval_shape(Linen().init, KEY, X)
    forms = model, model.bind(abstract), lambda x: model.apply(abstract, x)
    real = tpusim.run(from_jax(model.apply), model.init(KEY, X), X).cycles
    assert timed(model.apply, abstract, X) == real
    assert [timed(form, X) for form in forms] == pytest.approx([real] * 3, rel=0.01)
    with pytest.raises(tpusim.Error, match="has no values"):
        from_jax(model)(X)


@pytest.mark.slow
def test_an_nnx_model_is_never_changed():
    model, expected = Nnx(), Nnx()(X)
    call = nnx.jit(lambda model, x: model(x))
    for form in [(model,), (lambda x: model(x),), (call, model), (partial(call, model),)]:
        assert_gives(expected, *form, X)
    assert tpusim.validate(from_jax(model), X).ok
    assert not model.norm.mean[...].any()
    assert timed(nnx.eval_shape(Nnx), X) == tpusim.run(from_jax(model), X).cycles


def test_an_update_in_place_is_timed_and_can_be_returned():
    def step(model, x):
        model.kernel[...] -= x.T @ x
        return x.sum()

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    assert assert_gives(X.sum(), step, model, X).flops == 2 * 8 * 4 * 8
    new = tpusim.run(from_jax(lambda m, x: (step(m, x), m)[1]), model, X, precision="highest")
    np.testing.assert_allclose(new.output.kernel[...], model.kernel[...] - X.T @ X, atol=1e-5)


def test_an_equinox_model_may_be_wrapped_or_passed():
    model = mlp()
    batched = jax.vmap(model)
    forms = [(batched,), (jax.jit(batched),), (eqx.filter_jit(eqx.filter_vmap(model)),)]
    forms += [(eqx.filter_jit(lambda model, x: jax.vmap(model)(x)), model)]
    assert len({assert_gives(batched(X), *form, X).cycles for form in forms}) == 1
    abstract = jax.jit(jax.vmap(eqx.filter_eval_shape(mlp)))
    assert timed(abstract, Shape(X.shape, "f32")) == tpusim.run(from_jax(batched), X).cycles


def test_a_captured_parameter_is_a_weight_with_its_name():
    assert "layers.0.weight" in tpusim.compile(from_jax(mlp()), X[0]).graph


def test_an_equinox_models_other_leaves_are_static():
    class Scaled(eqx.Module):
        w: jax.Array
        heads: int
        scale: float
        mode: str

    def loss(model):
        return (model.w.reshape(model.heads, -1)[0] * model.scale).sum() * len(model.mode)

    model = Scaled(jax.numpy.asarray(X), 2, 0.5, "ab")
    gradient = assert_gives(eqx.filter_grad(loss)(model), eqx.filter_grad(loss), model).output
    assert gradient.scale is None
    assert tpusim.run(from_jax(lambda m: (m.w * 2, m)), model).output[1].mode == "ab"


@pytest.mark.slow
def test_dropout_and_batch_statistics_match():
    model, variables = Linen(), Linen().init(KEY, X)
    training = dict(train=True, rngs={"dropout": KEY}, mutable=["batch_stats"])
    assert_gives(model.apply(variables, X, **training), model.apply, variables, X, **training)
    dropout = partial(nnx.Dropout, 0.5)
    assert_gives(dropout(rngs=nnx.Rngs(1))(X), dropout(rngs=nnx.Rngs(1)), X)
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="ema")
    batched = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
    assert_gives(batched(X, state), batched, X, state)


@pytest.mark.slow
def test_tied_parameters_share_a_gradient():
    gradient = nnx.grad(lambda model, x: (model(x) ** 2).mean())
    assert_gives(gradient(Nnx(), X), gradient, Nnx(), X)


@pytest.mark.slow
def test_attention_an_lstm_and_a_convolution_validate():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(10, 8, rngs=rngs),
        nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs),
        nnx.Conv(8, 8, 3, rngs=rngs),
        nnx.RNN(nnx.LSTMCell(8, 4, rngs=rngs)),
    )
    assert tpusim.validate(from_jax(model), IDS).end_to_end == "the function, run by JAX, agrees"
