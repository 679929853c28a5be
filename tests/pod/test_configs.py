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
    "phi3": (4096, 3_821_079_552, 131_863_552, 66_360_320),
    "mixtral": (131072, 46_702_792_704, 132_338_688, 70_505_472),
    "qwen3_moe": (32768, 15_350_731_776, 731_583_552, 670_016_704),
    "olmoe": (4096, 13_361_612_800, 169_157_632, 103_656_640),
    "gpt2": (1024, 124_439_808, 87_683_072, 149_123_072),
    "gpt_bigcode": (1024, 111_446_784, 83_550_272, 149_123_072),
}


def parameters(family, **keys):
    return Job(read_model({"model_type": family, **keys}), None, None, 1, 128, True).parameters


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


def test_a_null_is_not_an_absent_key():
    assert parameters("qwen2", **SIZES, num_key_value_heads=None) == 131_869_696


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "has no hidden_size"),
        ({"model_type": "gemma", "hiden_size": 64}, "no hidden_size, but has 'hiden_size'"),
        ({"model_type": "olmoe", "num_experts": 8, "num_local_experts": 9}, "differ"),
        ({"model_type": "llama", "num_experts": 8}, "has no num_experts"),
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
