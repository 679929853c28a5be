"""A program that is given without its importer gets a message that shows the right way."""

import re

import numpy as np
import pytest

import tpusim

X = np.ones((2, 8), np.float32)


def assert_shows(fix, *calls):
    for call, *args in calls:
        with pytest.raises(tpusim.Error, match=re.escape(fix)):
            call(*args)


def everywhere(*args):
    return [(call, *args) for call in (tpusim.run, tpusim.compile, tpusim.validate, tpusim.debug)]


def through_jax(fn, *args):
    return tpusim.run(tpusim.from_jax(fn), *args)


def test_jax_and_its_models():
    jax, nn, nnx, eqx = map(pytest.importorskip, ("jax", "flax.linen", "flax.nnx", "equinox"))
    key, dense = jax.random.key(0), nn.Dense(4)
    model = eqx.nn.MLP(8, 4, 4, 1, key=key)
    updates = eval("lambda x: x.at[0].set(1)", {"jax": jax})  # only its file shows that it is JAX's
    functions = jax.nn.relu, jax.jit(abs), lambda x: jax.numpy.tanh(x), updates
    for fn in (*functions, dense, nnx.Linear(8, 4, rngs=nnx.Rngs(0)), jax.vmap(model), nn.Dense):
        assert_shows("tpusim.from_jax(", *everywhere(fn, X))
    calls = (dense.apply, dense.init(key, X), X), (lambda m, x: m(x), model, X), (abs, key)
    assert_shows("tpusim.from_jax(", *((tpusim.run, *call) for call in calls), (tpusim.load, model))
    assert_shows("from_jax(Dense(...))", (tpusim.from_jax, nn.Dense))


def test_a_jitted_function_goes_by_its_own_name():
    jitted = pytest.importorskip("jax").jit(through_jax)
    assert_shows("through_jax is from JAX", (tpusim.run, jitted, X), (tpusim.quantize, jitted))


def test_a_model_that_is_called_the_wrong_way():
    jax, nn, eqx = map(pytest.importorskip, ("jax", "flax.linen", "equinox"))
    assert_shows("apply takes the variables first", (through_jax, nn.Dense(4).apply, X))
    key = jax.random.key(0)
    for model in (eqx.nn.MLP(8, 4, 4, 1, key=key), eqx.nn.Conv1d(1, 1, 1, key=key)):
        assert_shows("from_jax(jax.vmap(model))", (through_jax, model, X[:, None]))


@pytest.mark.slow
def test_pytorch():
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(8, 4)
    functions = torch.relu, lambda x: module(x), lambda x: torch.nn.functional.softmax(x, 0)
    for fn in (module, module.forward, torch.nn.Linear, module.state_dict(), "m.pt", *functions):
        assert_shows("tpusim.from_torch(", *everywhere(fn, X), (through_jax, fn, X))
    tensors = torch.ones(8, requires_grad=True), torch.ones(8).bfloat16(), torch.ones(8).to("meta")
    for tensor in tensors:
        assert_shows("tpusim.from_torch(", *everywhere(abs, tensor), (through_jax, abs, tensor))
    assert_shows("tpusim.from_torch", (tpusim.load, module), (tpusim.load, "m.pth"))
    assert tpusim.run(abs, -torch.ones(8)).output.tolist() == [1] * 8


def test_onnx():
    onnx = pytest.importorskip("onnx")
    for model in (onnx.ModelProto(), "model.onnx"):
        calls = *everywhere(model, X), (tpusim.load, model), (tpusim.from_jax, model)
        assert_shows("call_onnx_model", *calls)
