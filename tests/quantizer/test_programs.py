"""Any program can be quantised, and stays the program that it was."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpusim
from tests.quantizer.test_values import error, narrowed, normal, output
from tpusim import Error, Shape, from_jax, kernels, lang, nn, quantize
from tpusim.ir.builder import weight
from tpusim.runtime.preparation import prepare
from tpusim.trace.tracer import Array

X, W, STACK = normal(8, 64), normal(64, 48), normal(3, 64, 64) / 8


def layers(x, stack):
    return jax.lax.scan(lambda h, w: (h @ w, None), x, stack)[0]


def two_layers(x, params, gain=1.0):
    with lang.named_scope("block"), lang.named_scope("up"):
        x = x @ params["up"]
    with lang.named_scope("head"):
        return gain * (x @ params["head"])


PARAMS = {"up": STACK[0], "head": W}


@pytest.mark.parametrize("rows", [1, 8], ids=["on the vector unit", "on the MXU"])
@pytest.mark.parametrize("source", ["jax", "stablehlo", "graph"])
def test_a_scans_weights_are_found_however_it_comes(source, rows, tmp_path):
    x, program = X[:rows], from_jax(layers)
    if source == "stablehlo":
        (path := tmp_path / "f.mlir").write_text(jax.jit(layers).lower(x, STACK).as_text())
        program = tpusim.load(path)
    program = quantize(program, "int4")
    if source == "graph":
        (path := tmp_path / "f.graph").write_text(tpusim.compile(program, x, STACK).graph)
        program = tpusim.load(path)
    assert (
        error(output(program, x, STACK), np.linalg.multi_dot([x, *narrowed(STACK, "int4", 1)]))
        < 1e-6
    )
    assert tpusim.compile(program, x, STACK).memory["HBM"] < STACK.nbytes


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_dot_at_high_precision_keeps_the_digits_of_what_is_not_narrow(activations):
    program = quantize(from_jax(partial(jnp.dot, precision="highest")), "int4", activations)
    expected = narrowed(X, activations, 1) @ narrowed(W, "int4", 0)
    assert error(tpusim.run(program, X, W).output, expected) < 1e-6


@pytest.mark.parametrize(
    ("weights", "activations", "block"),
    [("int4", None, None), ("int4", "int8", 32), (None, "e4m3", None)],
)
def test_each_expert_has_its_own_scales(weights, activations, block):
    sizes = np.int32([3, 0, 5])
    program = quantize(from_jax(jax.lax.ragged_dot), weights, activations, block)
    x, stack = narrowed(X, activations, 1, block), narrowed(STACK, weights, 1, block)
    expected = np.concatenate([x[:3] @ stack[0], x[3:] @ stack[2]])
    assert error(output(program, X, STACK, sizes), expected) < 1e-6


def test_a_modules_parameters_are_its_weights_with_or_without_values():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Linear(64, 256, bias=False), X[:1]
    program = quantize(tpusim.from_torch(module), "int4")
    found = tpusim.run(program, torch.from_numpy(x), precision="highest")
    assert error(found.output, x @ narrowed(module.weight.detach().numpy(), "int4", 1).T) < 1e-6
    blank = tpusim.run(
        quantize(tpusim.from_torch(module.to("meta")), "int4"), x, precision="highest"
    )
    assert blank.output is None and (blank.cycles, blank.traffic) == (found.cycles, found.traffic)


def test_a_repeated_run_sees_a_changed_weight():
    w, program = W.copy(), quantize(np.matmul, "int8")
    before = output(program, X, w)
    w[3, 5] = 9
    assert error(output(program, X, w), X @ narrowed(w, "int8", 0)) < 1e-6 < error(before, X @ w)


def test_a_compiled_model_prepares_its_weights_again_only_if_they_change():
    w = W.copy()
    program = quantize(lambda x: x @ Array(weight("w", w)), "int8")
    preparation = tpusim.compile(program, X)._lowered.preparation
    first = prepare(preparation, [X])
    assert prepare(preparation, [X]) is first
    w[3, 5] = 9
    values, scales = prepare(preparation, [X])
    assert error(values * scales, narrowed(w, "int8", 0)) < 1e-6 < error(first[0] * first[1], w)


def test_it_keeps_its_name_keywords_sources_and_scopes():
    program = pickle.loads(pickle.dumps(quantize(two_layers, "int8")))
    assert (program.__name__, program.__wrapped__) == ("two_layers", two_layers)
    plain, narrow = (tpusim.run(fn, X, PARAMS) for fn in (two_layers, program))
    assert narrow.to_dict()["name"] == plain.to_dict()["name"]
    assert [(x.source, x.scope) for x in narrow.ops] == [(x.source, x.scope) for x in plain.ops]
    for doubled in (partial(program, gain=2.0), quantize(partial(two_layers, gain=2.0), "int8")):
        assert np.array_equal(tpusim.run(doubled, X, PARAMS).output, 2 * narrow.output)


def test_it_keeps_its_fusion_policy():
    program = quantize(from_jax(lambda x, w: jax.nn.softmax(x @ w)), "int8")
    count = {x: len(tpusim.run(program, X, W, fuse=x).kernels) for x in (True, "xla", "full")}
    assert count[True] == count["xla"] > count["full"]


def test_it_keeps_donation_and_updates_in_place():
    def step(cache, x, w):
        return jax.lax.dynamic_update_slice(cache, x @ w, (0, 0))

    def in_place(cache, x, w):
        cache[:8] = x @ w

    def caller(cache, x, w):
        quantize(in_place, "int8")(cache, x, w)
        return cache

    cache = np.zeros((4096, 48), np.float32)
    kept, given = (from_jax(jax.jit(step, donate_argnums=x)) for x in ((), 0))
    sizes = [
        tpusim.compile(quantize(fn, "int8"), cache, X, W).memory["HBM"] for fn in (kept, given)
    ]
    assert sizes[1] < 0.6 * sizes[0]
    assert error(output(caller, cache, X, W)[:8], X @ narrowed(W, "int8", 0)) < 1e-6


@pytest.mark.parametrize("keep", ["block", ["block/up"], "*/up"])
def test_a_named_layer_is_left_in_bf16(keep):
    found = output(quantize(two_layers, "int4", keep=keep), X, PARAMS)
    assert error(found, X @ tpusim.cast(STACK[0], "bf16") @ narrowed(W, "int4", 0)) < 1e-6


def test_an_outer_product_and_narrow_operands_are_left_alone():
    def model(x, w, narrow):
        return x[:, :1] @ w[:1], x @ narrow, x @ w

    args = X, W, tpusim.cast(4 * W, "int8")
    same = map(np.array_equal, output(quantize(model, "int4"), *args), output(model, *args))
    assert list(same) == [True, True, False]


def test_quantising_again_finds_the_same_weights():
    twice = quantize(quantize(np.matmul, "int4"), "int8", "int8")
    assert error(output(twice, X, W), narrowed(X, "int8", 1) @ narrowed(W, "int4", 0)) < 1e-6
    assert "reduce" in tpusim.compile(twice, X, W).optimized  # the activation's scales are timed


def test_a_pod_gives_what_one_chip_does():
    program, specs = quantize(np.matmul, "int4", "int8"), [(None, None), (None, "x")]
    found = tpusim.pod.run(program, X, W, mesh={"x": 2}, specs=specs)
    assert error(found.output, output(program, X, W)) < 1e-6


def window(x, w, at):
    return abs(x) @ nn.dynamic_slice(w, (0, at), (64, 16))


@pytest.mark.parametrize(
    ("program", "args", "message"),
    [
        (quantize(kernels.matmul, "int8"), (X, W), "inside the kernel matmul are not quantised"),
        (quantize(window, "int8"), (X, W, np.int32(3)), "cut out as the program runs"),
        (quantize(np.add, "int8"), (X, X), "nothing is quantised"),
        (quantize(two_layers, "int8", keep="haed"), (X, PARAMS), "names no layer.*head"),
    ],
)
def test_what_stays_wide_draws_a_warning(program, args, message):
    with pytest.warns(UserWarning, match=message):
        tpusim.compile(program, *args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(W, "int8"), "takes a program"),
        (lambda: quantize(jax.jit(layers), "int8"), r"quantize\(tpusim.from_jax\(function\)"),
        (
            lambda: quantize(np.matmul, "fp8"),
            "cannot quantise weights to 'fp8'; choose one of int8",
        ),
        (lambda: quantize(np.matmul, None, "int32"), "cannot quantise activations"),
        (lambda: quantize(np.matmul, "int8", block=0), "block is 0"),
        (lambda: quantize(np.matmul, "int8", block=1.5), "block is 1.5"),
        (lambda: quantize(np.matmul, "int8", keep=3), "names of layers"),
        (lambda: quantize(np.matmul, "int8")(X, Shape(W.shape, "f32")), "tpusim.run"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(Error, match=message):
        call()


@pytest.mark.parametrize("recipe", [("int8",), ("int8", "int8"), ("fp4", "e4m3", 32)])
def test_a_quantised_program_validates(recipe):
    assert tpusim.validate(quantize(two_layers, *recipe), X, PARAMS).ok


@pytest.mark.parametrize(
    "holder", [lambda m: m, lambda m: {"model": [m]}], ids=["bare", "in a tree"]
)
def test_a_model_that_is_an_argument_has_the_weights(holder):
    eqx = pytest.importorskip("equinox")
    linear = eqx.nn.Linear(64, 48, use_bias=False, key=jax.random.key(0))

    def apply(tree, x):  # Equinox puts the weight on the left
        return jax.vmap(jax.tree.leaves(tree, callable)[0])(x)

    held = quantize(from_jax(jax.vmap(linear)), "int4")(X)
    program, args = from_jax(apply), (holder(linear), X)
    assert error(output(quantize(program, "int4"), *args), held) < 1e-5
    comparison = tpusim.compare_dtypes(program, *args, dtypes="int4", weights_only=True)
    snr_db = -20 * np.log10(np.linalg.norm(held - program(*args)) / np.linalg.norm(program(*args)))
    assert comparison.layers[0].snr_db["int4 scaled"] == pytest.approx(snr_db, abs=0.01)


def test_a_module_that_only_holds_data_has_no_weights():
    class Batch(pytest.importorskip("equinox").Module):
        x: jax.Array

    program = quantize(from_jax(lambda batch, w: batch.x @ w), "int4")
    assert error(program(Batch(X), W), quantize(np.matmul, "int4")(X, W)) < 1e-5


def test_quantising_before_importing_is_refused():
    narrow = quantize(lambda x, w: jnp.dot(x, w), "int8")
    for fn in (narrow, lambda x, w: jnp.tanh(narrow(x, w))):
        with pytest.raises(Error, match=r"as in tpusim.quantize\(tpusim.from_jax\(function\)"):
            tpusim.run(from_jax(fn), X, W)
