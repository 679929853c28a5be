"""The examples' models. Those with real weights need a download."""

import numpy as np
import pytest

import tpusim
from examples import gpt2, llama, resnet

pytestmark = pytest.mark.slow


def downloaded(model):
    try:
        return model.real_inputs()
    except SystemExit as reason:
        pytest.skip(str(reason))


def test_distilgpt2_in_bf16_predicts_and_decodes_as_float32_does():
    tensors, ids, _ = downloaded(gpt2)
    assert gpt2.agreement(tensors, ids, "bf16")[0] >= 0.95
    tokens, _ = gpt2.generate(gpt2.build(tensors, "bf16"), ids[:120], 3)
    logits, _ = gpt2.prefill(gpt2.build(tensors, "f32"), np.append(ids[:120], tokens[:-1]))
    assert logits[-3:].argmax(-1).tolist() == tokens


def test_distilgpt2_survives_int8_with_blocks_and_its_head_in_bf16():
    tensors, ids, _ = downloaded(gpt2)
    plain, careful = (gpt2.agreement(tensors, ids, x)[0] for x in ("int8", "int8 in blocks"))
    assert plain < 0.85 < 0.95 <= careful


def test_the_comparison_of_formats_blames_distilgpt2s_head():
    tensors, ids, _ = downloaded(gpt2)
    found = tpusim.compare_dtypes(gpt2.prefill, gpt2.build(tensors), ids[:64], dtypes="int8")
    row, remedy = found.rows["int8 scaled"], found.remedies["int8 scaled"]
    assert remedy.keep[0] == "head"
    assert remedy.row.top1_agreement > row.top1_agreement + 0.05


def test_resnet_in_bf16_sees_what_float32_does():
    tensors, images = downloaded(resnet)
    expected, found = (resnet.predictions(tensors, images, dtype)[0] for dtype in ("f32", "bf16"))
    assert expected[30] in range(281, 286)  # ImageNet's cats, for the photo of one
    assert (found == expected).mean() >= 0.95


def test_llama_does_the_arithmetic_of_its_weights_and_its_attention():
    tokens, weights = 256, sum(x.size for x in llama.layer_shapes().values() if x.ndim == 2)
    layer = 2 * tokens * weights + 4 * tokens**2 * llama.WIDTH
    result = tpusim.run(llama.forward, *llama.inputs(2, tokens), chip=llama.CHIP)
    assert result.flops == 2 * layer + 2 * tokens * llama.WIDTH * llama.VOCAB
    assert llama.time_training_step(tokens).flops == pytest.approx(3 * layer, rel=0.01)
