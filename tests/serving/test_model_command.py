"""`tpusim model` gives figures that agree with closed forms, and refuses what it should."""

import json
import xml.etree.ElementTree as ElementTree

import pytest
import torch
import transformers

import tpusim
from tpusim.report import serving
from tpusim.serving.checkpoints import find_checkpoint

V5E = tpusim.chip("v5e")
WIDTH, HIDDEN, WORDS = 2048, 8192, 4096
WIDE = dict(hidden_size=WIDTH, intermediate_size=HIDDEN, vocab_size=WORDS, num_attention_heads=16)
LAYER = 3 * WIDTH * HIDDEN + 2 * WIDTH * WIDTH + 2 * WIDTH * 128  # parameters of its products


def test_the_figures_agree_with_closed_forms(config, model):
    study = model(config(**WIDE), "--batch", 4, "--tokens", 256, "--new-tokens", 64, "--json")
    (point,) = study["points"]
    prefill, decode = point["phases"].values()
    assert study["parameters"] == 2 * LAYER + 2 * WORDS * WIDTH + 5 * WIDTH
    assert point["weight_bytes"] == pytest.approx(2 * study["parameters"], rel=0.01)
    assert point["kv_cache_bytes"] == pytest.approx(2 * 2 * 4 * 320 * 128 * 2, rel=0.02)
    assert point["fits"]
    assert point["hbm_bytes"] >= point["weight_bytes"] + point["kv_cache_bytes"]

    multiplying = 2 * 4 * 256 * 2 * LAYER / (2 * V5E.mxus * V5E.mxu_size**2 * V5E.clock_hz)
    assert multiplying < point["time_to_first_token_seconds"] < 1.6 * multiplying
    reading = 2 * (2 * LAYER + WORDS * WIDTH) / V5E.hbm_bandwidth
    assert reading < point["seconds_per_token"] < 1.2 * reading
    assert point["tokens_per_second"] == pytest.approx(4 / point["seconds_per_token"])
    assert (prefill["bound"], decode["bound"]) == ("mxu", "hbm_bandwidth")
    assert decode["layers"][0]["name"].startswith("model.layers.*.mlp.")
    assert sum(layer["cycles"] for layer in decode["layers"]) == decode["cycles"]

    text = serving.report(study)
    assert all(word in text for word in ("First token", "tokens a second", "it fits", "mlp."))
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.slow
def test_a_sweep_of_chips_batches_and_formats(config, model, tmp_path):
    (small := tmp_path / "<b>small.toml").write_text('extends = "v5e"\nhbm_bytes = 200000000\n')
    files = "--html", tmp_path / "page.html", "--plot", tmp_path / "plot.svg"
    sweep = "--chip", f"v6e,{small}", "--batch", "1,8", "--weights", "bf16,int8", "--tokens", 64
    study = model(config(**WIDE), *sweep, *files, "--json")
    assert model(config(**WIDE), *sweep, "--jobs", 2, "--json") == study
    points = {(x["chip"] == "v6e", x["weights"], x["batch"]): x for x in study["points"]}
    assert len(points) == 8
    assert {key for key, x in points.items() if not x["fits"]} == {
        (False, "bf16", n) for n in (1, 8)
    }
    wide, narrow = (points[False, name, 1]["seconds_per_token"] for name in ("bf16", "int8"))
    assert 1.7 < wide / narrow < 2.1
    one, eight = (points[True, "bf16", n]["tokens_per_second"] for n in (1, 8))
    assert eight > 6 * one
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page
    assert "does not fit" in page
    assert "<b>small" not in page
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert "Quickest     v6e" in serving.report(study)


@pytest.mark.slow
def test_a_step_reads_only_the_experts_that_it_uses(config, model):
    folder = config("mixtral", **WIDE, num_local_experts=8, num_experts_per_tok=2)
    (point,) = model(folder, "--tokens", 16, "--json")["points"]
    experts = point["phases"]["decode"]["layers"][0]
    assert experts["name"].endswith("experts")
    assert experts["hbm_bytes"] == pytest.approx(2 * 2 * 3 * WIDTH * HIDDEN * 2, rel=0.02)


