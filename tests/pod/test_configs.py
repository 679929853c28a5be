"""Each family's config, against the parameters that transformers 5.27 counts in its model."""

import pytest

import tpusim
from tpusim.pod.planner.families import FAMILIES
from tpusim.pod.planner.parallelism import Job
from tpusim.pod.planner.transformer import read_model

SIZES = dict(
    num_hidden_layers=2,
    hidden_size=1024,
    num_attention_heads=64,
    intermediate_size=96,
    vocab_size=60000,
)
OTHERS = dict(attention_bias=True, mlp_bias=True, num_key_value_heads=2, head_dim=16)

# Its positions, then its parameters: with no keys, with `SIZES`, and with every default changed.
COUNTS = {
    "llama": (2048, 6_738_415_616, 131_863_552, 66_366_976),
    "mistral": (131072, 7_241_732_096, 128_193_536, 66_360_320),
    "qwen2": (32768, 12_049_846_272, 129_770_496, 66_362_496),
    "qwen3": (32768, 12_049_461_248, 173_807_104, 66_364_608),
    "gemma": (8192, 8_537_680_896, 145_921_024, 127_804_544),
    "gemma2": (8192, 2_614_341_888, 133_342_208, 127_808_640),
    "gemma3_text": (131072, 2_628_658_432, 133_343_232, 127_808_704),
    "phi3": (4096, 3_821_079_552, 131_863_552, 66_360_320),
    "mixtral": (131072, 46_702_792_704, 132_338_688, 70_505_472),
    "qwen2_moe": (32768, 14_315_784_192, 681_904_128, 619_545_728),
    "qwen3_moe": (32768, 15_350_731_776, 731_583_552, 670_016_704),
    "olmoe": (4096, 13_361_612_800, 169_157_632, 103_656_640),
    "gpt2": (1024, 124_439_808, 87_683_072, 149_123_072),
    "gpt_bigcode": (1024, 111_446_784, 83_550_272, 149_123_072),
}


def parameters(family, **keys):
    model = read_model({"model_type": family, **keys})
    return Job(model, tpusim.chip("v5e"), None, 1, 128, True).size.parameters


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_their_familys_defaults(family):
    usual = read_model({"model_type": family})
    flags = dict(tie_word_embeddings=not usual.tied, multi_query=family == "gpt2")
    counts = (parameters(family, **keys) for keys in ({}, SIZES, SIZES | OTHERS | flags))
    assert (usual.positions, *counts) == COUNTS[family]


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
@pytest.mark.parametrize(
    ("family", "count", "active"),
    [("mixtral", 137_073_664, 2), ("qwen3_moe", 202_871_872, 8), ("olmoe", 140_747_776, 8)],
)
def test_the_number_of_experts_has_two_names(family, count, active, key):
    assert parameters(family, **SIZES, **{key: 16}) == count
    assert read_model({"model_type": family}).active_experts == active


@pytest.mark.parametrize(
    ("family", "count"), [("qwen2_moe", 693_574_656), ("qwen3_moe", 741_684_416)]
)
def test_only_some_layers_may_have_experts(family, count):
    keys = dict(num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3], qkv_bias=False)
    assert parameters(family, **SIZES | keys) == count


def test_gemma3_is_its_text_model():
    text = SIZES | dict(model_type="gemma3_text", sliding_window=1024)
    whole = dict(model_type="gemma3", text_config=text, vision_config=dict(hidden_size=1152))
    assert read_model(whole) == read_model(text)


SLIDING = dict(use_sliding_window=True, sliding_window=7, max_window_layers=3)


@pytest.mark.parametrize(
    ("family", "keys", "windows"),
    [
        ("llama", dict(sliding_window=None), [None] * 6),
        ("phi3", dict(sliding_window=0), [None] * 6),
        ("mistral", {}, [4096] * 6),
        ("mistral", dict(sliding_window=None), [None] * 6),
        ("mixtral", dict(sliding_window=7), [7] * 6),
        ("qwen2", dict(sliding_window=7, max_window_layers=3), [None] * 6),
        ("qwen2", SLIDING, [None, None, None, 7, 7, 7]),
        ("qwen2_moe", SLIDING, [7, None, 7, None, None, None]),
        ("qwen3_moe", SLIDING, [7] * 6),
        ("gemma2", {}, [4096, None] * 3),
        ("gemma3_text", {}, [4096] * 5 + [None]),
        ("gemma3_text", dict(sliding_window=7, sliding_window_pattern=3), [7, 7, None] * 2),
        ("gemma2", dict(layer_types=["full_attention", "sliding_attention"] * 3), [None, 4096] * 3),
    ],
)
def test_each_family_has_its_pattern_of_windows(family, keys, windows):
    model = read_model(dict(model_type=family, num_hidden_layers=6, **keys))
    assert [block.window for block in model.blocks] == windows


@pytest.mark.parametrize(("family", "window"), [("llama", 7), (None, 7), ("mistral", -1)])
def test_a_window_that_is_not_applied_draws_a_warning(family, window):
    with pytest.warns(UserWarning, match="sliding_window is (ignored|-1)"):
        model = read_model(SIZES | dict(model_type=family, sliding_window=window))
    assert not any(block.window for block in model.blocks)


def test_a_null_is_not_an_absent_key():
    assert parameters("qwen2", **SIZES, num_key_value_heads=None) == 131_869_696


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "has no hidden_size"),
        ({"model_type": "gemma", "hiden_size": 64}, "no hidden_size, but has 'hiden_size'"),
        ({"model_type": "olmoe", "num_experts": 8, "num_local_experts": 9}, "differ"),
        ({"model_type": "llama", "num_experts": 8}, "has no num_experts"),
        ({"model_type": "mistral", "sliding_window": "wide"}, "sliding_window is 'wide'"),
        ({"model_type": "gemma2", "layer_types": ["linear_attention"] * 26}, "layer_types is"),
        ({"model_type": "gemma2", "final_logit_softcapping": "high"}, "give a positive number"),
        ({"model_type": "gemma3", "text_config": 3}, "text_config is 3"),
        ({"model_type": "qwen2_moe", "mlp_only_layers": "1"}, "mlp_only_layers is"),
    ],
)
def test_what_would_be_a_guess_is_refused(config, message):
    with pytest.raises(tpusim.Error, match=message):
        read_model(config)


def test_a_guessed_family_takes_its_heads_from_the_config_alone():
    gpt2 = dict(n_layer=2, n_embd=256, n_head=4, vocab_size=512)
    assert [read_model(gpt2 | {"multi_query": x}).kv_heads for x in (True, False)] == [1, 4]
    assert read_model(SIZES | {"num_local_experts": 4}).kv_heads == 64


def test_a_default_that_does_not_divide_the_heads_gives_way_with_a_warning():
    with pytest.warns(UserWarning, match="qwen2's default of 32 does not divide 4 heads"):
        assert read_model(SIZES | dict(model_type="qwen2", num_attention_heads=4)).kv_heads == 4


@pytest.mark.parametrize("name", ["n_layers", "decoder.config.num_hidden_layers"])
def test_a_size_under_another_name_draws_a_warning(name):
    with pytest.warns(UserWarning, match=f"{name} is ignored, and num_hidden_layers has its def"):
        assert read_model({"model_type": "llama", name: 2}).layers == 32
