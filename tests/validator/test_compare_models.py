"""`compare_dtypes` on programs whose products it quantises."""

import json

import jax
import numpy as np
import pytest

import tpusim
from tests.quantizer.test_values import error, narrowed, normal
from tpusim import Error, compare_dtypes, kernels, lang, nn, quantize
from tpusim.cli.app import exit_code
from tpusim.validator import layer_errors

IDS = np.arange(16, dtype=np.int32)
NAMES = "first", "<b>second", "third", "fourth"


def weights(outlier_in=None):
    """The outlier is a channel of the layer's input that is large, and that its weights ignore."""
    found = {"table": normal(20, 64)}
    for number, name in enumerate(NAMES):
        w, gain = normal(4, 64, 64)[number] / 8, np.ones(64, np.float32)
        if name == outlier_in:
            w[5], gain[5] = 0, 100
        found[name] = gain, w, normal(64) / 4
    return found


def model(params, ids, product=lambda name, x, w: x @ w):
    x = nn.embedding(params["table"], ids)
    for name in NAMES:
        gain, w, bias = params[name]
        with lang.named_scope(name):
            x = x + nn.gelu(product(name, x * gain, w) + bias)
    return x


def decibels(found, expected):
    return -20 * np.log10(error(found, expected))


@pytest.fixture(scope="module")
def comparison():
    return compare_dtypes(model, weights("third"), IDS, dtypes=["bf16", "int8"])


def test_a_scaled_row_is_the_run_of_the_quantised_program(comparison):
    params, row = weights("third"), comparison.rows["int8 scaled"]
    result, exact = tpusim.run(quantize(model, "int8", "int8"), params, IDS), model(params, IDS)
    assert (row.cycles, row.narrowed) == (result.cycles, "products")
    assert row.snr_db == pytest.approx(decibels(result.output, exact), abs=0.01)
    assert row.top1_agreement == (result.output.argmax(-1) == exact.argmax(-1)).mean()
    assert comparison.rows["bf16"].narrowed == "inputs"


@pytest.mark.parametrize("place", range(len(NAMES)))
def test_a_layers_errors_are_those_of_narrowing_it_alone(comparison, place):
    layer, params, own = comparison.layers[place], weights("third"), []

    def product(name, x, w):
        if name != NAMES[place]:
            return x @ w
        own.append(decibels(rough := narrowed(x, "int8", 1) @ narrowed(w, "int8", 0), x @ w))
        return rough

    alone = decibels(model(params, IDS, product), model(params, IDS))
    assert (layer.name, layer.products) == (NAMES[place], 1)
    assert layer.snr_db == {"int8 scaled": pytest.approx(own[0], abs=0.05)}
    assert layer.output_snr_db == {"int8 scaled": pytest.approx(alone, abs=0.05)}


def test_the_layer_with_outliers_is_the_one_to_leave(comparison):
    remedy, params = comparison.remedies["int8 scaled"], weights("third")
    assert remedy.keep == ("third",)
    assert remedy.row.snr_db > comparison.rows["int8 scaled"].snr_db + 10
    program = quantize(model, "int8", "int8", keep=remedy.keep)
    assert remedy.row.cycles == tpusim.run(program, params, IDS).cycles
    lines = str(comparison).splitlines()
    assert lines[[x.split()[:1] for x in lines].index(["Layer"]) + 1].startswith("third")
    assert "keep=['third']" in str(comparison)
    assert "&lt;b&gt;second" in comparison._repr_html_()
    stored = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    assert stored["layers"][2]["share"]["int8 scaled"] > 0.9


def test_with_little_work_to_spend_the_worst_layer_is_still_followed(monkeypatch):
    monkeypatch.setattr(layer_errors, "MAX_WORK", 1_000_000)
    found = compare_dtypes(model, weights("third"), IDS, dtypes="int8")
    followed = [layer.name for layer in found.layers if layer.output_snr_db]
    assert "third" in followed and len(followed) < len(NAMES)