LONGROPE = dict.fromkeys(("short_factor", "long_factor"), [1.0] * 64)
FAMILIES = {
    "llama": {},
    "gemma2": dict(sliding_window=8),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64),
    "mamba": {},
    "phi3": dict(rope_parameters={"rope_type": "longrope", "factor": 2.0} | LONGROPE),
    "t5": dict(d_model=64, d_ff=64, num_layers=1, num_decoder_layers=1),
    "bert": {},
    "vit": dict(image_size=32, head_dim=128),
}


def saved_with_weights(folder):
    empty = find_checkpoint(str(folder)).without_weights()
    torch.manual_seed(0)
    type(empty)._from_config(empty.config, dtype=torch.float32).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_model_passes_its_check(config, model, family):
    folder = saved_with_weights(config(family, **FAMILIES[family]))
    study = model(folder, "--tokens", 12, "--new-tokens", 4, "--check", "--json")
    phases = ["forward"] if family in ("bert", "vit") else ["prefill", "decode"]
    assert list(study["check"]["errors"]) == list(study["points"][0]["phases"]) == phases
    assert max(study["check"]["errors"].values()) < 2e-5
    point = study["points"][0]
    assert point["hbm_bytes"] >= point["weight_bytes"] + point["kv_cache_bytes"]
    assert 1e-4 < max(study["check"]["formats"][0]["errors"].values()) < 0.1


@pytest.mark.slow
def test_a_long_prompt_goes_through_a_window_in_chunks(config, model, monkeypatch):
    folder = saved_with_weights(config("mistral", sliding_window=1024, num_hidden_layers=1))
    (point,) = model(folder, "--tokens", 16384, "--json")["points"]
    assert point["hbm_bytes"] < 0.1 * 2 * 16384**2 * 4  # the scores of both heads
    monkeypatch.setattr("tpusim.serving.attention._LEAST_CHUNK", 8)
    config("mistral", sliding_window=5, num_hidden_layers=1)
    assert model(folder, "--tokens", 20, "--check", "--json")["check"]["errors"]["prefill"] < 2e-5


@pytest.mark.slow
def test_a_model_of_text_and_images_gets_both(config, model):
    tower = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    folder = config("clip", text_config=tower, vision_config=tower)
    layers = model(folder, "--json")["points"][0]["phases"]["forward"]["layers"]
    assert {"text_model", "vision_model"} <= {layer["name"].partition(".")[0] for layer in layers}


@pytest.mark.slow
def test_a_wrong_operator_fails_the_check(config, model, monkeypatch):
    monkeypatch.setattr("tpusim.nn.activations.sigmoid", lambda x: x * 0 + 0.4)
    assert "FAILED" in model(saved_with_weights(config()), "--tokens", 8, "--check", code=1)


@pytest.mark.slow
def test_a_name_on_the_hub_downloads_no_weights(model, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    study = model("distilbert/distilgpt2", "--tokens", 16, "--json")
    assert study["parameters"] == 81_912_576
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_a_repositorys_code_is_never_run(config, model, tmp_path):
    mark = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert "never runs" in model(config("own", auto_map=classes), code=2)
    folder = config(auto_map=classes, attn_implementation="someone/kernel", architectures=["Model"])
    with pytest.warns(UserWarning, match="has no 'Model'"):
        built = find_checkpoint(str(folder)).without_weights()
    assert type(built) is transformers.LlamaForCausalLM
    assert built.config._attn_implementation == "eager"
    assert not mark.exists()


def test_weights_in_a_pickle_are_not_opened(config, model):
    torch.save({}, (folder := config()) / "pytorch_model.bin")
    assert "safetensors" in model(folder, "--check", code=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(config, encoding):
    path = config("Llama ") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert find_checkpoint(str(path)).without_weights().config.hidden_size == 256


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("{", [], "is not JSON"),
        ("[]", [], "has no model_type"),
        ('{"model_type": "lama"}', [], "did you mean 'llama'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', [], "hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": 100000}', [], "the most is"),
        (None, [], "cannot read"),
        (None, ["--batch", "0"], "--batch takes sizes"),
        (None, ["--weights", "int3"], "choose one of int8"),
        (None, ["--activations", "int8"], "add --weights"),
        (None, ["--chip", "v99"], "v99"),
        (None, ["--html", "page.txt"], ".html"),
    ],
)
def test_bad_input_names_its_cause(model, tmp_path, text, options, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    assert cause in model(tmp_path, *options, code=2)