def test_the_options_are_those_of_quantize():
    params, options = weights("third"), dict(block=32, keep="first")
    found = compare_dtypes(model, params, IDS, dtypes="int4", weights_only=True, **options)
    result = tpusim.run(quantize(model, "int4", **options), params, IDS)
    assert found.rows["int4 scaled"].cycles == result.cycles
    assert [layer.name for layer in found.layers] == list(NAMES[1:])
    assert "no layer stands out" in str(found)


def test_a_scan_is_one_layer_named_by_its_line_and_captured_weights_are_cast():
    stack = normal(3, 64, 64) * 200

    def layers(x):
        return jax.lax.scan(lambda h, w: (jax.numpy.tanh(h @ w / 1600), None), x, stack)[0]

    found = compare_dtypes(tpusim.from_jax(layers), normal(8, 64), dtypes="e4m3")
    assert found.rows["e4m3"].overflows == (abs(stack) > 464).sum() > 0
    assert found.rows["e4m3 scaled"].overflows == 0 and found.rows["e4m3 scaled"].snr_db > 20
    assert [layer.name.partition(":")[0] for layer in found.layers] == ["test_compare_models.py"]


def test_a_module_that_takes_only_token_ids():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    parts = torch.nn.Embedding(20, 64), torch.nn.Linear(64, 64), torch.nn.GELU()
    module = torch.nn.Sequential(*parts, torch.nn.Linear(64, 20))
    found = compare_dtypes(tpusim.from_torch(module), torch.arange(16), dtypes=["bf16", "int8"])
    assert found.rows["bf16"].snr_db > found.rows["int8 scaled"].snr_db > 30
    assert [layer.name for layer in found.layers] == ["1", "3"]
    with pytest.raises(Error, match="needs the weights' values"):
        compare_dtypes(tpusim.from_torch(module.to("meta")), IDS)


@pytest.mark.filterwarnings("error:.*names no layer")
def test_an_equinox_models_layers_have_the_names_that_keep_takes():
    model = pytest.importorskip("equinox").nn.MLP(64, 8, 64, 1, key=jax.random.key(0))
    program, x = tpusim.from_jax(jax.vmap(model)), normal(8, 64)
    first, last = (layer.name for layer in compare_dtypes(program, x, dtypes="int4").layers)
    assert first.endswith("layers.0") and last.endswith("layers.1")
    kept, exact = quantize(program, "int4", keep=[first, last]), program(x)
    assert error(kept(x), exact) < 0.01 and error(tpusim.run(kept, x).output, exact) < 0.01


def test_the_command_line_shows_the_layers(tmp_path, capsys):
    (path := tmp_path / "net.py").write_text("def net(x, w):\n    return abs(x @ w + 1) @ w\n")
    assert exit_code(["run", f"{path}:net", "8x64", "64x64", "--compare-dtypes"]) == 0
    assert "net.py:2" in capsys.readouterr().out.partition("By layer")[2]


def test_a_kernel_beside_the_products_is_interpreted():
    def program(x, w):
        return kernels.softmax(x @ w / 8 + 1)

    found = compare_dtypes(program, normal(8, 64), normal(64, 128), dtypes="int8")
    assert found.rows["int8 scaled"].snr_db > 30
    assert found.layers[0].output_snr_db["int8 scaled"] == pytest.approx(
        found.rows["int8 scaled"].snr_db, abs=0.1
    )


def test_a_chip_without_int8_still_takes_int8_weights():
    args, options = (np.matmul, normal(8, 64), normal(64, 8)), dict(chip="v7", dtypes="int8")
    assert "takes no int8" in compare_dtypes(*args, **options).rows["int8 scaled"].problem
    assert compare_dtypes(*args, weights_only=True, **options).rows["int8 scaled"].snr_db > 35


def test_options_of_products_need_a_product():
    with pytest.raises(Error, match="no product to quantise"):
        compare_dtypes(np.tanh, normal(8, 8), block=32)
